# mypy: ignore-errors
# ruff: noqa: F821
import triton
import triton.language as tl

from jagfuse.kernels.tables.triton.rows import load_as, operand_of


@triton.jit
def flat_step(operand):
    """Launchers make 2-D operands contiguous, so those are read as if flat."""
    return tl.where(tl.load(operand + OPERAND_INNER) == 1, tl.load(operand + OPERAND_STRIDE), 1)


@triton.jit
def load_integers(operand, items, live):
    address, items = tl.load(operand + OPERAND_ADDRESS), items * flat_step(operand)
    if tl.load(operand + OPERAND_DTYPE) == FORMAT_INT64:
        values = load_as(address + 8 * items, tl.int64, live)
    else:
        values = load_as(address + 4 * items, tl.int32, live).to(tl.int64)
    return values


@triton.jit
def bag_ranges(feature, operands, bags, live, status):
    """Each bag's first item and length. Offsets that do not start at 0, fall or overrun give an empty bag."""
    ids = operand_of(feature, FEATURE_IDS, operands)
    size = tl.load(ids + OPERAND_INNER)
    count = tl.load(ids + OPERAND_SIZE) * size
    begin, end = bags * size, bags * size + size
    if tl.load(feature + FEATURE_OFFSETS) >= 0:
        offsets = operand_of(feature, FEATURE_OFFSETS, operands)
        closed = bags + 1 < tl.load(offsets + OPERAND_SIZE)
        begin = load_integers(offsets, bags, live)
        end = tl.where(closed, load_integers(offsets, bags + 1, live & closed), count)
    sound = (begin >= 0) & (begin <= end) & (end <= count) & ((bags > 0) | (begin == 0))
    tl.store(status + 0 * bags, 1, live & ~sound)
    return begin, tl.where(live & sound, end - begin, 0)


@triton.jit
def load_ids(feature, operands, items, live, rows, status):
    """The ids, and which of them name a row."""
    ids = load_integers(operand_of(feature, FEATURE_IDS, operands), items, live)
    sound = (ids >= 0) & (ids < rows)
    tl.store(status + 0 * items, 1, live & ~sound)
    return ids, live & sound


@triton.jit
def load_factors(feature, operands, items, live, seen):
    """Each item's scale, whether its mask lets it count, and its place in its bag."""
    weighting, factors = tl.load(feature + FEATURE_WEIGHTING), operand_of(feature, FEATURE_FACTORS, operands)
    scale, counts, order = tl.full(items.shape, 1, REAL), live, seen
    if weighting == WEIGHTING_SCALE:
        scale = tl.load(
            tl.load(factors + OPERAND_ADDRESS).to(tl.pointer_type(REAL)) + items * flat_step(factors), live, 0
        )
    if weighting == WEIGHTING_MASK:
        counts = load_as(tl.load(factors + OPERAND_ADDRESS) + items * flat_step(factors), tl.uint8, live) != 0
    if weighting == WEIGHTING_ORDER:
        order = load_integers(factors, items, live).to(tl.int32)
    return scale, counts, order


@triton.jit
def skipped_id(feature):
    return tl.where(tl.load(feature + FEATURE_READS_PADDING) != 0, -1, tl.load(feature + FEATURE_PADDING))


@triton.jit
def block_of_bags(features, places, program, blocks):
    """Each feature has `blocks` programs. A program has LANES lanes, and SPLIT of them share a bag."""
    number = (program // blocks).to(tl.int64)
    place = places + number * PLACE_FIELDS
    bags = (program % blocks).to(tl.int64) * (LANES // SPLIT) + tl.arange(0, LANES) // SPLIT
    live = (bags < tl.load(place + PLACE_BAGS)) & (tl.load(place + PLACE_ADDRESS) != 0)
    return features + number * FEATURE_FIELDS, place, bags, live
