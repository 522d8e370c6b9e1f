"""Ways to hold a reference to something other than itself: mpmath, finite differences and torch."""

import mpmath
import numpy as np
import torch
from ops.peers import PEERS

import accel
import refimpl
from refimpl.core.operators import find_operator
from refimpl.strategies import cases

DIGITS = 50
SPECS = {op: find_operator(op).spec for op in PEERS}
OPTIMIZERS = [op for op, spec in SPECS.items() if spec.in_place]
DIFFERENTIABLE = {op: spec.differentiable for op, spec in SPECS.items() if spec.differentiable}
EVERY_OP = [*SPECS, *(f"{op}_backward" for op in DIFFERENTIABLE)]

_ELEMENTWISE = {"M": range(31), "N": range(130)}
_ATTENTION = {"B": range(4), "Hkv": range(1, 4), "G": range(1, 4), "L": range(71), "S": range(71), "E": range(1, 41)}
_TOKENS = {"B": range(6), "T": range(20), "H": range(1, 5), "E": range(1, 17)}
_MATRICES = {"M": range(40), "N": range(40), "K": range(70)}
_AXES = {
    "addmm": _MATRICES,
    "baddbmm": _MATRICES | {"B": range(4)},
    "int4_matmul": {"M": range(20), "N": range(33), "groups": range(6)},
    "sdpa": _ATTENTION | {"Ev": range(1, 41)},
    "varlen_attention": _ATTENTION | {"B": range(1, 6)},
    "transform_bias_rescale_qkv": _TOKENS,
    "multi_head_attention": _TOKENS,
    **{op: _ELEMENTWISE | {"T": range(1, 6)} for op in OPTIMIZERS},
}
_EXTENSIONS = {
    "sdpa": {
        "causal_align": ["top_left", "bottom_right"],
        "window_size": [(-1, -1), (5, 0), (3, 4), (0, 0), (9, -1), (-1, 2)],
        "softcap": [None, 2.0, 30.0],
        "return_lse": [False, True],
        "dropout_p": [0.0, 0.25, 1.0],
        "sinks": [None, "float32"],
    },
    "varlen_attention": {"return_lse": [False, True], "sinks": [None, "float32"]},
    "transform_bias_rescale_qkv": {"lengths": [None, "int64"]},
    "multi_head_attention": {"lengths": [None, "int64"]},
}


def forward_of(op):
    return op.removesuffix("_backward").replace("scaled_dot_product_attention", "sdpa")


def small_cases(op, *, axes=(), options=(), **limits):
    """Cases of modest size, with every extension on unless `options` says otherwise."""
    forward = forward_of(op)
    known = find_operator(op).kernel_options
    options = {name: each for name, each in (_EXTENSIONS.get(forward, {}) | dict(options)).items() if name in known}
    ordinary = {name: range(max(axis.sizes) + 30) for name, axis in SPECS[forward].axes.items() if axis.long}
    return cases(op, axes=dict(axes) | _AXES.get(forward, ordinary), options=options, **limits)


def options_of(case):
    """The case's options, with a dropout mask where the oracle needs one."""
    options = case.kwargs
    if 0 < options.get("dropout_p", 0) < 1:
        query, key, _ = case.args[-3:]
        shape = (*query.shape[:-1], key.shape[-2])
        options["dropout_mask"] = np.random.default_rng(0).random(shape) >= options["dropout_p"]
    return options


def normal(*shapes, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def leaves(result):
    """The arrays of a nested result, in order."""
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in leaves(part)]
    return [] if result is None else [result]


