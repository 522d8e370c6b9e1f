"""The kernel that applies a formula to strided operands. `elementwise` plans its launches.

A program covers ROWS × COLUMNS elements, in one of three *walks*:

    flat     a run of operands that are all dense and in one order
    vectors  ROWS runs along the fastest axis, each found by dividing its number by the axes' sizes
    tiles    a rectangle across two axes, for operands that disagree on which is fastest

FORMS has a letter for each operand, inputs first:

    c, r     unit stride along the columns, or the rows, in aligned runs of VECTOR elements
    a        any strides
    o        any strides, and absent unless its bit of `present` is set
    s        one number for all elements
    b        a bit for each element, eight to a byte, in the order of the first result
    -        absent

An absent input is 1. An operand's strides are those of a column, a row, and each axis of `sizes`.
"""

# mypy: disable-error-code="untyped-decorator, assignment, misc"
import triton
import triton.language as tl

from accel.backends.triton.addressing import aligned, revealed

INPUTS, OUTPUTS = 5, 2
_INPUTS = tl.constexpr(INPUTS)


@triton.jit
def _coordinates(index: tl.tensor, sizes: tl.tuple, WIDE: tl.constexpr) -> tl.tuple:
    coordinates = ()
    index = index.to(tl.int64 if WIDE else tl.uint32)  # unsigned division is shorter
    for axis in tl.static_range(len(sizes) - 1):
        size = revealed(sizes[axis], WIDE).to(index.dtype)
        outer = index // size
        coordinates += ((index - outer * size).to(tl.int64 if WIDE else tl.int32),)
        index = outer
    return coordinates + (index.to(tl.int64 if WIDE else tl.int32),)  # noqa: RUF005 (Triton cannot unpack with *)


