"""The sizes, values and aimed cases of a spec that does not state its own."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from refimpl.core.errors import InvalidInput, listing
from refimpl.core.operators import UPSTREAM
from refimpl.core.spec import Shape
from refimpl.core.toml_file import read, typed
from refimpl.defining.drafting import Table, check_name, is_real, section

# A last dimension is where kernels have their tiles and their loops; the others are mostly a grid, limited to 65,535.
_INNER = {"sizes": [0, 1, 2, 3, 5, 8, 19, 37, 64, 100], "tiles": 1024, "long": [4099, 33000]}
_OUTER = {"sizes": [0, 1, 2, 3, 6, 12, 30], "tiles": 64, "long": [1025, 66000]}
_SQUARED = {"tiles": 256, "long": [], "most": 2048}  # for an axis whose square is the size of an intermediate
_PLAIN = {True: (37, 19, 8, 5), False: (12, 6, 3, 2)}  # unequal, so that two axes cannot be mistaken for each other
_LONG_SUMS = [300, 2500]  # past the counts at which bfloat16 and float16 stop adding ones

_MODEL_SIZES, _TWO_LARGE = [256, 768, 1024, 2048, 4096, 8192], [64, 128, 256]
_ONE_SIGN = {"mean": 1, "std": 0.1}
_ZEROS = {"name": "among", "points": [0.0, -0.0, 1, -1]}
_WIDE = {"name": "magnitudes", "low": 0.01, "high": 1000}
_FOR_THE_FIRST = {
    "small": ("small magnitudes", {"name": "magnitudes", "low": 1e-5, "high": 0.01}),
    "tails": ("magnitudes from 2 to 12", {"name": "magnitudes", "low": 2, "high": 12}),
    "negative": ("values from -120 to -100", {"name": "uniform", "low": -120, "high": -100}),
    "thresholds": ("magnitudes at which exp overflows", {"name": "around", "points": [5.5, 11, 20, 44, 89, 120, 710]}),
}


@dataclass(frozen=True)
class Learned:
    """What runs of the formulas have shown."""

    never_empty: Collection[str] = ()
    intermediates: Sequence[Sequence[str]] = ()  # the axes of each


def add_defaults(table: Table, optional: Collection[str], learned: Learned) -> None:
    shapes = {
        f"{kind}.{name}": read(Shape, entry.get("shape"), f"{kind}.{name}.shape")
        for kind in ("operands", "outputs")
        for name, entry in table[kind].items()
    }
    squared = {axis for axes in learned.intermediates for axis in axes if axes.count(axis) > 1}
    _add_axes(table, shapes, learned.never_empty, squared)
    _add_values(table, shapes)
    _add_aims(table, optional)
    held = [sorted(_axes(shape)) for key, shape in shapes.items() if key.startswith("operands.")]
    made = {tuple(sorted(axes)) for axes in (*map(_axes, shapes.values()), *learned.intermediates) if axes}
    if "work" not in table:
        table.setdefault("elements", ["*".join(axes) for axes in sorted(made) if list(axes) not in held])
    _add_workloads(table)
    _check_independent(table, shapes)


def _add_workloads(table: Table) -> None:
    """Each axis that may be long at a model's sizes, alone and with each of the others."""
    axes = {name: axis for name, axis in table["axes"].items() if "sizes" in axis and name != "ndim"}
    small = {name: sorted({min(axis["plain"], 2), min(axis["plain"], 4)}) for name, axis in axes.items()}
    small = {name: axes[name]["sizes"] if axes[name].get("only") else sizes for name, sizes in small.items()}
    growing = [name for name, axis in axes.items() if axis.get("long") or axis.get("tiles", 0) >= _TWO_LARGE[-1]]
    usual = {f"long_{name}": small | {name: _MODEL_SIZES} for name in growing if axes[name].get("long")}
    usual |= {
        f"large_{a}_and_{b}": small | {a: _TWO_LARGE, b: _TWO_LARGE} for a, b in itertools.combinations(growing, 2)
    }
    table["workloads"] = usual | typed(table.get("workloads", {}), dict, "workloads")


