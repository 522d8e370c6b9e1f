"""What an audit found."""

import contextlib
import math
import re
import shlex
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.placement import is_inexact
from accel.core.text import counted, printable
from accel.models.intercepting import Tally
from refimpl.core.errors import listing

REPEAT = "it repeats a form of call that was judged"
FORM_CALLS, FORM_ELEMENTS, FORM_PRODUCTS = 16, 1 << 18, 64
BUDGET = (
    f"the first {FORM_CALLS} are judged, or as many as have {FORM_ELEMENTS:,} elements; "
    f"of products and convolutions, the first {FORM_PRODUCTS}; and beyond those the 1st, 2nd, 4th, 8th and so on"
)
_MOST_NAMED = 12
_TORCHS_FUNCTIONS = {"BackwardHookFunction", "CheckpointFunction"}
# These copy, cast or make tensors, and compute nothing. Views are known by their memory.
_MOVES = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "clone", "contiguous", "copy"),
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "reshape", "flatten", "repeat", "repeat_interleave"),
    *("tile", "roll", "flip", "pad", "getitem", "setitem", "embedding", "gather", "index_select", "index_copy"),
    *("fill", "zero", "requires_grad", "detach", "get", "set", "deepcopy", "tril", "triu"),
    *("to_copy", "index", "constant_pad_nd", "slice_backward", "select_backward", "lift_fresh_copy"),
}
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}
_PRODUCTS = re.compile(r"r?matmul|(b?add)?b?m[mv]|dot|linear")


@dataclass
class Failure:
    """The calls of one operator, in one dtype on one device, whose same results are wrong. The first is saved."""

    op: str
    summary: str
    path: Path
    count: int = 1
    unsaved: str | None = None  # why nothing is at `path`

    def __str__(self) -> str:
        head, *lines = map(printable, self.summary.splitlines())
        replay = printable(shlex.join(["accel", "replay", str(self.path)]))
        last = printable(self.unsaved or "") or f"replay: {replay}"
        return "\n  ".join([f"FAIL  {head} · {counted(self.count, 'call')}", *lines, last])


@dataclass
class Cover:
    """The aten calls of a backward that is judged as a whole. They count as not judged until it has been."""

    report: "Audit"
    waiting: list[tuple[str, int]] = field(default_factory=list)

    def count(self, name: str, amount: int, is_judged: bool) -> None:
        self.waiting.append((name, amount))
        self.report.count(name, amount, is_judged)

    def credit(self) -> None:
        while self.waiting:
            self.report.credit(*self.waiting.pop())


