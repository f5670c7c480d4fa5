"""The messages that carry ids to the ranks that hold their rows. A rank that is asked for nothing gets none.

    head       int64          the bytes of an integer, then the numbers of bags and of ids of each leg
    factors    float32 or 64  the sample weights of each leg that has them
    integers   1 to 8 bytes   for each leg its ids, then any starts of its bags, then any places of its ids in them

Integers are as short as the sender's largest allows: ids are most of what a table on many ranks costs.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.tables import Plan
from jagfuse.kernels.distributed.distinct import Distinct, find_distinct
from jagfuse.kernels.distributed.routes import Leg, Request, Routes
from jagfuse.kernels.tables.bucket import Blocks, Bucketer, Buckets
from jagfuse.kernels.tables.operands import upload


class Sorted(NamedTuple):
    """A batch that is ready to be sent. Nothing here has been read from the device."""

    buckets: Buckets
    distinct: Distinct | None
    bags: list[int]
    """Of each request; 0 for embeddings."""
    integer_bytes: int
    parcel_sizes: Tensor
    message_sizes: Tensor
    """In bytes, for each rank; all -1 if an id or offset is bad."""


class Asked(NamedTuple):
    """What one leg brought."""

    leg: Leg
    operands: list[Tensor]
    """Its ids, then any starts, then any factors or places."""
    elements: int
    """Of its answer: a row for each bag, or for each id of an embedding."""


class Messages:
    def __init__(self, plan: Plan, routes: Routes, target: str) -> None:
        self.routes, requests = routes, routes.requests
        blocks = {request.members[0]: request.blocks for request in requests if request.pools}
        self._bucketer = Bucketer(plan, [blocks.get(k, Blocks(1, 0)) for k in range(len(plan.features))], target)
        self.real = self._bucketer.layout.real
        self._embeddings, slots = [request for request in requests if not request.pools], plan.slots()
        self._embedded = [slots[k][0] for request in self._embeddings for k in request.members]
        self._largest_id = max(request.blocks.rows for request in requests) - 1
        self._head_sizes = [_head_size(legs) for legs in routes.outgoing]
        legs = itertools.chain(*routes.outgoing)
        columns = [(leg.rank, leg.parcel, leg.request, *_per_id(requests[leg.request])) for leg in legs]
        self._leg_columns = np.array(columns, np.int64).T.copy()

    def sort(self, operands: Sequence[Tensor]) -> Sorted:
        buckets, device, distinct = self._bucketer.sort(operands), operands[0].device, None
        sizes, flags = buckets.sizes, [] if buckets.is_sound is None else [buckets.is_sound]
        if self._embeddings:
            distinct = find_distinct(self._embeddings, [operands[slot] for slot in self._embedded])
            sizes, flags = torch.cat([sizes, distinct.sizes]), [*flags, distinct.is_sound]
        bags = [buckets.bags[request.members[0]] * request.pools for request in self.routes.requests]
        largest = max(self._largest_id, *(tensor.numel() for tensor in operands[len(self._bucketer.plan.tables) :]))
        integer_bytes = max(1, (largest.bit_length() + 7) // 8)

        ranks, parcels, requests, integers, factors = self._leg_columns
        costs = integers * integer_bytes + factors * self.real.itemsize, np.array(bags)[requests] * integer_bytes
        to, parcel, per_id, fixed = upload(np.stack([ranks, parcels, *costs]), device)
        totals = upload(8 * np.array(self._head_sizes), device).index_add_(0, to, sizes[parcel] * per_id + fixed)
        for is_sound in flags:
            totals = totals.masked_fill(is_sound == 0, -1)
        return Sorted(buckets, distinct, bags, integer_bytes, sizes, totals)

    def write(self, batch: Sorted, sizes: list[int]) -> Tensor:
        """All the messages, end to end. `sizes` is `batch.parcel_sizes`, which the caller has read."""
        buckets, requests, narrow = batch.buckets, self.routes.requests, batch.integer_bytes
        pooled = len(buckets.sizes)
        ids = _cut(_bytes(buckets.ids, narrow), sizes[:pooled], narrow)
        if batch.distinct:
            ids += _cut(_bytes(batch.distinct.ids, narrow), sizes[pooled:], narrow)
        cells = [bags for request, bags in zip(requests, batch.bags, strict=True) for _ in range(request.blocks.number)]
        starts, factors, places = _cut(_bytes(buckets.starts, narrow), cells, narrow), [], []
        if any(request.is_weighted for request in requests):
            weights = buckets.extras.view(torch.float64).to(self.real)
            factors = _cut(weights.view(torch.uint8), sizes[:pooled], self.real.itemsize)
        if any(request.is_contested for request in requests):
            places = _cut(_bytes(buckets.extras, narrow), sizes[:pooled], narrow)

        counts = [[n for leg in legs for n in (cells[leg.parcel], sizes[leg.parcel])] for legs in self.routes.outgoing]
        heads = upload(np.array([n for each in counts if each for n in (narrow, *each)]), buckets.ids.device)
        pieces = []
        for legs, head in zip(self.routes.outgoing, _cut(heads.view(torch.uint8), self._head_sizes, 8), strict=True):
            pieces += [head, *(factors[leg.parcel] for leg in legs if requests[leg.request].is_weighted)]
            for leg in legs:
                pieces += [ids[leg.parcel], starts[leg.parcel]]
                pieces += [places[leg.parcel]] if requests[leg.request].is_contested else []
        return torch.cat(pieces)

    def read(self, arrived: Tensor, sizes: list[int]) -> list[list[Asked]]:
        """What each rank asks of this one."""
        incoming, messages = self.routes.incoming, arrived.split_with_sizes(sizes)
        heads = [message[: 8 * _head_size(legs)] for legs, message in zip(incoming, messages, strict=True)]
        numbers = iter(torch.cat(heads).view(torch.int64).tolist())
        return [
            self._read_one(legs, message, list(itertools.islice(numbers, _head_size(legs)))) if legs else []
            for legs, message in zip(incoming, messages, strict=True)
        ]

    def _read_one(self, legs: Sequence[Leg], message: Tensor, head: list[int]) -> list[Asked]:
        requests = [self.routes.requests[leg.request] for leg in legs]
        counts = list(zip(head[1::2], head[2::2], strict=True))
        weighted = [ids for request, (_, ids) in zip(requests, counts, strict=True) if request.is_weighted]
        first_integer = 8 * len(head) + self.real.itemsize * sum(weighted)
        factors = iter(message[8 * len(head) : first_integer].clone().view(self.real).split_with_sizes(weighted))
        sizes = [
            (ids, bags, ids)[: 1 + request.pools + request.is_contested]
            for request, (bags, ids) in zip(requests, counts, strict=True)
        ]
        integers = iter(_widened(message[first_integer:], head[0]).split_with_sizes([*itertools.chain(*sizes)]))
        asked = []
        for leg, request, own in zip(legs, requests, sizes, strict=True):
            operands = [*itertools.islice(integers, len(own)), *itertools.islice(factors, request.is_weighted)]
            asked.append(Asked(leg, operands, own[request.pools] * leg.width))
        return asked


def _head_size(legs: Sequence[Leg]) -> int:
    return 1 + 2 * len(legs) if legs else 0


def _per_id(request: Request) -> tuple[int, int]:
    """How many integers, and how many factors, travel for each id."""
    return 1 + request.is_contested, request.is_weighted


def _bytes(integers: Tensor, count: int) -> Tensor:
    """The lowest `count` bytes of each int64."""
    return integers.view(torch.uint8).view(-1, 8)[:, :count].flatten()


def _widened(packed: Tensor, count: int) -> Tensor:
    wide = packed.new_zeros(len(packed) // count, dtype=torch.int64)
    wide.view(torch.uint8).view(-1, 8)[:, :count] = packed.view(-1, count)
    return wide


def _cut(flat: Tensor, counts: Sequence[int], each: int) -> list[Tensor]:
    """The first pieces of `flat`, of `counts[k] * each` bytes."""
    return list(flat[: sum(counts) * each].split_with_sizes([count * each for count in counts]))