def _add_aims(table: Table, optional: Collection[str]) -> None:
    """Long sums of one sign along each axis: as a call is by default, and with every operand and every gradient.

    And wide layers, if the operator has weights.
    """
    operands, aims = table["operands"], {}
    first = next(iter(operands))
    words = {name: operands[name].get("dtypes", [first])[0] for name in optional}
    gradients = [name for name, each in operands.items() if "gradient" in each]
    full = {name: first if word in operands else word for name, word in words.items()}
    for name in (name for name, axis in table["axes"].items() if axis.get("long") and "one_sign" in table["values"]):
        aims[f"long_sums_{name}"] = plain = {"values": "one_sign", name: _LONG_SUMS}
        if full:
            aims[f"long_sums_{name}_in_full"] = plain | full | ({"grad": [gradients]} if gradients else {})
        if "layers" in table["values"]:
            aims[f"wide_layers_{name}"] = {"values": "layers", name: _LONG_SUMS[:1]}
    table["aims"] = aims | typed(table.get("aims", {}), dict, "aims")


def _axes(shape: Shape) -> list[str]:
    return [*filter(None, [shape.star]), *(axis for term in shape.terms for axis in term.axes)]


def _add_axes(table: Table, shapes: dict[str, Shape], never_empty: Collection[str], squared: Collection[str]) -> None:
    axes, first = section(table, "axes", "sizes"), next(iter(shapes.values()))
    factors = [read(Shape, [axis["product"]], "product") for axis in axes.values() if "product" in axis]
    used = dict.fromkeys(axis for shape in (*shapes.values(), *factors) for axis in _axes(shape))
    _check_stars(shapes, first)
    stated = {option.get("axis") for option in table["options"].values()}
    products = {name for name, axis in axes.items() if "product" in axis}
    for name in axes.keys() - {*used, *stated, *products, *["ndim"] * bool(first.star)}:
        raise InvalidInput(f"no shape has the axis {name}; the shapes have {listing(used) or 'none'}.")
    last = {_axes(shape)[-1] for shape in (*shapes.values(), *factors) if _axes(shape)}
    plain = {kind: iter(sizes) for kind, sizes in _PLAIN.items()}
    for name in used:
        check_name(name, "an axis")
        if name in (*table["operands"], *table["options"], "ndim"):
            raise InvalidInput(f"{name} cannot name an axis, since it names an argument or the number of dimensions.")
        if "product" not in (axis := axes.setdefault(name, {"about": ""})):
            usual = (_INNER if name in last else _OUTER) | (_SQUARED if name in squared else {})
            _fill_axis(name, axis, usual, next(plain[name in last], 2), int(name in never_empty))
    if first.star:
        least = max(len(shape.terms) for shape in shapes.values() if shape.star)
        ndim = axes.setdefault("ndim", {"about": "dimensions"})
        _fill_axis("ndim", ndim, {"sizes": list(range(least + 4)), "most": least + 5}, max(least + 1, 2), least)


def _fill_axis(name: str, axis: Table, usual: dict[str, Any], plain: int, least: int) -> None:
    """Sizes that are stated are the only ones tried, unless tiles or long sizes are stated too."""
    if "sizes" not in axis:
        least = typed(axis.setdefault("least", least), int, f"axes.{name}.least")
        most = typed(axis["most"], int, f"axes.{name}.most") if "most" in axis else math.inf
        lists = {key: [n for n in usual.get(key, ()) if least <= n <= most] for key in ("sizes", "long")}
        tiles = int(min(usual.get("tiles", 0), most / 1.5))  # half a tile more is tried too
        axis |= usual | lists | {"sizes": lists["sizes"] or [least], "tiles": tiles} | dict(axis)
    else:
        axis.setdefault("only", not axis.keys() & {"tiles", "long"})
    sizes = read(tuple[int, ...], axis["sizes"], f"axes.{name}.sizes")
    if not sizes or min(sizes) < 0:
        raise InvalidInput(f"`axes.{name}.sizes` is {list(sizes)}; it must hold sizes from 0 up.")
    axis.setdefault("plain", min(sizes, key=lambda size: (size <= 1, abs(size - plain))))


def _check_stars(shapes: dict[str, Shape], first: Shape) -> None:
    for key, shape in shapes.items():
        if shape.star and shape.star != first.star:
            raise InvalidInput(f"`{key}` has *{shape.star}; only the first operand's leading axis can be starred.")


