# mypy: ignore-errors
# ruff: noqa: F821
import triton
import triton.language as tl

from jagfuse.kernels.tables.triton.bags import (
    bag_ranges,
    block_of_bags,
    factors_of,
    field_of,
    load_factors,
    load_ids,
    report,
    skipped_id,
    vector_of,
)
from jagfuse.kernels.tables.triton.rows import (
    bfloat16_bits,
    element_size,
    load_cells,
    load_rows,
    operand_of,
    quotient,
    store_rows,
)


@triton.jit
def sum_over_bag(values):
    """Gives each lane the sum over those that share its bag."""
    shape: tl.constexpr = (LANES // SPLIT, SPLIT, values.shape[1])
    total = tl.sum(tl.reshape(values, shape), 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(total, shape), values.shape)


@triton.jit(do_not_specialize=["blocks"])
def lookup_tables(features, operands, places, is_sound, blocks, saw_long_row):
    """A program pools TILE columns of some bags of one feature, with SPLIT 1 for a maximum. See lookup.cpp."""
    feature, place, bags, live = block_of_bags(features, places, tl.program_id(0) // TILES, blocks)
    first_column, width = tl.program_id(0) % TILES * TILE, field_of(feature, FEATURE_WIDTH)
    live &= first_column < width
    columns = first_column + tl.arange(0, TILE)
    table, format = operand_of(feature, FEATURE_TABLE, operands), field_of(feature, FEATURE_FORMAT)
    start, rows = tl.load(table + OPERAND_ADDRESS), tl.load(table + OPERAND_SIZE)
    stride = tl.load(table + OPERAND_STRIDE) * element_size(format)
    mode, skipped = field_of(feature, FEATURE_MODE), skipped_id(feature)
    all_ids, factors = vector_of(feature, FEATURE_IDS, operands), factors_of(feature, operands)
    begin, lengths, faults = bag_ranges(feature, operands, bags, live)
    part = tl.arange(0, LANES) % SPLIT
    begin, lengths = begin + part, lengths - part

    pooled = tl.zeros((LANES, TILE), REAL) + tl.where(mode == MODE_MAX, float("-inf"), 0.0)
    winners, seen = tl.full((LANES, TILE), -1, tl.int32), tl.zeros((LANES,), tl.int32)
    longest = tl.max(lengths)
    if longest > LONG_ROW_ELEMENTS // TILE:
        tl.store(saw_long_row, 1)
    step = 0 * longest
    while step < longest:
        ids, read, faults = load_ids(all_ids, begin + step, step < lengths, rows, faults)
        scale, read, order = load_factors(factors, begin + step, read & (ids != skipped), seen)
        values = load_rows(start + ids * stride, read, format, width, columns, ALIGNMENT)
        if TAKES_MAX and mode == MODE_MAX:
            # The first item always wins, even a NaN, and no later one beats that.
            wins = read[:, None] & ((values > pooled) | (order[:, None] == 0))
            pooled, winners = tl.where(wins, values, pooled), tl.where(wins, order[:, None], winners)
        else:
            pooled += values * scale[:, None]
        seen += read.to(tl.int32)
        step += SPLIT
    report(is_sound, faults)

    if SPLIT > 1:
        pooled, seen = sum_over_bag(pooled), tl.reshape(sum_over_bag(seen[:, None]), (LANES,))
        live &= part == 0
    if TAKES_MAX and mode == MODE_MAX:
        pooled = tl.where(seen[:, None] > 0, pooled, 0.0)
        kept = tl.load(place + PLACE_WINNERS)
        mask = live[:, None] & (columns[None, :] < width) & (kept != 0)
        tl.store(kept.to(tl.pointer_type(tl.int32)) + bags[:, None] * width + columns[None, :], winners, mask)
    if mode == MODE_MEAN:
        pooled = quotient(pooled, tl.maximum(seen, 1 - field_of(feature, FEATURE_READS_PADDING)).to(REAL)[:, None])
    if field_of(feature, FEATURE_ROUNDED) != 0:
        if HAS_FLOAT16 and format == FORMAT_FLOAT16:
            pooled = pooled.to(tl.float32).to(tl.float16).to(REAL)
        if HAS_BFLOAT16 and format == FORMAT_BFLOAT16:
            pooled = (bfloat16_bits(pooled) << 16).to(tl.float32, bitcast=True).to(REAL)
        if format != FORMAT_FLOAT64:
            pooled = pooled.to(tl.float32).to(REAL)
    out = tl.load(place + PLACE_ADDRESS) + bags * tl.load(place + PLACE_STRIDE)
    store_rows(out, live, field_of(feature, FEATURE_RESULT_FORMAT), width, columns, pooled, ALIGNMENT)


@triton.jit(do_not_specialize=["blocks"])
def factor_gradients(features, operands, places, is_sound, blocks):
    """A program multiplies each row of LANES bags by its bag's gradient. Operands are as in factors.cpp."""
    feature, place, bags, live = block_of_bags(features, places, tl.program_id(0), blocks)
    found, width = tl.load(place + PLACE_ITEMS), field_of(feature, FEATURE_WIDTH)
    table, format = operand_of(feature, FEATURE_TABLE, operands), field_of(feature, FEATURE_FORMAT)
    start, rows = tl.load(table + OPERAND_ADDRESS), tl.load(table + OPERAND_SIZE)
    stride = tl.load(table + OPERAND_STRIDE) * element_size(format)
    gradients = tl.load(place + PLACE_ADDRESS) + bags * tl.load(place + PLACE_STRIDE)
    all_ids, skipped = vector_of(feature, FEATURE_IDS, operands), skipped_id(feature)
    begin, lengths, faults = bag_ranges(feature, operands, bags, live & (found != 0))
    longest = tl.max(lengths)
    step = 0 * longest
    while step < longest:
        ids, read, faults = load_ids(all_ids, begin + step, step < lengths, rows, faults)
        read &= ids != skipped
        products = tl.zeros((LANES, TILE), REAL)
        first_column = 0 * width
        while first_column < width:
            columns = first_column + tl.arange(0, TILE)
            values = load_rows(start + ids * stride, read, format, width, columns, ALIGNMENT)
            products += values * load_cells(gradients, read, REAL, width, columns, ALIGNMENT)
            first_column += TILE
        tl.store(found.to(tl.pointer_type(REAL)) + begin + step, tl.sum(products, 1), read)
        step += 1
    report(is_sound, faults)