def mapped(function, tree):
    """`tree` with `function` applied to each array or tensor in it."""
    if isinstance(tree, dict):
        return {name: mapped(function, part) for name, part in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(mapped(function, part) for part in tree)
    return function(tree) if hasattr(tree, "shape") else tree


def assert_close(actual, expected, tolerance=1e-12, floor=1.0):
    """Each error is within tolerance · (|expected| + floor). Shapes, NaN and infinities must match exactly."""
    __tracebackhide__ = True
    for seen, wanted in zip(leaves(actual), leaves(expected), strict=True):
        wanted = wanted.detach().numpy() if torch.is_tensor(wanted) else np.asarray(wanted)
        np.testing.assert_allclose(seen, wanted.astype(np.float64), tolerance, tolerance * floor, strict=True)


def assert_relative(actual, expected, tolerance=1e-13):
    __tracebackhide__ = True
    assert_close(actual, expected, tolerance, floor=1e-290)


def largest(*trees):
    """The largest finite magnitude, and at least 1."""
    return max([1.0, *(np.abs(x[np.isfinite(x)]).max(initial=0) for x in leaves(trees))])


def exact(x):
    """An array of mpmath numbers."""
    x = np.asarray(x, np.float64)
    return np.array([mpmath.mpf(each) for each in x.flat], object).reshape(x.shape)


def precisely(function, *arrays):
    with mpmath.workdps(DIGITS):
        return function(*map(exact, arrays))


def precise_gradients(function, upstream, *arrays):
    """The gradients of Σ upstream · function(*arrays), which mpmath finds from the forward formula alone."""
    points = [exact(x) for x in arrays]

    def slope(which, index):
        def total(t):
            moved = [x.copy() for x in points]
            moved[which][index] = t
            return sum(np.sum(exact(g) * y) for g, y in zip(leaves(upstream), leaves(function(*moved)), strict=True))

        return float(mpmath.diff(total, points[which][index]))

    with mpmath.workdps(DIGITS):
        return [np.reshape([slope(i, at) for at in np.ndindex(x.shape)], x.shape) for i, x in enumerate(points)]


def precise_attention(q, k, v, bias=0, scale=None, softcap=None, kept=1):
    """One head in mpmath, from the definition: the output, the lse and the probabilities."""
    s = q @ k.T * (1 / mpmath.sqrt(q.shape[1]) if scale is None else scale)
    if softcap is not None:
        s = np.frompyfunc(mpmath.tanh, 1, 1)(s / softcap) * softcap
    weights = np.frompyfunc(mpmath.exp, 1, 1)(s + bias)
    totals = weights.sum(1)
    p = np.array([row / (total or 1) for row, total in zip(weights, totals)])
    return (p * kept) @ v, np.frompyfunc(mpmath.log, 1, 1)(totals), p


def assert_matches_differences(op, **arguments):
    """Each gradient agrees with central differences of the forward, along three random directions."""
    rng, step = np.random.default_rng(1), 1e-6
    forward, backward = getattr(refimpl, op), getattr(refimpl, f"{op}_backward")
    outputs = len(find_operator(op).upstream)
    upstream = [rng.standard_normal(y.shape) for y in leaves(forward(**arguments))[:outputs]]
    gradients = leaves(backward(upstream if outputs > 1 else upstream[0], **arguments))
    names = [name for name in DIFFERENTIABLE[op] if name in arguments and arguments[name].dtype != bool]
    for name, gradient in zip(names, gradients, strict=True):
        for direction in rng.standard_normal((3, *arguments[name].shape)):
            up, down = (leaves(forward(**arguments | {name: arguments[name] + h * direction})) for h in (step, -step))
            slope = sum((g * (a - b)).sum() for g, a, b in zip(upstream, up, down)) / (2 * step)
            np.testing.assert_allclose((gradient * direction).sum(), slope, 1e-6, 1e-7, err_msg=name)


def run_kernel(kernel, case):
    """What a torch kernel with the forward's signature gives for a case. Autograd serves for a backward case."""
    args, kwargs = accel.tensors(case, "cpu")
    if "dropout_mask" in (options := options_of(case)):
        kwargs["dropout_mask"] = torch.from_numpy(options["dropout_mask"])
    if case.op in OPTIMIZERS:
        kernel(*args, **kwargs)
        return args[:-1]
    if not case.op.endswith("_backward"):
        return kernel(*args, **kwargs)
    upstream, *args = mapped(torch.detach, args)  # which also parts operands that are one tensor
    named = dict(zip(find_operator(forward_of(case.op)).required, args)) | kwargs
    operands = [named.get(name) for name in DIFFERENTIABLE[forward_of(case.op)]]
    wanted = [x.requires_grad_() for x in operands if x is not None and x.is_floating_point()]
    outputs = leaves(kernel(*args, **kwargs))[: len(leaves(upstream))]
    if outputs[0].requires_grad:
        found = iter(torch.autograd.grad(outputs, wanted, leaves(upstream), materialize_grads=True))
    else:  # an empty result depends on nothing
        found = map(torch.zeros_like, wanted)
    return tuple(next(found) if x is not None and x.is_floating_point() else None for x in operands)


def assert_matches_torch(case, tolerance=1e-12):
    """A float64 case agrees with torch, in float64 arrays of its own, and its inputs are left as they were."""
    arguments = [case.args, list(case.kwargs.values())]
    before = mapped(np.ndarray.tobytes, arguments)
    result = getattr(refimpl, case.op)(*case.args, **options_of(case))
    assert mapped(np.ndarray.tobytes, arguments) == before
    inputs = [x for x in leaves(arguments) if isinstance(x, np.ndarray)]
    assert not any(np.may_share_memory(x, y) for x in inputs for y in leaves(result))
    for seen, wanted in zip(leaves(result), leaves(run_kernel(PEERS[forward_of(case.op)], case)), strict=True):
        stored = 1e-6 if wanted.dtype == torch.float32 else 0  # the gradient of a float32 mask is a float32
        assert_close(seen, wanted, max(tolerance, stored), largest(seen) if seen.ndim > 1 and tolerance > 1e-12 else 1)
