"""The holder's side of a group of sharded lookups: one kernel answers all the ranks, and one takes their gradients."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagfuse.ir.compat.distributed import local_part
from jagfuse.ir.tables import Feature, Plan, Result
from jagfuse.kernels.distributed.gradients import Part, untouched
from jagfuse.kernels.distributed.messages import Asked
from jagfuse.kernels.distributed.returns import Reach, Returned, is_left_out
from jagfuse.kernels.distributed.routes import Leg, Request, Routes
from jagfuse.kernels.tables.launcher import SparseRows, Wanted
from jagfuse.kernels.tables.lookup import launcher_for


class Served(NamedTuple):
    """What backward needs of one forward."""

    asked: list[list[Asked]]
    tables: list[Tensor]
    winners: Tensor | None


class Server:
    def __init__(self, plan: Plan, routes: Routes, real: torch.dtype, target: str, check: bool) -> None:
        self.requests, self.real = routes.requests, real
        legs = [leg for legs in routes.incoming for leg in legs]
        widths = {self.requests[leg.request].feature.table: leg.width for leg in legs}
        self._held = {table: number for number, table in enumerate(widths)}
        tables = tuple(plan.tables[table]._replace(width=width) for table, width in widths.items())
        features = tuple(self._as_served(self.requests[leg.request], leg) for leg in legs)
        if legs:  # The answers are one tensor, but each leg's gradient lies where it arrived.
            one = Result(1, real, stacked=True, rounded=False)
            self._forward = launcher_for(Plan(tables, features, (one._replace(features=len(legs)),)), target, check)
            self._backward = launcher_for(Plan(tables, features, (one,) * len(legs)), target, check)

    def _as_served(self, request: Request, leg: Leg) -> Feature:
        """The sender has dropped a bag's padding, and will divide a mean."""
        feature, table = request.feature, self._held[request.feature.table]
        if not request.pools:
            is_here = leg.rows.start <= feature.padding < leg.rows.stop
            return feature._replace(table=table, padding=feature.padding - leg.rows.start if is_here else -1)
        if feature.mode == "max":
            return Feature(table, "max", "starts", "order" if request.is_contested else "none")
        return Feature(table, "sum", "starts", feature.weighting)

    def answer(self, tables: Sequence[Tensor], asked: list[list[Asked]]) -> tuple[Tensor, list[int], Served]:
        """The answers, and how many elements each rank gets: its legs' rows, then the winners that it needs."""
        held, legs = [local_part(tables[table]) for table in self._held], [*itertools.chain(*asked)]
        if not held:
            return local_part(tables[0]).new_empty(0, dtype=self.real), [0] * len(asked), Served(asked, held, None)
        (rows,), winners = self._forward.pool(_operands(held, legs), True)
        served, sizes = Served(asked, held, winners), [sum(each.elements for each in own) for own in asked]
        if winners is None:
            return rows, sizes, served
        places = iter(winners.to(self.real).split([each.elements * self._takes_max(each) for each in legs]))
        pieces = [
            [own_rows, *(won for each, won in zip(own, places, strict=False) if self._of(each).returns_winners)]
            for own, own_rows in zip(asked, rows.split_with_sizes(sizes), strict=True)
        ]
        return torch.cat([*itertools.chain(*pieces)]), [sum(map(len, own)) for own in pieces], served

    def factor_gradients(
        self, served: Served, returned: Sequence[Returned], requests: Sequence[int]
    ) -> tuple[list[Tensor], list[int]]:
        """For each id of those requests, its gradient's product with this rank's columns; and how many a rank gets."""
        legs = [each.asked for each in returned]
        sizes = [sum(len(each.operands[0]) for each in own if each.leg.request in requests) for own in served.asked]
        if not (wanted := [number for number, each in enumerate(legs) if each.leg.request in requests]):
            return [], sizes
        return self._backward.factor_gradients(_operands(served.tables, legs), _gradients(returned), wanted), sizes

    def _touching(self, served: Served, returned: Sequence[Returned]) -> tuple[list[Returned], Tensor | None]:
        """`returned` and the winners, without what the senders have left out."""
        winners, kept = served.winners, list(returned)
        if winners is not None:
            maxima = [each for each in returned if self._takes_max(each.asked)]
            marks = [
                each.gradient if self._of(each.asked).is_contested else torch.ones_like(each.gradient)
                for each in maxima
            ]
            winners = winners.masked_fill(is_left_out(torch.cat(marks)), -1)
        for number, (asked, reach, gradient, flags) in enumerate(returned):
            if reach == Reach.some:
                rows = gradient.view(-1, asked.leg.width)
                used = (~is_left_out(rows).all(1)).nonzero()[:, 0]
                asked_again = Asked(asked.leg, [asked.operands[0][used]], len(used) * asked.leg.width)
                kept[number] = Returned(asked_again, reach, rows[used].flatten(), flags)
        return kept, winners

    def table_gradients(
        self, served: Served, returned: Sequence[Returned], wanted: Sequence[Wanted]
    ) -> dict[int, Part]:
        """The gradient of this rank's part of each table that it was asked for."""
        returned, winners = self._touching(served, returned)
        reached = {self._of(each.asked).feature.table for each in returned if each.reach}
        own: list[Wanted] = [wanted[t] if t in reached else "none" for t in self._held]
        parts: Sequence[Part | None] = [None] * len(own)
        if reached:
            operands = _operands(served.tables, (each.asked for each in returned))
            parts = self._backward.table_gradients(operands, _gradients(returned), winners, own)
        found: dict[int, Any] = {
            t: untouched(table, wanted[t]) if part is None else part
            for t, table, part in zip(self._held, served.tables, parts, strict=True)
            if wanted[t] != "none"
        }
        elsewhere = defaultdict(list)
        for asked, reach, _, flags in returned:
            if reach and flags is not None and wanted[table := self._of(asked).feature.table] == "sparse":
                elsewhere[table].append((asked.operands[0], flags))
        for table, pairs in elsewhere.items():
            ids, has_won = map(torch.cat, zip(*pairs, strict=True))
            found[table] = _with_rows(found[table], ids[has_won != 0])
        return found

    def _of(self, asked: Asked) -> Request:
        return self.requests[asked.leg.request]

    def _takes_max(self, asked: Asked) -> bool:
        return self._of(asked).feature.mode == "max"


def _operands(tables: Sequence[Tensor], legs: Iterable[Asked]) -> list[Tensor]:
    return [*tables, *(tensor for each in legs for tensor in each.operands)]


def _gradients(returned: Sequence[Returned]) -> list[Tensor | None]:
    return [each.gradient if each.reach else None for each in returned]


def _with_rows(gradient: SparseRows, rows: Tensor) -> SparseRows:
    """`gradient`, with zeros for those of `rows` that it lacks."""
    numbers, places = torch.cat([gradient.numbers[0], rows]).unique(return_inverse=True)
    values = gradient.values.new_zeros(len(numbers), gradient.values.shape[1])
    return SparseRows(numbers[None], values.index_copy_(0, places[: len(gradient.values)], gradient.values))
