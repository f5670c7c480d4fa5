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
    vector_of,
)
from jagfuse.kernels.tables.triton.rows import operand_of


@triton.jit(do_not_specialize=["blocks", "room"])
def bucket_ids(features, operands, places, is_sound, blocks, cells, ordered, extras, room):
    """As bucket.cpp, where a `room` of 0 only counts. A cell belongs to one bag, so its atomics never meet."""
    feature, place, bags, live = block_of_bags(features, places, tl.program_id(0), blocks)
    rows, block_rows = (
        tl.load(operand_of(feature, FEATURE_TABLE, operands) + OPERAND_SIZE),
        tl.load(place + PLACE_STRIDE),
    )
    all_ids, factors = vector_of(feature, FEATURE_IDS, operands), factors_of(feature, operands)
    begin, lengths, faults = bag_ranges(feature, operands, bags, live)
    longest = tl.max(lengths)
    seen, step = tl.zeros((LANES,), tl.int32), 0 * longest
    while step < longest:
        ids, sent, faults = load_ids(all_ids, begin + step, step < lengths, rows, faults)
        sent &= ids != field_of(feature, FEATURE_PADDING)
        block = ids // block_rows
        cell = tl.load(place + PLACE_ITEMS) + block * tl.load(place + PLACE_BAGS) + bags
        at = tl.atomic_add(cells + cell, 1, sent, sem="relaxed")
        fits = sent & (at < room)
        tl.store(ordered + at, ids - block * block_rows, fits)
        if HAS_EXTRAS:
            scale, _counts, order = load_factors(factors, begin + step, fits, seen)
            scales = field_of(feature, FEATURE_WEIGHTING) == WEIGHTING_SCALE
            extra = tl.where(scales, scale.to(tl.float64).to(tl.int64, bitcast=True), order.to(tl.int64))
            tl.store(extras + at, extra, fits)
        seen += sent.to(tl.int32)
        step += 1
    report(is_sound, faults)
