"""Wrong quantisers and scaled products. Most are another library's convention."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.quantizers.formats import QUANTIZATIONS, block_sizes, for_each_element

_RULES = {
    "floor": "the OCP standard's",
    "ceil": "rounding up",
    "rceil": "cuBLAS's",
    "even": "rounding amax first",
}
_OTHER_LARGEST = {"int8": (127.5, 128.0), "fp8_e4m3": (240.0, 224.0)}  # the second two are for AMD's fnuz type


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    if op == "quantize":
        yield from _wrong_quantizers(arguments, compute)
        return
    names = [name for name in ("scales", "tensor_scale", "scale_a", "scale_b") if arguments.get(name) is not None]
    yield "scales that are inverted", lambda: compute(**{name: 1 / arguments[name] for name in names})
    for name in names:
        scales = arguments[name]
        yield f"`{name}` inverted", functools.partial(lambda name: compute(**{name: 1 / arguments[name]}), name)
        if scales.size > 1:
            first = {name: np.full(scales.shape, scales.flat[0])}
            yield f"the first of `{name}` for all", functools.partial(compute, **first)
    if arguments.get("bias") is not None and arguments["scale_a"].size == arguments["scale_b"].size == 1:
        both = (arguments["scale_a"] * arguments["scale_b"]).item()
        yield "a bias that is added before the scales", lambda: compute(bias=arguments["bias"] * both)


def _wrong_quantizers(arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, format = arguments["input"], arguments["format"]
    kind, sizes = QUANTIZATIONS[format], block_sizes(format, arguments["block"])
    grid, rule = kind.grid, arguments["scale_rounding"] or kind.scale_rounding
    with np.errstate(all="ignore"):
        _, scales, *of_tensor = compute()
    for other in (each for each in _RULES if each != rule and format != "nvfp4"):
        text = f"another rounding of the block's exponent, {_RULES[other]}: scale_rounding={other!r}"
        yield text, functools.partial(compute, scale_rounding=other)
    yield "a scale that is inverted", lambda: (compute(chosen_scales=None)[0], 1 / scales)
    if of_tensor:
        yield "a tensor's scale that is inverted", lambda: (*compute()[:2], 1 / of_tensor[0])
    for largest in _OTHER_LARGEST.get(format, ()):
        other = scales * grid.largest / largest
        yield f"a scale of amax / {largest:g}", lambda other=other: (compute()[0], other)  # type: ignore[misc]
    chosen = scales if arguments["chosen_scales"] is None else arguments["chosen_scales"]

    def rounded_by(function: Any) -> tuple[Array]:
        scaled = np.nan_to_num(x / for_each_element(chosen * np.prod(of_tensor), x.shape, sizes))
        step = grid.spacing(scaled)
        return (grid.encode(grid.nearest(np.sign(scaled) * function(np.abs(scaled) / step) * step)),)

    yield "codes that are truncated", lambda: rounded_by(np.floor)
    yield "ties that go away from zero", lambda: rounded_by(lambda steps: np.floor(steps + 0.5))
    yield "ties that go towards zero", lambda: rounded_by(lambda steps: np.ceil(steps - 0.5))
