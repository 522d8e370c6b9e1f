"""`accel.as_tests`. It only notes its arguments, since the worker imports the test file again to find the kernel."""

import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple


class Declaration(NamedTuple):
    kernel: Callable[..., Any] | str | None
    op: str | None
    keywords: Mapping[str, Any]


def as_tests(kernel: Callable[..., Any] | str | None = None, op: str | None = None, **keywords: Any) -> Any:
    """A pytest test with one item for each operator and dtype. See docs/ci.md#pytest.

    Give the result a name that pytest collects, as in `test_gelu = accel.as_tests(my_gelu, "gelu")`.

    Args:
        kernel: A function, a module or a target, as for `validate`.
        op: The operator that it computes.
        **keywords: The other arguments of `validate`. An item runs on one local device, so `scheduler` and a list of
            devices are refused.
    """

    def test(_instance: Any = None, /, *, accel_kernel: Any, request: Any) -> None:
        accel_kernel.run(request.node.user_properties)

    caller = sys._getframe(1)
    place = SimpleNamespace(__code__=caller.f_code.replace(co_firstlineno=caller.f_lineno))  # pytest reports this line
    vars(test).update(place_as=place, _accel_declaration=Declaration(kernel, op, keywords))
    return test
