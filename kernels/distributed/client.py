"""The asker's side of a group of sharded lookups: it joins the holders' answers, and splits their gradient.

Each holder sums what it has. A mean is divided once, after the reduction, by the whole bag's length.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from jagfuse.ir.tables import Call, Plan
from jagfuse.kernels.distributed.messages import Sorted
from jagfuse.kernels.distributed.returns import head_of, reach_of
from jagfuse.kernels.distributed.routes import Leg, Request, Routes
from jagfuse.kernels.tables.on_aten import Items


@dataclass
class Trip:
    """What backward needs of one forward. The dictionaries are by request."""

    bags: list[int]
    parcel_sizes: list[int]
    places: dict[int, Tensor]
    """By feature: where an embedding's ids lie among the distinct ones."""
    divisors: dict[int, Tensor] = field(default_factory=dict)
    owners: dict[int, Tensor] = field(default_factory=dict)
    """For a contested maximum, the block that won each element."""
    flags: dict[int, Tensor] = field(default_factory=dict)
    """For a maximum on column shards, whether each id won any column."""


class Client:
    def __init__(self, plan: Plan, routes: Routes, real: torch.dtype) -> None:
        self.plan, self.requests, self.outgoing, self.real = plan, routes.requests, routes.outgoing, real
        self._legs = routes.by_request()
        # For each rank, the pieces of its answer: a leg, and whether the piece is its winners.
        self._answers = [
            [(leg, False) for leg in legs] + [(leg, True) for leg in legs if self.requests[leg.request].returns_winners]
            for legs in routes.outgoing
        ]

    def start(self, batch: Sorted, parcel_sizes: list[int]) -> Trip:
        embedded = [k for request in self.requests if not request.pools for k in request.members]
        places = dict(zip(embedded, batch.distinct.places, strict=True)) if batch.distinct else {}
        return Trip(batch.bags, parcel_sizes, places)

    def answer_sizes(self, trip: Trip) -> list[list[int]]:
        return [[self._rows(trip, leg) * leg.width for leg, _ in pieces] for pieces in self._answers]

    def _rows(self, trip: Trip, leg: Leg) -> int:
        return trip.bags[leg.request] if self.requests[leg.request].pools else trip.parcel_sizes[leg.parcel]

    def results(self, batch: Sorted, trip: Trip, answers: Sequence[Tensor]) -> list[Tensor]:
        """One for each feature, from the pieces of all the ranks' answers."""
        pieces: list[tuple[list[Tensor], list[Tensor]]] = [([], []) for _ in self.requests]
        for (leg, is_winners), piece in zip(itertools.chain(*self._answers), answers, strict=True):
            pieces[leg.request][is_winners].append(piece.view(-1, leg.width))
        cells = [bags * request.blocks.number for request, bags in zip(self.requests, trip.bags, strict=True)]
        lengths, starts = batch.buckets.lengths.split_with_sizes(cells), batch.buckets.starts.split_with_sizes(cells)

        found: dict[int, Tensor] = {}
        for number, (request, (parts, winners)) in enumerate(zip(self.requests, pieces, strict=True)):
            if request.is_contested:
                whole, trip.owners[number] = _first_maximum(_stacked(parts), _stacked(winners))
            elif request.pools and request.blocks.number > 1:
                whole = _stacked(parts).sum(0)
            else:
                whole = torch.cat(parts, int(request.spread.splits_columns))
            if request.feature.mode == "mean":
                counts = lengths[number].view(request.blocks.number, -1, 1).sum(0)
                trip.divisors[number] = counts.clamp_(min=1)
                whole /= counts
            if request.shares_rows:
                count = trip.parcel_sizes[request.first_parcel]
                trip.flags[number] = _have_won(torch.cat(winners, 1), starts[number], count)
            whole = whole.to(self.plan.tables[request.feature.table].dtype)
            found |= {k: whole if request.pools else whole.index_select(0, trip.places[k]) for k in request.members}
        return [found[k] for k in range(len(found))]

    def gradient_pieces(
        self, trip: Trip, gradients: Sequence[Tensor | None], device: torch.device
    ) -> list[list[Tensor]]:
        """The pieces of each rank's message, as `returns` lays it out."""
        head = head_of([reach_of(request, gradients) for request in self.requests], self.real, device)
        by_leg = [
            self._split(k, trip, self._whole_gradient(k, trip, gradients, head)) for k in range(len(self.requests))
        ]
        return [
            [head, *(by_leg[leg.request][leg.rank] for leg in legs)]
            + [trip.flags[leg.request] for leg in legs if leg.request in trip.flags]
            for legs in self.outgoing
        ]

    def _whole_gradient(self, number: int, trip: Trip, gradients: Sequence[Tensor | None], like: Tensor) -> Tensor:
        """That of a request's bags, or of its distinct rows."""
        request, rows = self.requests[number], trip.bags[number]
        given = {k: gradient.to(self.real) for k in request.members if (gradient := gradients[k]) is not None}
        if request.pools and given:
            (whole,) = given.values()
            return whole / trip.divisors[number] if number in trip.divisors else whole
        whole = like.new_full((rows if request.pools else sum(_parcel_sizes(request, trip)), request.shape[1]), -0.0)
        for k, gradient in given.items():
            whole.index_add_(0, trip.places[k], gradient if len(given) == len(request.members) else gradient + 0.0)
        return whole

    def _split(self, number: int, trip: Trip, whole: Tensor) -> dict[int, Tensor]:
        request, legs = self.requests[number], self._legs[number]
        parts: Sequence[Tensor]
        if request.spread.splits_columns:
            parts = [whole[:, leg.columns] for leg in legs]
        elif request.is_contested:
            whole = whole + 0.0  # Makes each zero positive.
            parts = [whole.where(trip.owners[number] == block, -0.0) for block in range(len(legs))]
        else:
            parts = (
                [whole.flatten()] * len(legs) if request.pools else whole.split_with_sizes(_parcel_sizes(request, trip))
            )
        return {leg.rank: part.flatten() for leg, part in zip(legs, parts, strict=True)}

    def factor_sizes(self, trip: Trip, wanted: Sequence[int]) -> list[list[int]]:
        """For each rank, how many ids each of its legs of the requests `wanted` had."""
        return [[trip.parcel_sizes[leg.parcel] for leg in legs if leg.request in wanted] for legs in self.outgoing]

    def factor_gradients(
        self, calls: Sequence[Call], wanted: Sequence[int], products: Sequence[Tensor]
    ) -> list[Tensor]:
        """From each leg's products, the gradients of the sample weights in the order of their ids."""
        parts: dict[int, list[Tensor]] = {number: [] for number in wanted}
        legs = (leg for legs in self.outgoing for leg in legs if leg.request in parts)
        for leg, product in zip(legs, products, strict=True):
            parts[leg.request].append(product)
        found = []
        for number, own in parts.items():
            request = self.requests[number]
            call = calls[request.members[0]]
            items = Items.of(call, request.shape[0])
            positions = items.positions[(items.ids // request.blocks.rows).argsort(stable=True)]
            values = torch.stack(own).sum(0) if request.spread.splits_columns else torch.cat(own)
            found.append(values.new_zeros(call.ids.numel()).index_copy_(0, positions, values).view(call.ids.shape))
        return found


def _parcel_sizes(request: Request, trip: Trip) -> list[int]:
    return trip.parcel_sizes[request.first_parcel : request.first_parcel + request.blocks.number]


def _stacked(pieces: Sequence[Tensor]) -> Tensor:
    """Pieces of one buffer. They are evenly spaced, and need no copy, if their ranks were all asked for the same."""
    gaps = {after.storage_offset() - before.storage_offset() for before, after in itertools.pairwise(pieces)}
    if len(gaps) > 1:
        return torch.stack(list(pieces))
    return pieces[0].as_strided((len(pieces), *pieces[0].shape), (*gaps, *pieces[0].stride()))


def _first_maximum(values: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """From each block's maxima and their places in the bag (-1 for none): the maxima, and the blocks that hold them."""
    best = values.masked_fill(places < 0, -torch.inf).amax(0)
    holds = (places >= 0) & ((values == best) | values.isnan())
    owners = places.masked_fill(~holds, torch.inf).argmin(0)
    return best.where(holds.any(0), 0), owners


def _have_won(places: Tensor, starts: Tensor, count: int) -> Tensor:
    """For each of a parcel's `count` ids, 1 if its place is among its bag's `places`, and otherwise 0."""
    positions = (places.long() + starts[:, None]).masked_fill_(places < 0, count)
    return places.new_zeros(count + 1).index_fill_(0, positions.flatten(), 1)[:count]
