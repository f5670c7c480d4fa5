"""Lookups in quantized tables. The ids of all rows make one lookup, which the tables pass takes over."""

from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.jagged import ops
from jagfuse.ir.table_rows import quantized_embedding
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.table import composite, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import View


@rule(ops.quantized_embedding.default)
def _embedding(batch: Batch, step: Step, weight: View, ids: View, bits: int, width: int) -> View:
    if not batch.is_shared(weight):
        raise Declined("the rows of a loop look up different quantized tables", "look up all ids before the loop")
    inside = batch.map(lambda at, n: (at >= 0) & (at < n), ids, batch.scalar(weight.shape[0]))
    batch.require_all(inside, "BadLookup", "index out of range in a batched loop")
    frame = batch.frame_for([ids], ids.shape)
    data = batch.read(ids, frame)
    return batch.wrap(
        quantized_embedding(batch.whole(weight), data.flatten(), bits, width).view(*data.shape, width), frame
    )


@composite(ops.quantized_bag.default)
def _bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    bits: int,
    width: int,
    mode: str,
    include_last_offset: bool,
    padding: int | None,
) -> Any:
    if offsets is not None or mode == "max":
        return NotImplemented
    rows, counts = (
        quantized_embedding(weight, ids, bits, width),
        (ids != (-1 if padding is None else padding))[..., None],
    )
    sums = torch.where(counts, rows if factors is None else rows * factors[..., None].float(), 0).sum(1)
    return sums if mode == "sum" else sums / counts.sum(1).clamp(min=1)
