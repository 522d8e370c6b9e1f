"""What the specs of quantize, dequantize and scaled_mm name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.cases.distributions import Dims, Draft, magnitudes, normal
from refimpl.core.axes import Reading
from refimpl.core.dtypes import FLOAT8, Array
from refimpl.core.errors import InvalidInput
from refimpl.ops.quantizers.formats import (
    E2M1,
    QUANTIZATIONS,
    WHOLE,
    Block,
    block_sizes,
    for_each_element,
    largest_in_blocks,
    product_block,
    scales_shape,
)

# The blocks of a product's two factors that share a scale.
RECIPES = {
    "tensor": ((WHOLE, WHOLE), (WHOLE, WHOLE)),
    "row": ((1, WHOLE), (WHOLE, 1)),
    "1x128_128x128": ((1, 128), (128, 128)),
    "1x128": ((1, 128), (128, 1)),
    "1x32": ((1, 32), (32, 1)),
}
_CODE_DTYPES = {each.grid.dtype for each in QUANTIZATIONS.values()}


def block_fits(format: str, block: Block, ndim: int) -> bool:
    sizes, own = block_sizes(format, block) or (), QUANTIZATIONS[format].block
    return len(sizes) <= min(ndim, 2) and 0 not in sizes and (own is None or sizes == (own,))


def rounding_fits(format: str, scale_rounding: str | None) -> bool:
    return scale_rounding is None or format != "nvfp4"


def codes_fit(format: str, dtype: str) -> bool:
    return dtype == QUANTIZATIONS[format].grid.dtype or dtype not in _CODE_DTYPES


def tensor_scale_fits(format: str, tensor_scale: str | None) -> bool:
    return tensor_scale is None or format == "nvfp4"


def codes_dtype(facts: Mapping[str, Any]) -> str:
    return QUANTIZATIONS[facts["format"]].grid.dtype


def scales_dtype(facts: Mapping[str, Any]) -> str:
    return QUANTIZATIONS[facts["format"]].scale_dtype


def result_dtype(facts: Mapping[str, Any]) -> str:
    return str(facts["out_dtype"] or facts["dtype"])


def blocks_shape(facts: Mapping[str, Any], leading: Dims) -> Dims:
    fits = block_fits(facts["format"], facts["block"], len(leading) + 1)
    return scales_shape((*leading, facts["N"]), block_sizes(facts["format"], facts["block"]) if fits else None)


def measure_blocks(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """The scales' shape follows from the codes' and the options, so it tells no axis."""
    *leading, length = reading.shapes["codes"] or (1,)
    seen, wanted = reading.shapes.pop("scales"), blocks_shape({**arguments, "N": length}, tuple(leading))
    if seen != wanted and block_fits(arguments["format"], arguments["block"], len(leading) + 1):
        raise InvalidInput(f"scales has shape {seen}; with one for each block of the codes it must have {wanted}.")


def shape_blocks(draft: Draft) -> None:
    draft.shapes["scales"] = blocks_shape(draft.facts, draft.shapes["codes"][:-1])
    draft.dtypes["scales"] = scales_dtype(draft.facts)


def check_codes(arguments: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    if codes_dtype(facts) == "uint8" and not np.isin(arguments["codes"], range(len(E2M1))).all():
        raise InvalidInput("codes holds a number other than 0 to 15. Unpack them, so that each has a byte of its own.")


def any_codes(draft: Draft, shape: Dims, dtype: str, std: float | None = None, mean: float = 0.0) -> Array:
    """Every finite code equally often, or else normal values."""
    if std is not None and dtype in FLOAT8:
        return normal(draft, shape, dtype, mean, std)
    if dtype in FLOAT8:
        points = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)
        return np.asarray(draft.rng.choice(points[np.isfinite(points)], shape))
    return np.asarray(draft.rng.integers(*((-128, 128) if dtype == "int8" else (0, len(E2M1))), shape))


def any_scales(draft: Draft, shape: Dims, dtype: str, low: float = 0.1, high: float = 4.0) -> Array:
    return magnitudes(draft, shape, dtype, low, high, signed=False)


def unequal_blocks(draft: Draft, by: tuple[float, ...]) -> None:
    x, sizes = draft.values["input"], _sizes(draft)
    draft.values["input"] = x * for_each_element(draft.rng.choice(by, scales_shape(x.shape, sizes)), x.shape, sizes)


def halfway(draft: Draft) -> None:
    """Codes and the points halfway between them, with each block's largest value the largest code, times 1/16."""
    x, sizes, grid = draft.values["input"], _sizes(draft), QUANTIZATIONS[draft.facts["format"]].grid
    points = grid.nearest(x * grid.largest / 4)
    points = np.clip(
        points + draft.rng.integers(2, size=x.shape) * grid.spacing(points) / 2, -grid.largest, grid.largest
    )
    is_top = np.abs(x) == for_each_element(largest_in_blocks(x, sizes), x.shape, sizes)
    draft.values["input"] = np.where(is_top, np.sign(x) * grid.largest, points) / 16


def _sizes(draft: Draft) -> tuple[int, ...] | None:
    format, block = draft.facts["format"], draft.facts["block"]
    return block_sizes(format, block) if block_fits(format, block, draft.facts["ndim"]) else None


def has_no_result_scale(scale_result: float | None) -> bool:
    return scale_result is None


def usual_result(facts: Mapping[str, Any]) -> dict[str, str]:
    return {"out_dtype": result_dtype(facts)}


def measure_scales(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """A call's recipe is the first that its scales fit, and "other" if they mix two."""
    scales = [reading.shapes.pop(name) for name in ("scale_a", "scale_b")]
    factors = [reading.shapes[name] for name in ("input", "mat2")]
    if all(len(each) == 2 for each in factors):
        counts = [scales_shape(x, product_block(f"scale_{side}", s, x)) for side, s, x in zip("ab", scales, factors)]
        fitting = (name for name, blocks in RECIPES.items() if list(map(scales_shape, factors, blocks)) == counts)
        reading.state("recipe", next(fitting, "other"), "scale_a")


def shape_scales(draft: Draft) -> None:
    recipe = draft.recipe["recipe"]
    for name, factor, sizes in zip(("scale_a", "scale_b"), ("input", "mat2"), RECIPES[recipe]):
        draft.shapes[name] = () if recipe == "tensor" else scales_shape(draft.shapes[factor], sizes)
        draft.dtypes[name] = "float8_e8m0fnu" if recipe == "1x32" else "float32"
