"""The support table: what each kernel says that it takes."""

from collections.abc import Iterable, Iterator

from rich.table import Table
from rich.text import Text

from accel.core.text import printable
from accel.dispatch.registry import Kernel
from accel.reports.terminal import table
from refimpl.core.limits import describe


def support_table(kernels: Iterable[Kernel]) -> Table:
    result = table("operator", "backend", "devices", "dtypes", "limits")
    result.columns[0].no_wrap = True
    for kernel in sorted(kernels, key=lambda each: (each.operator.name, -(each.priority or 0))):
        row = (kernel.operator.name, kernel.name, ", ".join(kernel.devices or ["any"]), ", ".join(kernel.dtypes))
        result.add_row(*(Text(printable(each)) for each in (*row, "; ".join(_limits(kernel)))))
    return result


def _limits(kernel: Kernel) -> Iterator[str]:
    limits = kernel.limits
    yield from (f"{axis}: {describe(sizes)}" for axis, sizes in limits.axes.items())
    yield from [f"layouts: {', '.join(limits.layouts)}"] if limits.layouts else []
    yield from (f"{name}={' or '.join(map(repr, values))}" for name, values in limits.options.items())
    yield from (rule.name for rule in limits.where)
    yield from [f"allows {', '.join(sorted(limits.allow))}"] if limits.allow else []
    yield from [f"overwrites {', '.join(limits.clobbers)}"] if limits.clobbers else []
    yield from ["batch invariant"] if limits.batch_invariant else []
    yield from ["no gradients"] if limits.grad is False else []
    if kernel.is_native:
        yield "whatever torch refuses, which `accel validate` finds"
    elif kernel.priority is None:
        yield "only when named"