class Audit(Tally):
    """What `audit` found. `str()` also lists the calls that it left alone, with why.

    Arithmetic is two operations for each term of a product, and otherwise one for each element. Without `ops`, the
    backward's is not counted. A Triton kernel that is not registered is not counted at all.

    Attributes:
        ok: Whether something was judged, and nothing failed. It says nothing of the unjudged share.
        calls: How many of the chosen calls were seen.
        judged: How many forwards and backwards gave evidence.
        failures: One for each operator, kernel, dtype, device and set of wrong results. Each has `op`, `summary`,
            `count`, and the `path` of the first one's case, for `accel replay`.
        unjudged: How many calls computed something and got no verdict.
        unjudged_share: Their share of the arithmetic, from 0 to 1.
        derived_share: The share of the arithmetic that was judged by derived bounds, and not by sampled rounding.
    """

    def __init__(self, *, sees_aten: bool = False) -> None:
        super().__init__()
        self.sees_aten = sees_aten  # then arithmetic is counted by aten calls, and otherwise by torch's functions
        self.remarks: list[str] = []
        self._custom: set[str] = set()  # the `autograd.Function`s that ran, and that no operator stands for
        self._thread = threading.local()
        self.failures_by_kind: dict[Any, Failure] = {}
        self.verdicts = {"forward": 0, "backward": 0, "inconclusive": 0}
        self._is_call_judged = False  # the one in progress
        self._judged_arithmetic = self._sampled_arithmetic = 0  # the second is a part of the first
        self._unjudged_calls: Counter[str] = Counter()
        self._unjudged_arithmetic: Counter[str] = Counter()

    def note(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        was_judged, self._is_call_judged = self._is_call_judged, False
        if self.sees_aten or private_torch.graph_task() >= 0:  # no function mode sees most of a backward
            return
        name = getattr(function, "__name__", "")
        with private_torch.without_function_modes():
            amount = arithmetic_of(name, args, kwargs, result)
        self._add(name.strip("_"), amount, was_judged)

    def count(self, name: str, amount: int, is_judged: bool) -> None:
        """A call with so much arithmetic has been made."""
        if self.sees_aten:
            self._add(name, amount, is_judged)
        else:
            self._is_call_judged = is_judged

    def count_sampled(self, amount: int) -> None:
        """Of the arithmetic that was judged, so much had its errors from sampled rounding."""
        self._sampled_arithmetic += amount

    def _add(self, name: str, amount: int, is_judged: bool) -> None:
        if is_judged:
            self._judged_arithmetic += amount
        elif amount:
            self._unjudged_calls[name] += 1
            self._unjudged_arithmetic[name] += amount

    def credit(self, name: str, amount: int) -> None:
        """A call that was counted as not judged has been judged after all."""
        self._judged_arithmetic += amount
        self._unjudged_calls -= Counter({name: int(amount > 0)})
        self._unjudged_arithmetic[name] -= amount

    def cover(self, nodes: Iterable[Any]) -> Cover:
        """For a call whose backward is these nodes of autograd's graph."""
        cover = Cover(self)
        for node in nodes if self.sees_aten else ():
            node.metadata[id(self)] = cover
        return cover

    def present_cover(self) -> Cover | None:
        """With gradients enabled, a node is repeating a checkpointed forward."""
        node = None if torch.is_grad_enabled() else private_torch.autograd_node()
        return node.metadata.get(id(self)) if node else None

    def note_custom_backward(self, node: Any) -> None:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            self._custom.add(type(node).__name__.removesuffix("Backward"))

    @property
    def is_aside(self) -> bool:
        return getattr(self._thread, "is_aside", False)

    def is_in_view(self) -> bool:
        return any(getattr(mode, "audit", None) is self for mode in private_torch.active_dispatch_modes())

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """A block whose calls are part of one that is judged. A kernel runs there as it does unobserved."""
        is_on_top = any(getattr(mode, "audit", None) is self for mode in private_torch.active_dispatch_modes()[-1:])
        before, self._thread.is_aside = self.is_aside, self.sees_aten
        try:
            with private_torch.without_top_dispatch_mode() if is_on_top else contextlib.nullcontext():
                yield
        finally:
            self._thread.is_aside = before

    @property
    def unjudged(self) -> int:
        """How many calls computed something and got no verdict. Without `ops`, those in a backward are not counted."""
        return self._unjudged_calls.total()

    @property
    def unjudged_share(self) -> float:
        """Their share of the arithmetic, from 0 to 1."""
        unjudged = self._unjudged_arithmetic.total()
        return unjudged / max(unjudged + self._judged_arithmetic, 1)

    @property
    def derived_share(self) -> float:
        """The share of the arithmetic that was judged as a built-in or defined operator, and not as aten's."""
        derived = self._judged_arithmetic - self._sampled_arithmetic
        return derived / max(self._unjudged_arithmetic.total() + self._judged_arithmetic, 1)

    def _aten_lines(self) -> list[str]:
        """There are dozens of operators, so one line has them all, and one each reason."""
        left: dict[str, Counter[str]] = {}
        for (op, why), count in self.passed.items():
            left.setdefault(why, Counter())[op] = count
        checked = self.seen - sum(left.values(), Counter[str]())
        lines = [f"checked: {_counted(checked)}"] if checked else []
        for why, ops in left.items():
            lines.append(f"not checked, since {printable(why)}: {_counted(ops)}")
        if self._sampled_arithmetic:
            lines.append(f"Derived bounds judged {self.derived_share:.1%} of the arithmetic.")
        if custom := sorted(self._custom - _TORCHS_FUNCTIONS):
            advice = "A wrong formula passes that. Register the function, or use accel.compare"
            lines.append(printable(f"Of {listing(custom)}, only the calls inside were judged. {advice}."))
        if REPEAT in left:
            lines.append(f"Of the calls with one operator, shapes, strides and dtypes, {BUDGET}.")
        return [*lines, *map(printable, self.remarks)]

    def _omissions(self) -> list[str]:
        if not self.unjudged:
            return []
        named = [f"{printable(name)} {count:,}" for name, count in self._unjudged_calls.most_common()]
        rest = len(named) - _MOST_NAMED
        return [f"not judged: {', '.join(named[:_MOST_NAMED])}" + (f", and {rest} more functions" if rest > 0 else "")]

    @property
    def judged(self) -> int:
        return self.verdicts["forward"] + self.verdicts["backward"]

    @property
    def failures(self) -> list[Failure]:
        return list(self.failures_by_kind.values())

    @property
    def ok(self) -> bool:
        """Something was judged, and nothing failed."""
        return bool(self.judged and not self.failures_by_kind)

    def __str__(self) -> str:
        status = "FAIL" if self.failures_by_kind else "PASS" if self.ok else "NOTHING JUDGED"
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self.verdicts.items())
        total = f"{status}: {self.calls:,} supported calls seen. Verdicts: {counts}."
        share = f"{min(max(self.unjudged_share, 0.001), 0.999 if self._judged_arithmetic else 1):.1%}"
        total += f" Not judged: {self.unjudged:,} calls, with {share} of the arithmetic." if self.unjudged else ""
        lines = self._aten_lines() if self.sees_aten else self._lines("checked", "not checked")
        return "\n".join([*map(str, self.failures), *lines, *self._omissions(), total])


