"""One optimizer step over lists of tensors. Each program updates one block of one tensor.

Options are run-time values, so only the optimizer and the dtypes make variants. Two tables describe the tensors:

    ADDRESSES  the steps' addresses, then the parameters', the gradients', and those of each list of state
    LAYOUT     each tensor's first program, then each one's element count, then where in LAYOUT each one's axes are

A tensor's axes are their number, and for each a size and a stride in every list. Those of dense tensors come first.
"""

# mypy: disable-error-code="untyped-decorator, assignment, misc"
import triton
import triton.language as tl

from accel.backends.triton.addressing import aligned, revealed
from accel.backends.triton.arithmetic import at_least
from accel.backends.triton.tables import entry

LISTS = 5  # the most: parameters, gradients, and amsgrad's three
_LISTS = tl.constexpr(LISTS)


@triton.jit
def _tensor_of_program(LAYOUT: tl.tensor, tensors: tl.tensor) -> tl.tensor:
    """The last tensor that starts at or before this program, which is never an empty one."""
    low, high = tensors * 0, tensors
    while high - low > 1:
        middle = (low + high) >> 1
        has_started = entry(LAYOUT + middle) <= tl.program_id(0)
        low, high = tl.where(has_started, middle, low), tl.where(has_started, high, middle)
    return low


@triton.jit
def _setting(value: tl.tensor, address: tl.tensor) -> tl.tensor:
    """The float32 at the address, or the value if there is no address."""
    return tl.load(revealed(address).to(tl.pointer_type(tl.float32)), revealed(address) != 0, value)


@triton.jit
def _step_number(address: tl.tensor, is_double: tl.tensor) -> tl.tensor:
    if is_double:
        t = tl.load(address.to(tl.pointer_type(tl.float64))).to(tl.float32)
    else:
        t = tl.load(address.to(tl.pointer_type(tl.float32)))
    return t


@triton.jit
def _bias_correction(beta: tl.tensor, t: tl.tensor) -> tl.tensor:
    """1 − βᵗ. Where that cancels it is Taylor's series, whose first omitted term is under 5e-8 of the sum."""
    z = t * tl.log(beta)
    series = -z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * (1 / 720))))))
    return tl.where(z > -0.25, series, 1 - tl.exp(z))


@triton.jit
def _update(
    addresses: tl.tuple, inside: tl.tensor, numbers: tl.tuple, flags: tl.tuple,
    ADAM: tl.constexpr, AMSGRAD: tl.constexpr,
) -> None:  # fmt: skip
    scale, lr, decay, eps, beta1, beta2, lr_decay, t = numbers
    is_scaled, maximize, decoupled = flags
    p, g = tl.load(addresses[0], inside).to(tl.float32), tl.load(addresses[1], inside).to(tl.float32)
    m = tl.load(addresses[2], inside).to(tl.float32)  # Adagrad's sum of squares
    if ADAM:
        v = tl.load(addresses[3], inside).to(tl.float32)
    if AMSGRAD:
        top = tl.load(addresses[4], inside).to(tl.float32)
    if is_scaled:
        g = g / scale
        tl.store(addresses[1], g, inside)
    g = g * tl.where(maximize, -1.0, 1.0)
    g = tl.where(decoupled | (decay == 0), g, g + decay * p)
    if ADAM:
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * (g * g)
        tl.store(addresses[3], v, inside)
        if AMSGRAD:
            v = at_least(top, v)
            tl.store(addresses[4], v, inside)
        denominator = tl.sqrt(v) * tl.rsqrt(_bias_correction(beta2, t)) + eps
        p = p * tl.where(decoupled, 1 - lr * decay, 1.0) - lr / _bias_correction(beta1, t) * (m / denominator)
    else:
        m += g * g
        p -= lr / (1 + (t - 1) * lr_decay) * (g / (tl.sqrt(m) + eps))
    tl.store(addresses[2], m, inside)
    tl.store(addresses[0], p, inside)


@triton.jit
def _offsets(AXES: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Where the elements with these numbers are, in each list."""
    zeros = tl.zeros_like(index)
    offsets, left = (zeros, zeros, zeros, zeros, zeros), entry(AXES)
    while left > 0:
        coordinate = index
        if left > 1:
            size = entry(AXES + 1)
            index = index // size
            coordinate -= index * size
        moved = ()
        for i in tl.static_range(_LISTS):
            moved += (offsets[i] + coordinate * entry(AXES + 2 + i),)
        offsets = moved
        AXES += 1 + _LISTS
        left -= 1
    return offsets


@triton.jit(do_not_specialize=["is_scaled", "maximize", "decoupled", "steps_are_double", "tensors"])
def step_lists(
    ADDRESSES: tl.tensor, LAYOUT: tl.tensor, values: tl.tuple, places: tl.tuple,
    is_scaled: tl.int32, maximize: tl.int32, decoupled: tl.int32, steps_are_double: tl.int32, tensors: tl.int32,
    DTYPES: tl.constexpr, USED: tl.constexpr, BLOCK: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    """Each setting is among `values`, or at its address among `places`. USED is 3 for Adagrad, and 4 or 5 for Adam."""
    if _setting(values[0], places[0]) != 1:  # found_inf
        tensor = _tensor_of_program(LAYOUT, tensors)
        start = (tl.program_id(0) - entry(LAYOUT + tensor)) * BLOCK
        count, axes = entry(LAYOUT + tensors + tensor), entry(LAYOUT + 2 * tensors + tensor)
        bases = ()
        irregular = axes - 3 * tensors
        for i in tl.static_range(USED):
            address = entry(ADDRESSES + (1 + i) * tensors + tensor)
            bases += (address.to(tl.pointer_type(DTYPES[i])),)
            irregular |= address & 15
        numbers = ()
        for i in tl.static_range(1, len(values)):
            numbers += (_setting(values[i], places[i]),)
        numbers += (_step_number(entry(ADDRESSES + tensor), steps_are_double != 0),)
        flags = (is_scaled != 0, maximize != 0, decoupled != 0)
        if (irregular == 0) & (start + BLOCK <= count):
            run = ()
            for i in tl.static_range(USED):
                run += (aligned(bases[i]) + start + tl.arange(0, BLOCK),)
            _update(run, None, numbers, flags, USED > 3, USED > 4)
        else:
            end = tl.minimum(start + BLOCK, count)
            while start < end:  # in pieces, so that this path needs no more registers than the other
                index = start + tl.arange(0, PIECE)
                offsets = _offsets(LAYOUT + axes, index)
                scattered = ()
                for i in tl.static_range(USED):
                    scattered += (bases[i] + offsets[i],)
                _update(scattered, index < end, numbers, flags, USED > 3, USED > 4)
                start += PIECE
