"""Replaces each row loop by operators on all of its rows at once.

    before:  out = row_loop(body, values, offsets, count)        # values[offsets[i] : offsets[i + 1]].sum(0)
    after:   starts, lengths = <offsets, clamped as a slice clamps them>
             items = take(values, [broadcast(starts, lengths) + positions(lengths)])
             out = reduce(items, lengths, "sum")

It is legal when every carried variable is a fold, and no row touches what another writes, or else once `scans` has
found what each row starts from. What depends on data is checked by `jagfuse.require`.
"""

from jagfuse.passes.batching.loops import batch_loop, batch_loops, called_by_row

__all__ = ["batch_loop", "batch_loops", "called_by_row"]
