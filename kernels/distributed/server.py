"""The holder's side of a group of sharded lookups: one kernel answers all the ranks, and one takes their gradients."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagfuse.ir.compat.distributed import local_part
from jagfuse.ir.tables import Feature, Plan, Result
from jagfuse.kernels.distributed.messages import Asked
from jagfuse.kernels.distributed.routes import Leg, Request, Routes
from jagfuse.kernels.tables.launcher import SparseRows, Wanted
from jagfuse.kernels.tables.lookup import launcher_for


class Served(NamedTuple):
    """What backward needs of one forward."""

    asked: list[list[Asked]]
    operands: list[Tensor]
    winners: Tensor | None


class Server:
    def __init__(self, plan: Plan, routes: Routes, real: torch.dtype, target: str, check: bool) -> None:
        self.requests, self.real = routes.requests, real
        legs = [leg for legs in routes.incoming for leg in legs]
        widths = {self.requests[leg.request].feature.table: leg.width for leg in legs}
        self._held = {table: number for number, table in enumerate(widths)}
        tables = tuple(plan.tables[table]._replace(width=width) for table, width in widths.items())
        features = tuple(self._as_served(self.requests[leg.request], leg) for leg in legs)
        results = (Result(len(legs), real, stacked=True, rounded=False),)
        self._launcher = launcher_for(Plan(tables, features, results), target, check) if legs else None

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
        if self._launcher is None:
            return local_part(tables[0]).new_empty(0, dtype=self.real), [0] * len(asked), Served(asked, [], None)
        operands = [local_part(tables[table]) for table in self._held]
        operands += [tensor for legs in asked for each in legs for tensor in each.operands]
        (rows,), winners = self._launcher.pool(operands, True)
        served, sizes = Served(asked, operands, winners), [sum(map(_elements, legs)) for legs in asked]
        if winners is None:
            return rows, sizes, served
        maxima = [
            (rank, each) for rank, legs in enumerate(asked) for each in legs if self._of(each).feature.mode == "max"
        ]
        pieces = [[piece] for piece in rows.split_with_sizes(sizes)]
        for (rank, each), won in zip(
            maxima, winners.to(self.real).split([_elements(m) for _, m in maxima]), strict=True
        ):
            pieces[rank] += [won] * self._of(each).returns_winners
        return torch.cat([piece for own in pieces for piece in own]), [sum(map(len, own)) for own in pieces], served

    def gradient_sizes(self, served: Served) -> list[tuple[int, int]]:
        """For each rank, the elements of its gradient, and of the flags that say which of its ids won a maximum."""
        return [
            (sum(map(_elements, legs)), sum(len(each.operands[0]) for each in legs if self._of(each).shares_rows))
            for legs in served.asked
        ]

    def table_gradients(
        self, served: Served, gradient: Tensor, flags: Tensor, wanted: Sequence[Wanted], divisor: int
    ) -> dict[int, Any]:
        """The gradient of this rank's part of each table that it was asked for."""
        if self._launcher is None:
            return {}
        legs, own = [each for legs in served.asked for each in legs], [wanted[t] for t in self._held]
        winners = None if served.winners is None else self._final_winners(legs, served.winners, gradient)
        parts = self._launcher.table_gradients(served.operands, [gradient.div_(divisor)], winners, own)
        found: dict[int, Any] = {t: part for t, part in zip(self._held, parts, strict=True) if part is not None}

        sharing, by_table = [each for each in legs if self._of(each).shares_rows], defaultdict(list)
        for each, has_won in zip(
            sharing, flags.split_with_sizes([len(each.operands[0]) for each in sharing]), strict=True
        ):
            by_table[self._of(each).feature.table].append((each.operands[0], has_won))
        for table, pairs in by_table.items():
            if wanted[table] == "sparse":
                ids, has_won = map(torch.cat, zip(*pairs, strict=True))
                found[table] = _with_rows(found[table], ids[has_won != 0])
        return found

    def _final_winners(self, legs: Sequence[Asked], winners: Tensor, gradient: Tensor) -> Tensor:
        """A row that beat only this rank's others was not touched. Its sender marks that by a gradient of -0."""
        pairs = zip(legs, gradient.split_with_sizes([*map(_elements, legs)]), strict=True)
        maxima = [(self._of(each), own) for each, own in pairs if self._of(each).feature.mode == "max"]
        marks = torch.cat([own if request.is_contested else torch.ones_like(own) for request, own in maxima])
        return winners.masked_fill((marks == 0) & marks.signbit(), -1)

    def factor_gradients(self, served: Served, gradient: Tensor, requests: Sequence[int]) -> tuple[Tensor, list[int]]:
        """For each id of those requests, its gradient's product with this rank's columns; and how many a rank gets."""
        legs = [each.leg for legs in served.asked for each in legs]
        wanted = [number for number, leg in enumerate(legs) if leg.request in requests]
        sizes = [sum(len(each.operands[0]) for each in own if each.leg.request in requests) for own in served.asked]
        if self._launcher is None or not wanted:
            return gradient[:0], sizes
        return torch.cat(self._launcher.factor_gradients(served.operands, [gradient], wanted)), sizes

    def _of(self, asked: Asked) -> Request:
        return self.requests[asked.leg.request]


def _elements(asked: Asked) -> int:
    return asked.answers * asked.leg.width


def _with_rows(gradient: SparseRows, rows: Tensor) -> SparseRows:
    """`gradient`, with zeros for those of `rows` that it lacks."""
    numbers, places = torch.cat([gradient.numbers[0], rows]).unique(return_inverse=True)
    values = gradient.values.new_zeros(len(numbers), gradient.values.shape[1])
    return SparseRows(numbers[None], values.index_copy_(0, places[: len(gradient.values)], gradient.values))
