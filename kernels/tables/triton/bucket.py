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


@triton.jit(do_not_specialize=["blocks", "cell_count", "word_count"])
def bucket_ids(features, operands, places, is_sound, blocks, cells, cell_count, ranks, words, gaps, word_count):
    """As bucket.cpp, where a `word_count` of 0 only counts. A cell belongs to one bag, so its atomics never meet."""
    feature, place, bags, live = block_of_bags(features, places, tl.program_id(0), blocks)
    rows = tl.load(operand_of(feature, FEATURE_TABLE, operands) + OPERAND_SIZE)
    block = tl.maximum((rows + ranks - 1) // ranks, 1)
    all_ids, factors = vector_of(feature, FEATURE_IDS, operands), factors_of(feature, operands)
    begin, lengths, faults = bag_ranges(feature, operands, bags, live)
    longest = tl.max(lengths)
    seen, step = tl.zeros((LANES,), tl.int32), 0 * longest
    while step < longest:
        ids, sent, faults = load_ids(all_ids, begin + step, step < lengths, rows, faults)
        sent &= ids != field_of(feature, FEATURE_PADDING)
        rank = ids // block
        at = tl.atomic_add(cells + rank * cell_count + tl.load(place + PLACE_ITEMS) + bags, 1, sent, sem="relaxed")
        if word_count > 0:
            gap = tl.load(gaps + rank, sent, 0)
            fits = sent & (at + gap < word_count)
            scale, _counts, order = load_factors(factors, begin + step, sent, seen)
            scales = field_of(feature, FEATURE_WEIGHTING) == WEIGHTING_SCALE
            extra = tl.where(scales, scale.to(tl.float64).to(tl.int64, bitcast=True), order.to(tl.int64))
            tl.store(words + at, ids - rank * block, fits)
            tl.store(words + at + gap, extra, fits & (gap != 0))
        seen += sent.to(tl.int32)
        step += 1
    report(is_sound, faults)
