"""The operator that turns masks by equality, one for each row, into ordinary rows."""

import torch
from torch import Tensor
from torch.library import custom_op


def grouped(labels: Tensor, keys: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`order`, `starts` and `counts`. The places that are `kept` and have the label `keys[r]` are, in rising order,
    the `counts[r]` entries of `order` from `starts[r]`. Its other entries mean nothing. Labels and keys are int64.
    """
    labels, order = labels.sort(stable=True)
    if kept is not None:
        kept, first = kept[order].sort(stable=True, descending=True)
        labels, order = labels[first].where(kept, torch.iinfo(torch.int64).max), order[first]
    starts, ends = (torch.searchsorted(labels, keys.contiguous(), side=side) for side in ("left", "right"))
    return order, starts, (ends if kept is None else ends.minimum(kept.sum())) - starts


group = custom_op("jagfuse::group", grouped, mutates_args=())
group.register_fake(lambda labels, keys, kept: tuple(each.new_empty(each.shape) for each in (labels, keys, keys)))
