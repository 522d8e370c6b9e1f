"""The correct code that the faults share. It computes in float64 and rounds once."""

import itertools
import math

import torch

INF = math.inf


def fault(faulty, repaired, op, dtype, report, conditions, witness, **limits):
    """One entry of a `FAULTS` list."""
    return {
        "faulty": faulty,
        "repaired": repaired,
        "op": op,
        "dtype": dtype,
        "limits": limits,
        "report": report,
        "conditions": conditions,
        "witness": witness,
    }


def normals(dtype, *shapes):
    """A seeded normal tensor of each shape."""
    generator = torch.Generator().manual_seed(2)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def room(tensor):
    """How many elements lie between a tensor's first one and the end of its storage."""
    return tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()


def read(tensor, strides):
    """What a kernel loads if it walks a tensor with these strides. Addresses stop at the end of the storage."""
    if tensor.numel() == 0:
        return tensor
    address = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(tensor.shape, strides, strict=True):
        address = address[..., None] + stride * torch.arange(size)
    memory = tensor.as_strided((room(tensor),), (1,))
    return memory[address.clamp(max=len(memory) - 1)]


def dense_strides(shape):
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def leftover(shape, dtype):
    """A stand-in for what earlier work left in a buffer or in registers."""
    return torch.arange(1, math.prod(shape) + 1, dtype=torch.float32).sin().reshape(shape).to(dtype)


def overflow(wide, dtype=torch.float32):
    """The same numbers, with infinity for those that `dtype` cannot hold."""
    return wide * torch.where(wide.abs() > torch.finfo(dtype).max, INF, 1.0)


class EditGradient(torch.autograd.Function):
    """The identity, with a function applied to the gradient on its way back."""

    @staticmethod
    def forward(ctx, tensor, edit):
        ctx.edit = edit
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.edit(gradient), None


class AddGradientOf(torch.autograd.Function):
    """The first tensor's value, with the gradient of the sum of both."""

    @staticmethod
    def forward(ctx, tensor, other):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


def score_scale(scale, head_size):
    return max(head_size, 1) ** -0.5 if scale is None else scale


def band(queries, keys, window, diagonal):
    """True where a query sees a key under a (left, right) window, or None if it sees them all."""
    left, right = window
    if left < 0 and right < 0:
        return None
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - diagonal
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def normalise(scores):
    """Probabilities and the log of each row's sum. A row that sees nothing gives zeros and -inf."""
    top = scores.detach().amax(-1, keepdim=True) if scores.shape[-1] else scores.new_zeros(*scores.shape[:-1], 1)
    top = top.masked_fill(top == -INF, 0)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    empty = total == 0
    total = total.masked_fill(empty, 1)
    return weights / total, (top + total.log()).masked_fill(empty, -INF).squeeze(-1)


def attend(q, k, v, masks=(), scale=None, cap=None):
    """Attention and its log-sum-exp on float64 operands. Each mask is boolean, additive or None."""
    scores = q @ k.mT * score_scale(scale, q.shape[-1])
    if cap is not None:
        scores = cap(scores)
    for mask in masks:
        if mask is not None:
            scores = torch.where(mask, scores, -INF) if mask.dtype == torch.bool else scores + mask.double()
    probabilities, lse = normalise(scores)
    return probabilities @ v, lse


