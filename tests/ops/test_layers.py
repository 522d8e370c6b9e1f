"""A language model's layers against mpmath, which finds the gradients from the forward's definition alone."""

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.proofs import assert_close, leaves, normal, precise_gradients, precisely

import accel
import refimpl

exp, log, sqrt, tanh, erf = (np.frompyfunc(getattr(mpmath, name), 1, 1) for name in "exp log sqrt tanh erf".split())  # noqa: SIM905
LABELS, CLASS_WEIGHTS = np.array([2, -100, 0, 2]), np.array([0.5, 2.0, 1.25])
ANGLES = np.outer(np.arange(4), [1.0, 0.01])
POSITIONS = np.array([[3, 0]])


def rms(x, w, eps=0.25):
    return x / sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) * w


def log_sum(z):
    return log(exp(z).sum(-1))


def cross_entropy(z, s=0.25, cap=2.0, z_loss=0.5):
    z, kept = cap * tanh(z / cap), np.flatnonzero(LABELS >= 0)
    surprise, t = log_sum(z)[:, None] - z, LABELS[kept]
    rows = (1 - s) * CLASS_WEIGHTS[t] * surprise[kept, t] + s / 3 * (CLASS_WEIGHTS * surprise[kept]).sum(-1)
    return rows.sum() / CLASS_WEIGHTS[t].sum() + z_loss * (log_sum(z)[kept] ** 2).sum() / len(kept)


def rope(x, first, second):
    """Each pair is a complex number, and is multiplied by its position's."""
    turned = (x[..., first] + 1j * x[..., second]) * (np.cos(ANGLES) + 1j * np.sin(ANGLES))[POSITIONS[0]]
    out = x.copy()
    out[..., first], out[..., second] = (np.frompyfunc(part, 1, 1)(turned) for part in (mpmath.re, mpmath.im))
    return out


def gpt_oss(gate, up):
    a = np.minimum(gate, 0.75)
    return a / (1 + exp(-1.702 * a)) * (np.minimum(np.maximum(up, -0.75), 0.75) + 1)


def merge(out_a, a, out_b, b):
    return (exp(a)[:, None] * out_a + exp(b)[:, None] * out_b) / (exp(a) + exp(b))[:, None], log(exp(a) + exp(b))


def route(logits):
    scores = 1 / (1 + exp(-logits))
    ids = np.argsort(-(scores + CLASS_WEIGHTS / 10).astype(float))[:, :2]
    return (weights := np.take_along_axis(scores, ids, -1)) / weights.sum(-1, keepdims=True)


