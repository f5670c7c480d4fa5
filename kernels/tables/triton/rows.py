# mypy: ignore-errors
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def element_size(format):
    halves = (format == FORMAT_FLOAT16) | (format == FORMAT_BFLOAT16)
    return tl.where(format == FORMAT_FLOAT32, 4, tl.where(format == FORMAT_FLOAT64, 8, tl.where(halves, 2, 1)))


@triton.jit
def load_as(address, dtype: tl.constexpr, mask):
    return tl.load(address.to(tl.pointer_type(dtype)), mask, 0)


@triton.jit
def load_halfword(address, mask):
    """A quantized row's scale and bias may lie at any byte."""
    return load_as(address, tl.uint8, mask).to(tl.uint32) | load_as(address + 1, tl.uint8, mask).to(tl.uint32) << 8


@triton.jit
def bfloat16_bits(values):
    bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
    return tl.where(values != values, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint32)


@triton.jit
def load_rows(rows, live, format, width, columns):
    """`rows` holds the address of each row, `live` says which to read, and the result is [rows, columns]."""
    rows, live, columns = rows[:, None], live[:, None], columns[None, :]
    mask = live & (columns < width)
    values = tl.zeros(mask.shape, REAL)
    if HAS_FLOAT32 and format == FORMAT_FLOAT32:
        values = load_as(rows + 4 * columns, tl.float32, mask).to(REAL)
    if HAS_FLOAT64 and format == FORMAT_FLOAT64:
        values = load_as(rows + 8 * columns, tl.float64, mask).to(REAL)
    if HAS_FLOAT16 and format == FORMAT_FLOAT16:
        values = load_as(rows + 2 * columns, tl.float16, mask).to(REAL)
    if HAS_BFLOAT16 and format == FORMAT_BFLOAT16:
        bits = load_as(rows + 2 * columns, tl.uint16, mask).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True).to(REAL)
    if HAS_UINT8 and format == FORMAT_UINT8:
        tail = rows + width
        scale = (load_halfword(tail, live) | load_halfword(tail + 2, live) << 16).to(tl.float32, bitcast=True)
        bias = (load_halfword(tail + 4, live) | load_halfword(tail + 6, live) << 16).to(tl.float32, bitcast=True)
        values = (load_as(rows + columns, tl.uint8, mask).to(tl.float32) * scale + bias).to(REAL)
    if HAS_UINT4 and format == FORMAT_UINT4:
        tail = rows + (width + 1) // 2
        scale = load_halfword(tail, live).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        bias = load_halfword(tail + 2, live).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        levels = load_as(rows + columns // 2, tl.uint8, mask).to(tl.int32) >> columns % 2 * 4 & 15
        values = (levels.to(tl.float32) * scale + bias).to(REAL)
    return values


@triton.jit
def store_rows(rows, live, format, width, columns, values):
    rows, columns = rows[:, None], columns[None, :]
    mask = live[:, None] & (columns < width)
    if HAS_FLOAT32 and format == FORMAT_FLOAT32:
        tl.store((rows + 4 * columns).to(tl.pointer_type(tl.float32)), values.to(tl.float32), mask)
    if HAS_FLOAT64 and format == FORMAT_FLOAT64:
        tl.store((rows + 8 * columns).to(tl.pointer_type(tl.float64)), values.to(tl.float64), mask)
    if HAS_FLOAT16 and format == FORMAT_FLOAT16:
        tl.store((rows + 2 * columns).to(tl.pointer_type(tl.float16)), values.to(tl.float32).to(tl.float16), mask)
    if HAS_BFLOAT16 and format == FORMAT_BFLOAT16:
        tl.store((rows + 2 * columns).to(tl.pointer_type(tl.uint16)), bfloat16_bits(values).to(tl.uint16), mask)


@triton.jit
def load_reals(rows, live, width, columns):
    mask = live[:, None] & (columns[None, :] < width)
    return tl.load(rows[:, None].to(tl.pointer_type(REAL)) + columns[None, :], mask, 0)


@triton.jit
def operand_of(record, field: tl.constexpr, operands):
    """The operand that a record names. For one that it lacks, this is operand 0, which must not be followed."""
    return operands + tl.maximum(tl.load(record + field), 0) * OPERAND_FIELDS
