"""Lookups in a sharded embedding. The ids of all rows make one lookup, so the ranks need not have as many rows."""

from typing import Any

from torch import Tensor

from jagfuse.ir.diagnostics import Declined
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.table import rule
from jagfuse.passes.batching.tape import Step, sharded_rows
from jagfuse.passes.batching.views import View


@rule(sharded_rows)
def _sharded_rows(batch: Batch, step: Step, weight: View, ids: View, *settings: Any) -> View:
    """The lookup checks the ids itself, and raises on every rank."""
    if weight.storage not in batch.sharded:
        raise Declined("what the loop asks of a sharded table depends on its last step", "look up all ids before it")
    with batch.pinned():
        ids = batch.map(Tensor.long, ids)
    data = batch.read(ids, frame := batch.frame_for([ids], ids.shape))
    rows = batch.sharded[weight.storage](data.flatten(), *settings)
    return batch.wrap(rows.view(*data.shape, rows.shape[1]), frame)