@triton.jit
def _addresses(
    POINTER: tl.tensor, place: tl.tuple, strides: tl.tuple,
    FORM: tl.constexpr, WALK: tl.constexpr, VECTOR: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    coordinates, rows, columns, _ = place
    if (FORM == "c" or FORM == "r") and VECTOR > 1:
        POINTER = aligned(POINTER)
    if WALK == "flat":
        addresses = POINTER + coordinates[0] + columns
    else:
        offsets = coordinates[0].to(tl.int64) * revealed(strides[2], WIDE)
        for axis in tl.static_range(1, len(coordinates)):
            offsets += coordinates[axis].to(tl.int64) * revealed(strides[2 + axis], WIDE)
        if WALK == "tiles" and FORM != "r":
            offsets = offsets + rows.to(tl.int64) * revealed(strides[1], WIDE)
        if FORM != "c":
            offsets = offsets + columns.to(tl.int64) * revealed(strides[0], WIDE)
        if FORM == "c":
            addresses = POINTER + (offsets * VECTOR + columns)
        elif FORM == "r":
            addresses = POINTER + (offsets * VECTOR + rows)
        else:
            addresses = POINTER + offsets
    return addresses


@triton.jit
def _if_present(inside: tl.tensor, place: tl.tuple, present: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    return inside & (place[2] < (present >> OPERAND & 1))  # the only column is number 0


@triton.jit
def _bytes(POINTER: tl.tensor, place: tl.tuple, strides: tl.tuple, WALK: tl.constexpr, WIDE: tl.constexpr) -> tl.tuple:
    """The address of the byte for each eight elements, and its mask. Outside tiles, padding takes the overhang."""
    at, rows, columns, extent = place
    if WALK == "tiles":
        eighths = tl.arange(0, columns.numel // 8)[None, :]
        offsets = rows.to(tl.int64) * revealed(strides[1], WIDE) + eighths
        for axis in tl.static_range(len(at)):
            offsets += at[axis].to(tl.int64) * revealed(strides[2 + axis], WIDE)
        exists = (at[0] * columns.numel + 8 * eighths < extent[1]) & (at[1] * rows.numel + rows < extent[0])
    else:
        COUNT: tl.constexpr = (rows + columns).numel // 8
        offsets, exists = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT), tl.full((COUNT,), 1, tl.int1)
    return POINTER + offsets, exists


@triton.jit
def _apply(
    pointers: tl.tuple, scalar: tl.tensor, present: tl.tensor, place: tl.tuple, inside: tl.tensor, strides: tl.tuple,
    FORMULA: tl.constexpr, FORMS: tl.constexpr, WALK: tl.constexpr, SUMS: tl.constexpr,
    VECTOR: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    inputs = ()
    for i in tl.static_range(_INPUTS):
        if FORMS[i] == "-":
            value = tl.full((), 1.0, tl.float32)
        elif FORMS[i] == "s":
            value = tl.load(pointers[i])
        elif FORMS[i] == "b":
            packed, exists = _bytes(pointers[i], place, strides[i], WALK, WIDE)
            bits = tl.expand_dims(tl.load(packed, exists).to(tl.int32), -1) & 1 << tl.arange(0, 8)
            value = tl.reshape(tl.where(bits != 0, 1.0, 0.0), (place[1] + place[2]).shape)
        else:
            source = _addresses(pointers[i], place, strides[i], tl.constexpr(FORMS[i]), WALK, VECTOR, WIDE)
            if FORMS[i] == "o":
                value = tl.load(source, _if_present(inside, place, present, i), 1.0)
            else:
                value = tl.load(source, inside)
        inputs += (value.to(tl.float32),)
    results = FORMULA(inputs, scalar)
    if SUMS:
        terms = results[0] if inside is None else tl.where(inside, results[0], 0.0)
        tl.store(pointers[_INPUTS] + tl.program_id(0), tl.sum(terms))
    else:
        for i in tl.static_range(_INPUTS, _INPUTS + len(results)):
            if FORMS[i] == "b":
                packed, exists = _bytes(pointers[i], place, strides[i], WALK, WIDE)
                flags = tl.where(tl.reshape(results[i - _INPUTS], (packed.numel, 8)), 1 << tl.arange(0, 8), 0)
                tl.store(packed, tl.reshape(tl.sum(flags, 1), packed.shape), exists)
            elif FORMS[i] != "-":
                target = _addresses(pointers[i], place, strides[i], tl.constexpr(FORMS[i]), WALK, VECTOR, WIDE)
                written = _if_present(inside, place, present, i) if FORMS[i] == "o" else inside
                tl.store(target, results[i - _INPUTS], written)


@triton.jit(do_not_specialize=["A", "B", "C", "D", "E", "OUT", "SECOND_OUT", "present", "height", "width"])
def apply_formula(
    A: tl.tensor, B: tl.tensor, C: tl.tensor, D: tl.tensor, E: tl.tensor, OUT: tl.tensor, SECOND_OUT: tl.tensor,
    scalar: tl.tensor, present: tl.int32, height: tl.int64, width: tl.int64, sizes: tl.tuple, strides: tl.tuple,
    FORMULA: tl.constexpr, FORMS: tl.constexpr, WALK: tl.constexpr, SUMS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """With SUMS, each program stores only the sum of its results. Tiles' `height` and `width` count vectors."""
    pointers = (A, B, C, D, E, OUT, SECOND_OUT)
    program = tl.program_id(0).to(tl.int64 if WIDE or WALK == "flat" else tl.int32)
    height, width = height.to(program.dtype), width.to(program.dtype)
    if WALK == "flat":
        start, columns = program * COLUMNS, tl.arange(0, COLUMNS)
        place = ((start,), columns, columns, ())
        if start + COLUMNS <= width:  # a mask that may end anywhere would split every vector
            _apply(pointers, scalar, present, place, None, strides, FORMULA, FORMS, WALK, SUMS, VECTOR, WIDE)
        else:
            inside = columns < (width - start).to(tl.int32)
            _apply(pointers, scalar, present, place, inside, strides, FORMULA, FORMS, WALK, SUMS, VECTOR, WIDE)
    else:
        rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        if WALK == "vectors":
            at = _coordinates(program * ROWS + rows, sizes, WIDE)
            inside = program * ROWS + rows < height
        else:
            at = _coordinates(program, sizes, WIDE)
            inside = (at[0] * COLUMNS + columns < width * VECTOR) & (at[1] * ROWS + rows < height * VECTOR)
        place = (at, rows, columns, (height * VECTOR, width * VECTOR))
        _apply(pointers, scalar, present, place, inside, strides, FORMULA, FORMS, WALK, SUMS, VECTOR, WIDE)