LOSS = {"target": LABELS, "weight": CLASS_WEIGHTS, "label_smoothing": 0.25, "softcap": 2.0, "z_loss": 0.5}
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES), "positions": POSITIONS}
# Each has the operands' shapes, the other arguments, and the definition.
PROOFS = [
    ("silu", {"input": (5,)}, {}, lambda x: x / (1 + exp(-x))),
    ("swiglu", {"gate": (6,), "up": (6,)}, {}, lambda a, b: a / (1 + exp(-a)) * b),
    ("swiglu", {"gate": (9,), "up": (9,)}, {"alpha": 1.702, "limit": 0.75, "up_offset": 1.0}, gpt_oss),
    ("geglu", {"gate": (5,), "up": (5,)}, {}, lambda a, b: a * (1 + erf(a / mpmath.sqrt(2))) / 2 * b),
    ("rms_norm", {"input": (2, 3), "weight": (3,)}, {"normalized_shape": (3,), "eps": 0.25}, rms),
    (
        "add_rms_norm",
        {"input": (2, 3), "residual": (2, 3), "weight": (3,)},
        {"eps": 0.25},
        lambda x, r, w: (rms(x + r, w), x + r),
    ),
    (
        "layer_norm",
        {"input": (2, 3), "weight": (3,), "bias": (3,)},
        {"normalized_shape": (3,), "eps": 0.25},
        lambda x, w, b: rms(x - x.sum(-1, keepdims=True) / 3, w) + b,
    ),
    ("rope", {"input": (1, 1, 2, 5)}, TABLES, lambda x: rope(x, [0, 1], [2, 3])),
    ("rope", {"input": (1, 1, 2, 5)}, TABLES | {"interleaved": True}, lambda x: rope(x, [0, 2], [1, 3])),
    ("linear", {"input": (2, 2, 3), "weight": (2, 3), "bias": (2,)}, {}, lambda x, w, b: x @ w.T + b),
    ("matmul", {"input": (2, 1, 2, 2), "other": (2, 2, 1)}, {}, np.matmul),
    ("matmul", {"input": (3,), "other": (2, 3, 2)}, {}, np.matmul),
    (
        "grouped_mm",
        {"mat_a": (3, 2), "mat_b": (3, 2, 2), "bias": (3, 2)},
        {"offs": [1, 1, 3]},
        lambda a, b, c: np.concatenate([a[:1] @ b[0] + c[0], a[1:] @ b[2] + c[2]]),
    ),
    (
        "grouped_mm",
        {"mat_a": (2, 3), "mat_b": (3, 2)},
        {"offs": [2, 3]},
        lambda a, b: np.stack([a[:, :2] @ b[:2], a[:, 2:] @ b[2:]]),
    ),
    ("embedding", {"weight": (3, 2)}, {"input": [[2, 0], [2, 2]]}, lambda w: w[[[2, 0], [2, 2]]]),
    ("cross_entropy", {"input": (4, 3)}, LOSS, cross_entropy),
    (
        "linear_cross_entropy",
        {"input": (4, 2), "linear_weight": (3, 2), "linear_bias": (3,)},
        LOSS,
        lambda x, w, b: cross_entropy(x @ w.T + b),
    ),
    ("merge_attention_states", {"out_a": (2, 2), "lse_a": (2,), "out_b": (2, 2), "lse_b": (2,)}, {}, merge),
    ("moe_route", {"logits": (3, 3)}, {"k": 2, "scoring": "sigmoid", "bias": CLASS_WEIGHTS / 10}, route),
    ("topk", {"input": (2, 4)}, {"k": 2}, lambda x: np.sort(x)[:, :1:-1]),
    ("sort", {"input": (4, 2)}, {"dim": 0}, lambda x: np.sort(x, 0)),
]


@pytest.mark.parametrize(("op", "shapes", "others", "definition"), PROOFS, ids=[each[0] for each in PROOFS])
def test_values_and_gradients_match_mpmath(op, shapes, others, definition):
    operands = normal(*shapes.values())
    arguments, wanted = dict(zip(shapes, operands)) | others, leaves(precisely(definition, *operands))
    assert_close(leaves(getattr(refimpl, op)(**arguments))[: len(wanted)], wanted)
    upstream = normal(*map(np.shape, wanted), seed=1)
    gradients = getattr(refimpl, f"{op}_backward")(upstream if upstream[1:] else upstream[0], **arguments)
    assert_close(gradients, precise_gradients(definition, upstream, *operands))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_rms_norms_usual_epsilon_is_torchs(dtype):
    x = torch.finfo(torch.promote_types(dtype, torch.float32)).eps ** 0.5 * torch.tensor([[1.0, -2.0]], dtype=dtype)
    assert refimpl.check(F.rms_norm(x, (2,)), "rms_norm", x, (2,)).ok
    assert not refimpl.check(F.rms_norm(x, (2,), eps=0.0), "rms_norm", x, (2,)).ok


def test_a_norm_that_rounds_twice_needs_its_allowance():
    torch.manual_seed(0)
    x, w = torch.randn(8, 256).bfloat16(), torch.randn(256).bfloat16()
    twice = F.rms_norm(x, (256,), eps=1e-6) * w
    assert "allow=['narrow_intermediates']" in str(refimpl.check(twice, "rms_norm", x, [256], w, 1e-6))
    assert refimpl.check(twice, "rms_norm", x, [256], w, 1e-6, allow=["narrow_intermediates"]).ok
    assert refimpl.check(accel.rms_norm(x, [256], w, 1e-6), "rms_norm", x, 256, w, 1e-6).ok


