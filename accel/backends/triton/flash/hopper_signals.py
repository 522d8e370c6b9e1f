"""Hardware barriers between and within warpgroups, for which Gluon has no words.

Triton numbers its own barriers from 0, one for each partition, and leaves those from 8 up alone.
"""

# mypy: disable-error-code="untyped-decorator"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language import tensor as T


@gluon.constexpr_function
def _code(name: str, group: int, limit: float = 0.0) -> str:
    flag = f"above_{group}"
    return {
        "declare": f".reg .pred {flag}; mov.b32 $0, 0;",
        "await": f"bar.sync {8 + group}, 256; mov.b32 $0, 0;",
        "pass": f"bar.arrive {9 - group}, 256; mov.b32 $0, 0;",
        "meet": "bar.sync 12, 256; mov.b32 $0, 0;",
        "compare": f"setp.gtu.f32 {flag}, $2, {limit}; setp.gtu.or.f32 {flag}, $3, {limit}, {flag}; "
        "mov.b32 $0, 0; mov.b32 $1, 0;",
        "vote": f"{{ .reg .pred any; bar.red.or.pred any, {10 + group}, 128, {flag}; selp.b32 $0, 1, 0, any; }}",
    }[name]


@gluon.jit
def _run(NAME: constexpr, GROUP: constexpr) -> T:
    return gl.inline_asm_elementwise(_code(NAME, GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def begin(TILING: constexpr, GROUP: constexpr) -> None:
    """Each warpgroup does this once, first."""
    _run("declare", GROUP)
    if GROUP == 1:
        pass_turn(TILING, GROUP)


@gluon.jit
def await_turn(TILING: constexpr, GROUP: constexpr) -> None:
    """Two warpgroups may take turns to start their products, so that one's exp falls beside the other's products."""
    if TILING.turns:
        _run("await", GROUP)


@gluon.jit
def pass_turn(TILING: constexpr, GROUP: constexpr) -> None:
    if TILING.turns:
        _run("pass", GROUP)


@gluon.jit
def await_other(GROUP: constexpr) -> None:
    """Wait for the other warpgroup's `tell_other`. Those that take turns cannot use these."""
    _run("await", GROUP)


@gluon.jit
def tell_other(GROUP: constexpr) -> None:
    _run("pass", GROUP)


@gluon.jit
def meet() -> None:
    """Wait until the other warpgroup is here too."""
    _run("meet", 0)


@gluon.jit
def any_above(rows: T, LIMIT: constexpr, GROUP: constexpr) -> T:
    """Whether any of a warpgroup's 64 numbers, of which each thread holds two, is above the limit or NaN.

    A reduction would go through shared memory, which costs the forward up to a tenth of its speed. Assembly cannot turn
    a tensor into a scalar, so two pieces of it share a register.
    """
    gl.inline_asm_elementwise(_code("compare", GROUP, LIMIT), "=r,=r,r,r", [rows], gl.int32, False, 2)
    return _run("vote", GROUP) > 0
