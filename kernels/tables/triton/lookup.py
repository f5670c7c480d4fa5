# mypy: ignore-errors
# ruff: noqa: F821
import triton
import triton.language as tl

from jagfuse.kernels.tables.triton.bags import bag_ranges, block_of_bags, load_factors, load_ids, skipped_id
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


@triton.jit
def add_within(bag_of_a, a, bag_of_b, b):
    return bag_of_b, tl.where(bag_of_a == bag_of_b, a + b, b)


@triton.jit
def find_owners(ends, places):
    """The bag that each of `places` falls in, where the bags' items lie end to end."""
    owners = tl.zeros((LANES,), tl.int32)
    for shift in tl.static_range(1, LANES_BITS + 1):
        further = owners + (LANES >> shift)
        owners = tl.where(tl.gather(ends, further - 1, 0) <= places, further, owners)
    return owners


@triton.jit
def sum_for_owners(values, owners, starts, ends):
    """Gives each bag the sum of the rows of `values` from its start to its end, of those that there are."""
    running = tl.associative_scan((tl.broadcast_to(owners[:, None], values.shape), values), 0, add_within)[1]
    upto = tl.minimum(ends, LANES)[:, None]
    sums = tl.gather(running, tl.broadcast_to(tl.maximum(upto - 1, 0).to(tl.int32), values.shape), 0)
    return tl.where(upto > tl.maximum(starts, 0)[:, None], sums, 0)


