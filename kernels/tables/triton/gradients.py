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
from jagfuse.kernels.tables.triton.rows import element_size, load_as, load_cells, operand_of, quotient, store_rows

# The gradients of all tables, with no atomics: `list_shares`, a stable sort of its keys, then `sum_shares`.
# A key is the table's number above ROW_BITS bits of row. A share is five words: the addresses of a gradient row
# (0 if masked) and of its winners (0 if none), the item's place in its bag, its width and its table's format.


@triton.jit
def wins_a_column(winners, order, live, width):
    wins, first_column = tl.zeros((LANES, TILE), tl.int32), 0 * width
    while first_column < width:
        columns = first_column + tl.arange(0, TILE)[None, :]
        mask = live[:, None] & (columns < width)
        wins = tl.where(mask & (load_as(winners[:, None] + 4 * columns, tl.int32, mask) == order[:, None]), 1, wins)
        first_column += TILE
    return tl.max(wins, 1) > 0


@triton.jit(do_not_specialize=["blocks"])
def list_shares(features, operands, places, is_sound, blocks, keys, shares, scales):
    """A feature's items are listed from its `Place.items` on. Those that touch no row keep the largest key."""
    feature, place, bags, live = block_of_bags(features, places, tl.program_id(0), blocks)
    number, width = tl.load(feature + FEATURE_TABLE), field_of(feature, FEATURE_WIDTH)
    rows = tl.load(operand_of(feature, FEATURE_TABLE, operands) + OPERAND_SIZE)
    gradients = tl.load(place + PLACE_ADDRESS) + bags * tl.load(place + PLACE_STRIDE)
    kept = tl.load(place + PLACE_WINNERS)
    winners = tl.where(kept != 0, kept + 4 * bags * width, 0)
    all_ids, factors = vector_of(feature, FEATURE_IDS, operands), factors_of(feature, operands)
    padding, skipped = field_of(feature, FEATURE_PADDING), skipped_id(feature)
    first_item, format = tl.load(place + PLACE_ITEMS), field_of(feature, FEATURE_FORMAT)
    begin, lengths, faults = bag_ranges(feature, operands, bags, live)
    longest = tl.max(lengths)

    mean = tl.full((LANES,), 1, REAL)
    if field_of(feature, FEATURE_MODE) == MODE_MEAN:
        sizes, counted = 0 * lengths, 0 * longest
        while counted < longest:
            ids, read, faults = load_ids(all_ids, begin + counted, counted < lengths, rows, faults)
            sizes += (read & (ids != skipped)).to(tl.int32)
            counted += 1
        mean = quotient(mean, tl.maximum(sizes, 1).to(REAL))

    seen, step = tl.zeros((LANES,), tl.int32), 0 * longest
    while step < longest:
        ids, touches, faults = load_ids(all_ids, begin + step, step < lengths, rows, faults)
        touches &= ids != padding
        scale, counts, order = load_factors(factors, begin + step, touches, seen)
        seen += touches.to(tl.int32)
        # No branch may change `touches`: ptxas 12.8 would count the changed flags in `seen`.
        if TAKES_MAX:
            touches &= (kept == 0) | wins_a_column(winners, order, touches, tl.where(kept != 0, width, 0))
        items = first_item + begin + step
        tl.store(keys + items, number << ROW_BITS | ids, touches)
        tl.store(scales + items, scale * mean, touches)
        tl.store(shares + 5 * items, tl.where(counts, gradients, 0), touches)
        tl.store(shares + 5 * items + 1, winners, touches)
        tl.store(shares + 5 * items + 2, order.to(tl.int64), touches)
        tl.store(shares + 5 * items + 3, width + 0 * items, touches)
        tl.store(shares + 5 * items + 4, format + 0 * items, touches)
        step += 1
    report(is_sound, faults)


@triton.jit(do_not_specialize=["count"])
def sum_shares(keys, order, shares, scales, runs, first_runs, sinks, carries, count, carrying):
    """A program sums TILE columns of LANES runs of the sorted keys. `runs` has the start of each, and then `count`.

    So that one hot row is not one program's work, runs are cut at every multiple of CHUNK. A first launch, with
    `carrying` set, sums the pieces that start at such a cut into `carries`; the second adds those to their runs.
    """
    lanes = (tl.program_id(0) // TILES).to(tl.int64) * LANES + tl.arange(0, LANES)
    columns = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    starts = lanes * CHUNK if carrying != 0 else tl.load(runs + lanes)
    key = tl.load(keys + starts, starts < count, NO_KEY)
    continues = key == tl.load(keys + starts - 1, (starts > 0) & (starts < count), -1)
    live = (key != NO_KEY) & (continues == (carrying != 0))
    first = shares + 5 * tl.load(order + starts, live, 0)
    width, format = tl.load(first + 3, live, 0), tl.load(first + 4, live, 0)
    inside = columns[None, :] < width[:, None]

    total, items, going = tl.zeros((LANES, TILE), REAL), starts, live
    while tl.max(going.to(tl.int32)) > 0:
        share = tl.load(order + items, going, 0)
        gradient = tl.load(shares + 5 * share, going, 0)
        values = load_cells(gradient, gradient != 0, REAL, width[:, None], columns, ALIGNMENT)
        if TAKES_MAX:
            winners = tl.load(shares + 5 * share + 1, going, 0)[:, None]
            won = load_as(winners + 4 * columns[None, :], tl.int32, inside & (winners != 0))
            values = tl.where((winners == 0) | (won == tl.load(shares + 5 * share + 2, going, 0)[:, None]), values, 0.0)
        total += values * tl.load(scales + share, going, 0)[:, None]
        items += 1
        going &= (items % CHUNK != 0) & (tl.load(keys + items, going & (items < count), -1) == key)

    if carrying != 0:
        tl.store(carries + lanes[:, None] * (TILES * TILE) + columns[None, :], total, live[:, None])
    else:
        chunks = starts // CHUNK + 1
        more = live & (tl.load(keys + chunks * CHUNK, live & (chunks * CHUNK < count), -1) == key)
        while tl.max(more.to(tl.int32)) > 0:
            total += tl.load(carries + chunks[:, None] * (TILES * TILE) + columns[None, :], more[:, None], 0)
            chunks += 1
            more &= tl.load(keys + chunks * CHUNK, more & (chunks * CHUNK < count), -1) == key
        table = key >> ROW_BITS
        row, sink = key - (table << ROW_BITS), sinks + table * SINK_FIELDS
        numbers = tl.load(sink + SINK_ROWS, live, 0)
        slot = lanes - tl.load(first_runs + table, live, 0)
        tl.store(numbers.to(tl.pointer_type(tl.int64)) + slot, row, (numbers != 0) & (tl.program_id(0) % TILES == 0))
        out = tl.load(sink + SINK_ADDRESS, live, 0) + tl.where(numbers != 0, slot, row) * width * element_size(format)
        store_rows(out, live & (format == FORMAT_FLOAT32), FORMAT_FLOAT32, width[:, None], columns, total, ALIGNMENT)
        store_rows(out, live & (format == FORMAT_FLOAT64), FORMAT_FLOAT64, width[:, None], columns, total, ALIGNMENT)
        store_rows(out, live & (format == FORMAT_FLOAT16), FORMAT_FLOAT16, width[:, None], columns, total, ALIGNMENT)
        store_rows(out, live & (format == FORMAT_BFLOAT16), FORMAT_BFLOAT16, width[:, None], columns, total, ALIGNMENT)