def per_head(query, key, value, enable_gqa):
    """The operands in float64, with the same leading axes and one key and value head for each query head."""
    operands = [query.double(), key.double(), value.double()]
    if enable_gqa:
        for i in (1, 2):
            heads = operands[i].shape[-3]
            if 1 < heads != query.shape[-3]:
                operands[i] = operands[i].repeat_interleave(query.shape[-3] // heads, -3)
    leading = torch.broadcast_shapes(*(t.shape[:-2] for t in operands))
    return [t.expand(*leading, *t.shape[-2:]) for t in operands]


def masked(q, k, v, attn_mask, is_causal, scale):
    """`attend` under PyTorch's two ways of masking."""
    if is_causal and attn_mask is not None:
        raise ValueError("attn_mask and is_causal exclude each other")
    causal = band(q.shape[-2], k.shape[-2], (-1, 0), 0) if is_causal else None
    return attend(q, k, v, (attn_mask, causal), scale)


def attention(query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    return masked(*per_head(query, key, value, enable_gqa), attn_mask, is_causal, scale)[0].to(query.dtype)


class Packed:
    """A call of `varlen_attention`, worked through one sequence at a time."""

    def __init__(self, query, key, value, cu_seq_q, cu_seq_k, scale, window_size, seqused_k, block_table):
        self.dtype, self.scale, self.window, self.table = query.dtype, scale, tuple(window_size), block_table
        self.paged = block_table is not None
        self.page = key.shape[1] if self.paged else 1
        self.q = query.double()
        self.k, self.v = (t.double().flatten(0, 1) if self.paged else t.double() for t in (key, value))
        self.spans = list(itertools.pairwise(cu_seq_q.tolist()))
        self.starts = None if self.paged else cu_seq_k.tolist()
        self.lengths = (cu_seq_k.diff() if seqused_k is None else seqused_k).tolist()
        self.decoding = all(end - start <= 1 for start, end in self.spans)

    def slots(self, sequence, positions):
        if not self.paged:
            return self.starts[sequence] + positions
        return self.table[sequence].long()[positions // self.page] * self.page + positions % self.page

    def visible(self, q, k):
        return band(q.shape[1], k.shape[1], self.window, k.shape[1] - q.shape[1])

    def attend(self, q, k, v):
        return attend(q, k, v, [self.visible(q, k)], self.scale)

    def run(self, return_lse, kernel=None, value_slots=None):
        def heads(q, k, v):
            return per_head(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), enable_gqa=True)

        def unowned(q):
            return attend(*heads(q, self.k[:0], self.v[:0]))

        first, last = (self.spans[0][0], self.spans[-1][1]) if self.spans else (0, 0)
        parts = [unowned(self.q[:first])]
        for sequence, (start, end) in enumerate(self.spans):
            positions = torch.arange(self.lengths[sequence])
            k = self.k[self.slots(sequence, positions)]
            v = self.v[(value_slots or self.slots)(sequence, positions)]
            if self.window[0] >= 0:  # Slots that every window has left behind may hold anything.
                expired = (positions < len(positions) - (end - start) - self.window[0])[:, None, None]
                k, v = k.masked_fill(expired, 0), v.masked_fill(expired, 0)
            parts.append((kernel or self.attend)(*heads(self.q[start:end], k, v)))
        parts.append(unowned(self.q[last:]))
        out, lse = (torch.cat(column, 1) for column in zip(*parts, strict=True))
        out = out.transpose(0, 1).contiguous().to(self.dtype)
        return (out, lse.to(torch.promote_types(self.dtype, torch.float32))) if return_lse else out


def varlen_attention(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    return_lse=False,
    scale=None,
    window_size=(-1, -1),
    enable_gqa=False,
    seqused_k=None,
    block_table=None,
):
    call = Packed(query, key, value, cu_seq_q, cu_seq_k, scale, window_size, seqused_k, block_table)
    return call.run(return_lse)


def scaled_sum(input, product, beta, alpha):
    """beta · input + alpha · product, rounded to the input's type. At beta = 0 the input's values are not read."""
    addend = torch.where(torch.tensor(beta != 0), input.double(), 0.0)
    return (beta * addend + alpha * product).to(input.dtype)


def addmm(input, mat1, mat2, *, beta=1.0, alpha=1.0):
    return scaled_sum(input, mat1.double() @ mat2.double(), beta, alpha)


def baddbmm(input, batch1, batch2, *, beta=1.0, alpha=1.0):
    return scaled_sum(input, batch1.double() @ batch2.double(), beta, alpha)


def dequantise(codes, group_size, scales_and_zeros):
    scale, zero = scales_and_zeros.double().repeat_interleave(group_size, 0).unbind(-1)
    return (codes.double() - 8) * scale.T + zero.T


def int4_matmul(x, codes, group_size, scales_and_zeros):
    return (x.double() @ dequantise(codes, group_size, scales_and_zeros).T).to(x.dtype)


def int4_call(dtype, rows, columns, terms, group_size):
    x, scales_and_zeros = normals(dtype, (rows, terms), (terms // group_size, columns, 2))
    codes = torch.randint(16, (columns, terms), dtype=torch.uint8, generator=torch.Generator().manual_seed(3))
    return (x, codes, group_size, scales_and_zeros / 16), {}


def packed_call(dtype, queries, keys, heads=(4, 2), head_size=64, page=None, **options):
    """A seeded call of `varlen_attention` on sequences of these lengths, in shuffled pages if `page` is a size."""
    cu_q, cu_k = (torch.tensor([0, *lengths]).cumsum(0).int() for lengths in (queries, keys))
    slots = (sum(keys),)
    if page:
        width = -(-max(keys) // page)
        slots = (len(keys) * width, page)
        table = torch.randperm(slots[0], generator=torch.Generator().manual_seed(4)).int().view(-1, width)
        options.update(block_table=table, seqused_k=torch.tensor(keys, dtype=torch.int32))
    cache = (*slots, heads[1], head_size)
    q, k, v = normals(dtype, (sum(queries), heads[0], head_size), cache, cache)
    return (q, k, v, cu_q, cu_k, max(queries), max(keys)), dict(options, enable_gqa=heads[0] != heads[1])