@triton.jit(do_not_specialize=["blocks"])
def lookup_tables(features, operands, places, status, blocks, saw_long_row):
    """A program pools TILE columns of some bags of one feature, with SPLIT 1 for a maximum. See lookup.cpp."""
    feature, place, bags, live = block_of_bags(features, places, tl.program_id(0) // TILES, blocks)
    first_column, width = tl.program_id(0) % TILES * TILE, tl.load(feature + FEATURE_WIDTH)
    live &= first_column < width
    columns = first_column + tl.arange(0, TILE)
    table, format = operand_of(feature, FEATURE_TABLE, operands), tl.load(feature + FEATURE_FORMAT)
    start, rows = tl.load(table + OPERAND_ADDRESS), tl.load(table + OPERAND_SIZE)
    stride = tl.load(table + OPERAND_STRIDE) * element_size(format)
    mode, skipped = tl.load(feature + FEATURE_MODE), skipped_id(feature)
    begin, lengths = bag_ranges(feature, operands, bags, live, status)
    part = tl.arange(0, LANES) % SPLIT
    begin, lengths = begin + part, lengths - part

    pooled = tl.zeros((LANES, TILE), REAL) + tl.where(mode == MODE_MAX, float("-inf"), 0.0)
    winners, seen = tl.full((LANES, TILE), -1, tl.int32), tl.zeros((LANES,), tl.int32)
    longest = tl.max(lengths)
    if longest * TILE > LONG_ROW_ELEMENTS:
        tl.store(saw_long_row, 1)
    step = 0 * longest
    if IS_EVEN:
        ends = tl.cumsum(lengths, 0)
        while step < tl.max(ends):
            spots = step + tl.arange(0, LANES)
            owners = find_owners(ends, spots)
            items = spots + tl.gather(begin + lengths - ends, owners, 0)
            ids, read = load_ids(feature, operands, items, spots < tl.max(ends), rows, status)
            scale, read, order = load_factors(feature, operands, items, read & (ids != skipped), seen)
            values = load_rows(start + ids * stride, read, format, width, columns, ALIGNMENT)
            terms = tl.where(read[:, None], values * scale[:, None], 0.0)
            pooled += sum_for_owners(terms, owners, ends - lengths - step, ends - step)
            counts = sum_for_owners(read.to(tl.int32)[:, None], owners, ends - lengths - step, ends - step)
            seen += tl.reshape(counts, (LANES,))
            step += LANES
    else:
        while step < longest:
            ids, read = load_ids(feature, operands, begin + step, step < lengths, rows, status)
            scale, read, order = load_factors(feature, operands, begin + step, read & (ids != skipped), seen)
            values = load_rows(start + ids * stride, read, format, width, columns, ALIGNMENT)
            if TAKES_MAX and mode == MODE_MAX:
                # The first item always wins, even a NaN, and no later one beats that.
                wins = read[:, None] & ((values > pooled) | (order[:, None] == 0))
                pooled, winners = tl.where(wins, values, pooled), tl.where(wins, order[:, None], winners)
            else:
                pooled += tl.where(read[:, None], values * scale[:, None], 0.0)
            seen += read.to(tl.int32)
            step += SPLIT

    if SPLIT > 1:
        pooled, seen = sum_over_bag(pooled), tl.reshape(sum_over_bag(seen[:, None]), (LANES,))
        live &= part == 0
    if TAKES_MAX and mode == MODE_MAX:
        pooled = tl.where(seen[:, None] > 0, pooled, 0.0)
        kept = tl.load(place + PLACE_WINNERS)
        mask = live[:, None] & (columns[None, :] < width) & (kept != 0)
        tl.store(kept.to(tl.pointer_type(tl.int32)) + bags[:, None] * width + columns[None, :], winners, mask)
    if mode == MODE_MEAN:
        pooled = quotient(pooled, tl.maximum(seen, 1 - tl.load(feature + FEATURE_READS_PADDING)).to(REAL)[:, None])
    if tl.load(feature + FEATURE_ROUNDED) != 0:
        if HAS_FLOAT16 and format == FORMAT_FLOAT16:
            pooled = pooled.to(tl.float32).to(tl.float16).to(REAL)
        if HAS_BFLOAT16 and format == FORMAT_BFLOAT16:
            pooled = (bfloat16_bits(pooled) << 16).to(tl.float32, bitcast=True).to(REAL)
        if format != FORMAT_FLOAT64:
            pooled = pooled.to(tl.float32).to(REAL)
    out = tl.load(place + PLACE_ADDRESS) + bags * tl.load(place + PLACE_STRIDE)
    store_rows(out, live, tl.load(feature + FEATURE_RESULT_FORMAT), width, columns, pooled, ALIGNMENT)


@triton.jit(do_not_specialize=["blocks"])
def factor_gradients(features, operands, places, status, blocks):
    """A program multiplies each row of LANES bags by its bag's gradient. Operands are as in factors.cpp."""
    feature, place, bags, live = block_of_bags(features, places, tl.program_id(0), blocks)
    found, width = tl.load(place + PLACE_ITEMS), tl.load(feature + FEATURE_WIDTH)
    table, format = operand_of(feature, FEATURE_TABLE, operands), tl.load(feature + FEATURE_FORMAT)
    start, rows = tl.load(table + OPERAND_ADDRESS), tl.load(table + OPERAND_SIZE)
    stride = tl.load(table + OPERAND_STRIDE) * element_size(format)
    gradients = tl.load(place + PLACE_ADDRESS) + bags * tl.load(place + PLACE_STRIDE)
    begin, lengths = bag_ranges(feature, operands, bags, live & (found != 0), status)
    longest = tl.max(lengths)
    step = 0 * longest
    while step < longest:
        ids, read = load_ids(feature, operands, begin + step, step < lengths, rows, status)
        read &= ids != skipped_id(feature)
        products = tl.zeros((LANES, TILE), REAL)
        first_column = 0 * width
        while first_column < width:
            columns = first_column + tl.arange(0, TILE)
            values = load_rows(start + ids * stride, read, format, width, columns, ALIGNMENT)
            products += values * load_cells(gradients, read, REAL, width, columns, ALIGNMENT)
            first_column += TILE
        tl.store(found.to(tl.pointer_type(REAL)) + begin + step, tl.sum(products, 1), read)
        step += 1