def _counted(calls: Counter[str]) -> str:
    return ", ".join(f"{printable(name)} {count:,}" for name, count in calls.most_common())


def arithmetic_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """Two for each term of a product, and otherwise one for each element. 0 for a call that computes nothing."""
    word, operands, results = name.strip("_"), _floats((args, kwargs)), _floats(result)
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    if word in _MOVES or word.endswith("_like") or word.startswith("new_") or not operands:
        return 0
    if not is_in_place and all(
        any(private_torch.base_of(out) is private_torch.base_of(x) for x in operands) for out in results
    ):
        return 0
    elements = max(sum(x.numel() for x in results), *(x.numel() for x in operands))
    try:
        return _in_products(word, args, operands, results) or elements
    except (IndexError, RuntimeError):  # operands in another order, or nested ones
        return elements


def _in_products(word: str, args: Sequence[Any], operands: list[Tensor], results: list[Tensor]) -> int:
    if _PRODUCTS.fullmatch(word):
        left = operands[1] if word.startswith(("add", "badd")) or word == "rmatmul" else operands[0]
        return 2 * results[0].numel() * left.shape[-1]
    if word == "scaled_dot_product_attention":
        query, key, value = operands[:3]
        return 2 * results[0].shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    if word.startswith("conv"):
        return 2 * (operands[0] if "transpose" in word else results[0]).numel() * operands[1].shape[1:].numel()
    if word == "einsum" and isinstance(args[0], str) and len(operands) > 1:
        subscripts = (each.strip().replace("...", "") for each in args[0].partition("->")[0].split(","))
        sizes = {axis: n for each, x in zip(subscripts, operands) for axis, n in zip(each[::-1], x.shape[::-1])}
        summed = (size for axis, size in sizes.items() if axis not in args[0].partition("->")[2])
        return 2 * results[0].numel() * math.prod(summed)
    return 0


def _floats(tree: Any) -> list[Tensor]:
    if isinstance(tree, list | tuple | dict):
        return [x for part in (tree.values() if isinstance(tree, dict) else tree) for x in _floats(part)]
    return [tree] if isinstance(tree, Tensor) and is_inexact(tree) else []