def test_a_mean_over_no_labels_is_open_but_its_gradient_is_zero():
    logits, labels = np.float32([[1, 2]]), [-100]
    assert {refimpl.check(np.float32(x), "cross_entropy", logits, labels).status for x in (0, np.nan)} == {
        "inconclusive"
    }
    assert not refimpl.cross_entropy_backward(1.0, logits, labels).any()


def test_merging_two_halves_of_the_keys_gives_attention_over_all():
    q, k, v = normal((2, 3, 4), (2, 6, 4), (2, 6, 5))
    parts = [refimpl.sdpa(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(2), slice(2, 6))]
    assert_close(refimpl.merge_attention_states(*parts[0], *parts[1]), refimpl.sdpa(q, k, v, return_lse=True))


@pytest.mark.parametrize(("ranks", "size"), [((2, 3), 8), ((3, 2), 16), ((2, 2), 24), ((3, 3), None)])
def test_every_form_of_grouped_product_is_torchs(ranks, size):
    torch.manual_seed(0)
    a, b = (torch.randn(shape[-rank:]) for shape, rank in zip([(3, 8, 24), (3, 24, 16)], ranks))
    offs = size and torch.tensor([4, 4, size], dtype=torch.int32)
    assert refimpl.check(F.grouped_mm(a, b, offs=offs), "grouped_mm", a, b, offs=offs).ok


def test_the_compiled_embedding_gradient_is_numpys():
    (g, table), indices = normal((50, 3), (7, 3)), np.arange(50) ** 2 % 7
    options = {"padding_idx": -6, "scale_grad_by_freq": True}
    assert_close(*(each.embedding_backward(g, indices, table, **options) for each in (refimpl.jit, refimpl)))


@pytest.mark.parametrize(
    ("op", "args", "options", "message"),
    [
        ("rms_norm", (np.ones((2, 3)), (2,)), {}, r"input has shape \(2, 3\); it must end in normalized_shape"),
        ("layer_norm", (np.ones((2, 3)), (2, 3), np.ones(6)), {}, r"weight has shape \(6,\); it must be normalized"),
        ("cross_entropy", (np.ones((1, 3)), [3]), {}, "target holds 3; a label is from 0 to 2, or else -100"),
        ("cross_entropy", (np.ones((1, 3)), np.ones((1, 3))), {}, "target has dtype float64; it must be int64"),
        ("embedding", ([-1], np.ones((2, 2))), {}, "input holds -1; the table has rows 0 to 1"),
        ("embedding", ([0], np.ones((2, 2))), {"max_norm": 1.0}, "max_norm and sparse are not covered"),
        ("rope", (np.ones((1, 1, 2, 2)), [[1.0]], [[0.0]]), {}, "must have a row for each token"),
        ("rope", (np.ones((1, 1, 1, 2)), [[1.0]], [[0.0]], [[1]]), {}, "positions holds 1"),
        ("rope", (np.ones((1, 1, 1, 2)), [[1.0, 1.0]], [[0.0, 0.0]]), {}, "at most E/2 columns"),
        ("matmul", (np.ones((2, 1, 1)), np.ones((3, 1, 1))), {}, "leading dimensions must broadcast"),
        ("matmul", (1.0, np.ones(1)), {}, "at least one dimension"),
        ("grouped_mm", (np.ones((2, 1)), np.ones((2, 1, 1))), {"offs": [2, 1]}, "offs must not fall"),
        ("grouped_mm", (np.ones((2, 1)), np.ones((2, 1, 1))), {}, "offs must be given"),
    ],
)
def test_a_bad_call_is_named(op, args, options, message):
    with pytest.raises(refimpl.InvalidInput, match=message):
        getattr(refimpl, op)(*args, **options)