def _check_independent(table: Table, shapes: dict[str, Shape]) -> None:
    """Parts are cut from every array at the same dimension."""
    operands = {f"operands.{name}": each for name, each in table["operands"].items()}
    is_starred = bool(next(iter(shapes.values())).star)

    def is_cut(key: str, axis: str) -> bool:
        """Without a star, an operand's dimension is found by name, and only its gradient is cut with the results."""
        if key not in operands or operands[key].get("broadcasts"):
            return key not in operands
        return is_starred or ("gradient" in operands[key] and axis in _axes(shapes[key]))

    for axis in typed(table.get("independent", []), list, "independent"):
        listed = (_axes(shapes[key]) for key in shapes if is_cut(key, axis))
        places = {axes.index(axis) if axis in axes else None for axes in listed}
        if len(places) > 1:
            raise InvalidInput(f"`independent` lists {axis}, so every shape must have it, and in the same place.")
        if places == {0}:
            typed(table.setdefault("huge", {}), dict, "huge").setdefault("along", axis)


def _add_values(table: Table, shapes: dict[str, Shape]) -> None:
    """An operand with a `domain` or a `draw` of its own keeps to that."""
    operands = table["operands"]
    free = [name for name, each in operands.items() if is_real(each, operands) and not each.keys() & {"domain", "draw"}]
    ends = {}
    for name, operand in operands.items():
        if name not in free and "draw" not in operand:
            operand["draw"] = _draw_for(name, operand, is_real(operand, operands))
            if is_real(operand, operands) and (finite := [*filter(math.isfinite, operand["domain"])]):
                ends[name] = operand["draw"] | {"name": "with_ends", "ends": finite}
        if not is_real(operand, operands):
            operand.setdefault("control", "bool" not in operand["dtypes"])
    hiding = [name for name in free if operands[name].get("minus_infinity")]
    weights = [name for name in free if _is_weight(shapes[f"operands.{name}"], next(iter(shapes.values())))]
    upstream = [UPSTREAM] * any("gradient" in each for each in operands.values())
    kinds: dict[str, tuple[str, dict[str, Any]]] = {
        "normal": ("ordinary values", {}),
        "layers": ("weights that keep their input's size", {name: {"name": "unit_gain"} for name in weights}),
        "one_sign": ("values of one sign, so that sums grow", dict.fromkeys(free + upstream, _ONE_SIGN)),
        "zeros": ("exact zeros of both signs", dict.fromkeys(free, _ZEROS)),
        "zero_rows": ("rows that are all zero", {name: {"name": "zero_rows"} for name in free}),
        "all_small": ("small values in every operand", {name: {"std": 1e-5} for name in free if len(free) > 1}),
        "ends": ("values at the ends of their domain", ends),
        **{kind: (about, dict.fromkeys(free[:1], draw)) for kind, (about, draw) in _FOR_THE_FIRST.items()},
        **{f"wide_{name}": ("magnitudes from 0.01 to 1000", {name: _WIDE}) for name in free},
        "hidden": ("some entries of -inf", {name: {"name": "hidden"} for name in hiding}),
        "enormous": ("magnitudes up to the type's largest", {name: {"name": "enormous"} for name in free[:1]}),
    }
    usual = {
        kind: {"about": about, "draws": draws, "suite": "extreme" if kind == "enormous" else "core"}
        for kind, (about, draws) in kinds.items()
        if draws or kind == "normal"
    }
    table["values"] = usual | section(table, "values")


def _is_weight(shape: Shape, first: Shape) -> bool:
    """A further matrix. Were its numbers near 1, a wide layer would drive each activation and softmax to its limits."""
    return len(shape.terms) == 2 and not shape.star and shape != first


def _draw_for(name: str, operand: Table, is_real: bool) -> Table:
    if "domain" in operand:
        low, high = read(tuple[float, float], operand["domain"], f"operands.{name}.domain")
        if not low <= high:
            raise InvalidInput(f"`operands.{name}.domain` is {operand['domain']}; the lower end comes first.")
        low = low if math.isfinite(low) else min(high, 2) - 4
        high = high if math.isfinite(high) else low + 4
        if is_real:
            return {"name": "uniform", "low": low, "high": high}
        return {"name": "integers", "low": math.ceil(low), "below": math.floor(high) + 1}
    if operand["dtypes"] == ["bool"]:
        return {"name": "among", "points": [0, 1]}
    raise InvalidInput(f'say what {name} holds: give it a `domain`, or `draw = {{ name = "integers", below = "N" }}`.')
