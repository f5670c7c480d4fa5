# mypy: ignore-errors
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def element_size(format):
    halves = (format == FORMAT_FLOAT16) | (format == FORMAT_BFLOAT16)
    return tl.where(format == FORMAT_FLOAT32, 4, tl.where(format == FORMAT_FLOAT64, 8, tl.where(halves, 2, 1)))


@triton.jit
def quotient(left, right):
    """Correctly rounded, as eager's is. For float32, Triton's `/` is two units in the last place off at worst."""
    return tl.div_rn(left, right) if tl.float32 == REAL else left / right


@triton.jit
def root(value):
    return tl.sqrt_rn(value) if tl.float32 == REAL else tl.sqrt(value)


@triton.jit
def load_as(address, dtype: tl.constexpr, mask):
    return tl.load(address.to(tl.pointer_type(dtype)), mask, 0)


@triton.jit
def load_halfword(address, mask):
    """A quantized row's scale and bias may lie at any byte."""
    return load_as(address, tl.uint8, mask).to(tl.uint32) | load_as(address + 1, tl.uint8, mask).to(tl.uint32) << 8


@triton.jit
def load_float(address, mask, alignment: tl.constexpr):
    if alignment:
        bits = load_as(address, tl.uint32, mask)
    else:
        bits = load_halfword(address, mask) | load_halfword(address + 2, mask) << 16
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def bfloat16_bits(values):
    bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
    return tl.where(values != values, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint32)


@triton.jit
def cells(rows, live, dtype: tl.constexpr, width, columns, alignment: tl.constexpr):
    """Pointers and their mask. To know that each row starts and ends at a multiple of `alignment` bytes gives
    the compiler vector accesses."""
    starts = rows.to(tl.pointer_type(dtype))
    if alignment:
        grain: tl.constexpr = 8 * alignment // starts.dtype.element_ty.primitive_bitwidth
        starts, width = tl.multiple_of(starts, alignment), width // grain * grain
    return starts[:, None] + columns[None, :], live[:, None] & (columns[None, :] < width)


@triton.jit
def load_cells(rows, live, dtype: tl.constexpr, width, columns, alignment: tl.constexpr):
    pointers, mask = cells(rows, live, dtype, width, columns, alignment)
    return tl.load(pointers, mask, 0)


@triton.jit
def store_cells(rows, live, width, columns, values, alignment: tl.constexpr):
    pointers, mask = cells(rows, live, values.dtype, width, columns, alignment)
    tl.store(pointers, values, mask)


@triton.jit
def load_rows(rows, live, format, width, columns, alignment: tl.constexpr):
    """`rows` holds the address of each row, `live` says which to read, and the result is [rows, columns]."""
    values = tl.zeros((rows.shape[0], columns.shape[0]), REAL)
    if HAS_FLOAT32 and format == FORMAT_FLOAT32:
        values = load_cells(rows, live, tl.float32, width, columns, alignment).to(REAL)
    if HAS_FLOAT64 and format == FORMAT_FLOAT64:
        values = load_cells(rows, live, tl.float64, width, columns, alignment).to(REAL)
    if HAS_FLOAT16 and format == FORMAT_FLOAT16:
        values = load_cells(rows, live, tl.float16, width, columns, alignment).to(REAL)
    if HAS_BFLOAT16 and format == FORMAT_BFLOAT16:
        bits = load_cells(rows, live, tl.uint16, width, columns, alignment).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True).to(REAL)
    if HAS_UINT8 and format == FORMAT_UINT8:
        scale, bias = load_float(rows + width, live, alignment), load_float(rows + width + 4, live, alignment)
        stored = load_cells(rows, live, tl.uint8, width, columns, alignment // 4)
        values = (stored.to(tl.float32) * scale[:, None] + bias[:, None]).to(REAL)
    if HAS_UINT4 and format == FORMAT_UINT4:
        tail = rows + (width + 1) // 2
        scale = load_halfword(tail, live).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        bias = load_halfword(tail + 2, live).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        pairs = load_cells(rows, live, tl.uint8, (width + 1) // 2, columns // 2, 0)
        levels = pairs.to(tl.int32) >> columns[None, :] % 2 * 4 & 15
        values = (levels.to(tl.float32) * scale[:, None] + bias[:, None]).to(REAL)
    return values


@triton.jit
def store_rows(rows, live, format, width, columns, values, alignment: tl.constexpr):
    if HAS_FLOAT32 and format == FORMAT_FLOAT32:
        store_cells(rows, live, width, columns, values.to(tl.float32), alignment)
    if HAS_FLOAT64 and format == FORMAT_FLOAT64:
        store_cells(rows, live, width, columns, values.to(tl.float64), alignment)
    if HAS_FLOAT16 and format == FORMAT_FLOAT16:
        store_cells(rows, live, width, columns, values.to(tl.float32).to(tl.float16), alignment)
    if HAS_BFLOAT16 and format == FORMAT_BFLOAT16:
        store_cells(rows, live, width, columns, bfloat16_bits(values).to(tl.uint16), alignment)


@triton.jit
def operand_of(record, field: tl.constexpr, operands):
    """The operand that a record names. For one that it lacks, this is operand 0, which must not be followed."""
    return operands + tl.maximum(tl.load(record + field), 0) * OPERAND_FIELDS
