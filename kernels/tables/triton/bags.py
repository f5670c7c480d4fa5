# mypy: ignore-errors
# ruff: noqa: F821
import triton
import triton.language as tl

from jagfuse.kernels.tables.triton.rows import load_as, operand_of


@triton.jit
def field_of(feature, field: tl.constexpr):
    """A field that all features share is a constant, and the code for its other values is not compiled."""
    return tl.load(feature + field) if SHARED[field] == VARIES else tl.full((), SHARED[field], tl.int64)


@triton.jit
def vector_of(feature, field: tl.constexpr, operands):
    """An operand's address, step and format, read once for a whole loop. Launchers make 2-D ones contiguous."""
    operand = operand_of(feature, field, operands)
    step = tl.where(tl.load(operand + OPERAND_INNER) == 1, tl.load(operand + OPERAND_STRIDE), 1)
    return tl.load(operand + OPERAND_ADDRESS), step, tl.load(operand + OPERAND_DTYPE)


@triton.jit
def load_integers(vector, items, live):
    address, step, format = vector
    if HAS_INT32:
        is_wide = format == FORMAT_INT64
        places = address + items * (step * tl.where(is_wide, 8, 4))
        values = load_as(places, tl.int64, live & is_wide) | load_as(places, tl.int32, live & ~is_wide).to(tl.int64)
    else:
        values = load_as(address + items * (8 * step), tl.int64, live)
    return values


@triton.jit
def report(is_sound, faults):
    if tl.max(faults.to(tl.int32)) != 0:
        tl.store(is_sound, 0)


@triton.jit
def bag_ranges(feature, operands, bags, live):
    """Each bag's first item and length, and its faults: offsets that fall, overrun or, unless keyed, skip ids."""
    ids = operand_of(feature, FEATURE_IDS, operands)
    size = tl.load(ids + OPERAND_INNER)
    count = tl.load(ids + OPERAND_SIZE) * size
    begin, end, key = bags * size, bags * size + size, field_of(feature, FEATURE_KEY)
    if tl.load(feature + FEATURE_OFFSETS) >= 0:
        whole = operand_of(feature, FEATURE_OFFSETS, operands)
        address, step, format = vector_of(feature, FEATURE_OFFSETS, operands)
        offsets = address + 8 * tl.maximum(key, 0) * tl.load(whole + OPERAND_STRIDE), step, format
        closed = (bags + 1 < tl.load(whole + OPERAND_SIZE)) | (key >= 0)
        begin = load_integers(offsets, bags, live)
        end = tl.where(closed, load_integers(offsets, bags + 1, live & closed), count)
    sound = (begin >= 0) & (begin <= end) & (end <= count) & ((bags > 0) | (begin == 0) | (key >= 0))
    sound &= end - begin < 2**31 - LANES
    return begin, tl.where(live & sound, end - begin, 0).to(tl.int32), (live & ~sound).to(tl.int32)


@triton.jit
def load_ids(all_ids, items, live, rows, faults):
    """The ids, which of them name a row, and `faults` with those that do not."""
    ids = load_integers(all_ids, items, live)
    sound = ids.to(tl.uint64) < rows.to(tl.uint64)
    return ids, live & sound, tl.where(live & ~sound, 1, faults)


@triton.jit
def factors_of(feature, operands):
    return field_of(feature, FEATURE_WEIGHTING), vector_of(feature, FEATURE_FACTORS, operands)


@triton.jit
def load_factors(factors, items, live, seen):
    """Each item's scale, whether its mask lets it count, and its place in its bag."""
    scale, counts, order = tl.full(items.shape, 1, REAL), live, seen
    if SHARED[FEATURE_WEIGHTING] != WEIGHTING_NONE:
        weighting, vector = factors
        address, step, _ = vector
        scale = tl.load(address.to(tl.pointer_type(REAL)) + items * step, live & (weighting == WEIGHTING_SCALE), 1)
        flags = tl.load(address.to(tl.pointer_type(tl.uint8)) + items * step, live & (weighting == WEIGHTING_MASK), 1)
        counts, is_ordered = live & (flags != 0), weighting == WEIGHTING_ORDER
        order = tl.where(is_ordered, load_integers(vector, items, live & is_ordered).to(tl.int32), seen)
    return scale, counts, order


@triton.jit
def skipped_id(feature):
    return tl.where(field_of(feature, FEATURE_READS_PADDING) != 0, -1, field_of(feature, FEATURE_PADDING))


@triton.jit
def block_of_bags(features, places, program, blocks):
    """Each feature has `blocks` programs. A program has LANES lanes, and SPLIT of them share a bag."""
    number = (program // blocks).to(tl.int64)
    place = places + number * PLACE_FIELDS
    bags = (program % blocks).to(tl.int64) * (LANES // SPLIT) + tl.arange(0, LANES) // SPLIT
    live = (bags < tl.load(place + PLACE_BAGS)) & (tl.load(place + PLACE_ADDRESS) != 0)
    return features + number * FEATURE_FIELDS, place, bags, live
