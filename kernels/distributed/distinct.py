"""Finds the distinct ids of a group's embeddings with one sort, and cuts them into parcels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagfuse.kernels.distributed.routes import Request
from jagfuse.kernels.tables.operands import upload


class Distinct(NamedTuple):
    ids: Tensor
    """Parcel after parcel, as rows of their blocks."""
    sizes: Tensor
    """How many ids each parcel has."""
    places: Sequence[Tensor]
    """For each member of each request, where its ids lie among that request's distinct ones."""
    is_sound: Tensor
    """False if an id is outside its table."""


def find_distinct(requests: Sequence[Request], ids: Sequence[Tensor]) -> Distinct:
    """`ids` are those of each member of each request. They are sorted as rows of all the tables, end to end."""
    device, counts = ids[0].device, [len(each) for each in ids]
    block_rows, blocks = np.array([request.blocks for request in requests]).T
    edges = upload(np.append(0, block_rows.repeat(blocks).cumsum()), device)
    by_request = np.stack([blocks.cumsum() - blocks, [request.shape[0] for request in requests]])
    by_member = upload(by_request.repeat([len(request.members) for request in requests], 1), device)
    first_parcels, rows = by_member.repeat_interleave(upload(np.array(counts), device), 1, output_size=sum(counts))

    given = torch.cat(list(ids)).long()
    inside = (given >= 0) & (given < rows)
    keys, places = (given * inside + edges[first_parcels]).unique(return_inverse=True)
    bounds = torch.searchsorted(keys, edges)
    within = keys - edges[torch.searchsorted(edges, keys, right=True) - 1]
    return Distinct(within, bounds.diff(), (places - bounds[first_parcels]).split_with_sizes(counts), inside.all())
