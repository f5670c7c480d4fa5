# mypy: ignore-errors
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def scrambled(words):
    words = words.to(tl.uint32)
    for _ in tl.static_range(2):
        words = (words ^ words >> 16) * 0x45D9F3B
    return words ^ words >> 16


@triton.jit
def round_stochastically(values, format, seed, rows, columns):
    """As in rounding.py. `format` is one of half precision, and `rows` and `columns` number the whole table's."""
    values, is_float16 = values.to(tl.float32), format == FORMAT_FLOAT16
    noise = scrambled(scrambled(scrambled(seed + 0 * rows) + rows.to(tl.uint32))[:, None] + columns.to(tl.uint32))
    dropped, least_normal_half = tl.where(is_float16, 13, 16).to(tl.uint32), 2.0**-14
    lift = tl.where(values < 0, -least_normal_half, least_normal_half)
    lift = tl.where(is_float16 & (tl.abs(values) < least_normal_half), lift, 0.0)
    bits = (values + lift).to(tl.uint32, bitcast=True) + (noise >> 32 - dropped)
    return tl.where(values != values, values, (bits >> dropped << dropped).to(tl.float32, bitcast=True) - lift)
