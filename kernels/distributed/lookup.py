"""Looks up tables that are sharded by rows, with the same few collectives for any number of tables.

Forward: a header, the ids, the partial results. Backward: the results' gradient, then that of any sample weights.
Each rank sums what it holds; a mean is divided once, after the reduction, by the whole bag's length.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from jagfuse.ir.compat.dispatch import is_fake
from jagfuse.ir.compat.distributed import group_named, local_part, placed_like
from jagfuse.ir.exchange import Sharding, lookup_shards
from jagfuse.ir.options import Options
from jagfuse.ir.tables import Feature, Plan, Result, TableInputError
from jagfuse.kernels import targets
from jagfuse.kernels.distributed.replicas import sum_over_replicas
from jagfuse.kernels.distributed.wire import all_to_all, exchange_headers
from jagfuse.kernels.tables.backward import Gradients, Snapshot, first_order
from jagfuse.kernels.tables.bucket import Bucketer
from jagfuse.kernels.tables.claims import is_claimed
from jagfuse.kernels.tables.faults import find_fault
from jagfuse.kernels.tables.launcher import SparseRows, Wanted
from jagfuse.kernels.tables.lookup import launcher_for, sparse_gradient
from jagfuse.kernels.tables.on_aten import Items
from jagfuse.kernels.tables.shards import block_rows, first_row

# A winner's place in its bag travels among the partial results, as a float.
_LONGEST_MAX_BAG = 1 << 24


@dataclass
class Trip:
    """What backward needs of one forward."""

    served: list[Tensor]
    """The operands of this rank's lookup for all the senders."""
    sizes: list[int]
    """The elements of each sender's pooled results."""
    winners: Tensor | None
    lengths: list[Tensor]
    owners: dict[int, Tensor]
    """For each max feature, the rank that won each element."""


class ShardedLookup:
    """Computes `lookup_shards(plan, sharding, operands)`, where each feature is a result of its own."""

    def __init__(self, plan: Plan, sharding: Sharding, options: Options, device: torch.device) -> None:
        self.plan, self.sharding, self.device = plan, sharding, device
        self.ranks = group_named(sharding.group).size()
        self.target = target = targets.resolve(options.target, device)
        self.bucketer = Bucketer(plan, self.ranks, target)
        self.real = self.bucketer.layout.real
        served = tuple(map(_as_served, plan.features)) * self.ranks
        partials = Result(len(served), self.real, stacked=True, rounded=False)
        self.launcher = launcher_for(Plan(plan.tables, served, (partials,)), target, options.check)
        self.widths = [plan.tables[feature.table].width for feature in plan.features]
        self.by_mode = {m: [k for k, f in enumerate(plan.features) if f.mode == m] for m in ("mean", "max")}
        self.scales = {k: slots[2] for k, slots in enumerate(plan.slots()) if slots[2] >= 0}
        self._outline = repr((plan.tables, served[: len(plan.features)], sharding.average_gradients))
        self._whole: dict[tuple[torch.Size, ...], list[Tensor]] = {}

    def run(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if is_fake(operands[-1]):  # DDP runs each compiled part of a graph to learn its shapes.
            return lookup_shards(self.plan, self.sharding, operands)
        count = len(self.plan.tables)
        operands = [*operands[:count], *(tensor.resolve_neg() for tensor in operands[count:])]
        sources = [*operands[:count], *(operands[slot] for slot in self.scales.values())]
        needs = tuple(torch.is_grad_enabled() and source.requires_grad for source in sources)
        if any(needs):
            return _Lookup.apply(self, operands, needs, *sources)
        return self.forward(operands, needs)[0]

    def forward(self, operands: Sequence[Tensor], needs: tuple[bool, ...]) -> tuple[list[Tensor], Trip]:
        group, tables = group_named(self.sharding.group), operands[: len(self.plan.tables)]
        shapes = tuple(table.shape for table in tables)
        outline = hashlib.sha256(f"{self._outline}{shapes}{needs}".encode()).digest()
        asked, bags, lengths = self._send_ids([*self._stand_ins(shapes), *operands[len(tables) :]], outline, group)
        served = [*map(local_part, tables), *asked]
        (partials,), winners = self.launcher.pool(served, True)
        elements = [[count * width for count, width in zip(counts, self.widths, strict=True)] for counts in bags]
        trip = Trip(served, [sum(each) for each in elements], winners, lengths, {})
        sizes = trip.sizes
        if winners is not None:
            extra = [sum(each[k] for k in self.by_mode["max"]) for each in elements]
            pairs = zip(partials.split(sizes), winners.to(self.real).split(extra), strict=True)
            partials, sizes = (
                torch.cat([part for pair in pairs for part in pair]),
                [*map(sum, zip(sizes, extra, strict=True))],
            )
        own = sizes[group.rank()]
        arrived = all_to_all(partials, [own] * self.ranks, sizes, group).view(self.ranks, own)
        return self._reduce(arrived, elements[group.rank()], trip), trip

    def _send_ids(
        self, operands: Sequence[Tensor], outline: bytes, group: ProcessGroup
    ) -> tuple[list[Tensor], list[list[int]], list[Tensor]]:
        """What the ranks ask of this one, their bag counts, and the lengths of this rank's own bags."""
        refusal = None
        try:
            census = self.bucketer.count(operands)
            self._check_max_bags(operands)
            sizes = census.sizes
        except TableInputError as error:
            refusal, sizes = error, torch.full((self.ranks,), -1, device=self.device)
        sent, expected = exchange_headers(group, outline, sizes, lambda: refusal or find_fault(self.plan, operands))
        words, lengths = self.bucketer.write(census, sent)
        return *self.bucketer.read(all_to_all(words, expected, sent, group), expected), lengths

    def _check_max_bags(self, operands: Sequence[Tensor]) -> None:
        calls = list(self.plan.calls(operands)) if self.by_mode["max"] else []
        for call in (calls[k] for k in self.by_mode["max"] if calls[k].ids.numel() > _LONGEST_MAX_BAG):
            if (Items.of(call, len(call.weight)).sizes > _LONGEST_MAX_BAG).any():
                name = call.table.name
                raise TableInputError(f"table {name!r}: a sharded max bag holds at most {_LONGEST_MAX_BAG} ids")

    def _stand_ins(self, shapes: tuple[torch.Size, ...]) -> list[Tensor]:
        """Tables of the whole shape that take one row of memory."""
        if shapes not in self._whole:
            rows = [torch.empty(table.width, dtype=table.dtype, device=self.device) for table in self.plan.tables]
            self._whole[shapes] = [row.expand(shape) for row, shape in zip(rows, shapes, strict=True)]
        return self._whole[shapes]

    def _reduce(self, arrived: Tensor, elements: list[int], trip: Trip) -> list[Tensor]:
        maxima = self.by_mode["max"]
        sums = arrived[:, : sum(elements)].sum(0).split(elements)
        blocks = arrived.split(elements + [elements[k] for k in maxima], 1) if maxima else ()
        pooled = []
        for k, (total, lengths, result) in enumerate(zip(sums, trip.lengths, self.plan.results, strict=True)):
            if k in maxima:
                total, trip.owners[k] = _first_maximum(blocks[k], blocks[len(elements) + maxima.index(k)])
            total = total.view(len(lengths), self.widths[k])
            is_mean = self.plan.features[k].mode == "mean"
            pooled.append(
                (total / lengths.clamp(min=1)[:, None] if is_mean else total).to(result.dtype, copy=not is_mean)
            )
        return pooled

    def backward(
        self, operands: Sequence[Tensor], gradients: Sequence[Tensor], trip: Trip, needs: Sequence[bool]
    ) -> Gradients:
        """The gradients of the tables, then of the sample weights. Only the latter read more than the tables."""
        count, gradient = len(self.plan.tables), self._spread(gradients, trip)
        factors: dict[int, Tensor | None] = dict.fromkeys(self.scales)
        if wanted := [k for k, need in zip(self.scales, needs[count:], strict=True) if need]:
            factors |= zip(wanted, self._factor_gradients(operands, gradient, trip, wanted), strict=True)
        return [*self._table_gradients(operands[:count], gradient, trip, needs[:count]), *factors.values()]

    def _spread(self, gradients: Sequence[Tensor], trip: Trip) -> Tensor:
        """Sends the results' gradients to every rank. Returns the gradient of this rank's partial results."""
        parts = [gradient.to(self.real) for gradient in gradients]
        for k in self.by_mode["mean"]:
            parts[k] = parts[k] / trip.lengths[k].clamp(min=1)[:, None]
        copies = torch.cat([part.flatten() for part in parts]).repeat(self.ranks, 1)
        blocks = copies.split([part.numel() for part in parts], 1) if trip.owners else ()
        for k, owners in trip.owners.items():
            blocks[k].masked_fill_(owners != torch.arange(self.ranks, device=self.device)[:, None], 0)
        sizes = [copies.shape[1]] * self.ranks
        return all_to_all(copies.flatten(), trip.sizes, sizes, group_named(self.sharding.group))

    def _table_gradients(self, tables: Sequence[Any], gradient: Tensor, trip: Trip, needs: Sequence[bool]) -> list[Any]:
        """Sharded like the table, or for a table optimizer a plain sparse tensor that holds this rank's rows."""
        wanted: list[Wanted] = [
            "none" if not need else "sparse" if is_claimed(table) else "dense"
            for table, need in zip(tables, needs, strict=True)
        ]
        if self.sharding.average_gradients:
            gradient = gradient / self.ranks
        found: list[Any] = self.launcher.table_gradients(trip.served, [gradient], trip.winners, wanted)
        self._join_replicas(tables, found)
        for t, (table, part) in enumerate(zip(tables, found, strict=True)):
            if isinstance(part, SparseRows):
                part.numbers.add_(first_row(table))
                found[t] = sparse_gradient(part, table.shape)
            elif part is not None:
                found[t] = placed_like(table, part)
        return found

    def _join_replicas(self, tables: Sequence[Any], found: list[Any]) -> None:
        """Replaces the gradient of each table that has a 2-D mesh by the sum, or the mean, of its replicas'."""
        by_group = defaultdict(list)
        for t, table in enumerate(tables):
            if found[t] is not None and len(table.placements) == 2:
                by_group[table.device_mesh.get_group(0)].append(t)
        for group, members in by_group.items():
            parts = [found[t] for t in members]
            if self.sharding.average_gradients:
                for part in parts:
                    (part.values if isinstance(part, SparseRows) else part).div_(group.size())
            names, blocks = [self.plan.tables[t].name for t in members], [local_part(tables[t]) for t in members]
            for t, part in zip(members, sum_over_replicas(names, blocks, parts, group, self.target), strict=True):
                found[t] = part

    def _factor_gradients(
        self, operands: Sequence[Tensor], gradient: Tensor, trip: Trip, wanted: list[int]
    ) -> list[Tensor]:
        """The rank that holds a row works out the gradient of its weight, and sends that back."""
        count, calls = len(self.plan.features), list(self.plan.calls(operands))
        served = [rank * count + k for rank in range(self.ranks) for k in wanted]
        parts = self.launcher.factor_gradients(trip.served, [gradient], served)
        sent = [sum(map(len, parts[start : start + len(wanted)])) for start in range(0, len(parts), len(wanted))]

        found = [torch.zeros(calls[k].ids.numel(), dtype=self.real, device=self.device) for k in wanted]
        items = [Items.of(calls[k], len(calls[k].weight)) for k in wanted]
        blocks = [max(1, block_rows(len(calls[k].weight), self.ranks)) for k in wanted]
        ranks = torch.cat([each.ids // block for each, block in zip(items, blocks, strict=True)])
        received = torch.bincount(ranks, minlength=self.ranks).tolist()
        arrived = all_to_all(torch.cat(parts).to(self.real), received, sent, group_named(self.sharding.group))
        in_order = torch.empty_like(arrived).index_copy_(0, ranks.argsort(stable=True), arrived)
        for whole, each, part in zip(found, items, in_order.split([len(each.ids) for each in items]), strict=True):
            whole[each.positions] = part
        return [whole.view(calls[k].ids.shape) for whole, k in zip(found, wanted, strict=True)]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: ShardedLookup, operands: Sequence[Tensor], needs: Any, *sources: Tensor) -> Any:
        results, ctx.trip = lookup.forward(operands, needs)
        count = len(lookup.plan.tables)
        ctx.lookup, ctx.tables, ctx.needs = lookup, sources[:count], needs
        if any(needs[count:]):
            ctx.snapshot = Snapshot(operands, range(count, len(operands)))
            ctx.save_for_backward(*operands, *ctx.snapshot.take(operands))
        learning = {k for k, need in zip(lookup.scales, needs[count:], strict=True) if need}
        frozen = [not needs[feature.table] and k not in learning for k, feature in enumerate(lookup.plan.features)]
        ctx.mark_non_differentiable(*(result for result, is_frozen in zip(results, frozen, strict=True) if is_frozen))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        count = len(ctx.tables) + len(ctx.snapshot.slots) if saved else 0

        def compute() -> Gradients:
            operands = ctx.snapshot.restore(saved[:count], saved[count:]) if saved else ctx.tables
            return ctx.lookup.backward(operands, gradients, ctx.trip, ctx.needs)

        return None, None, None, *first_order(compute, [*gradients, *saved[:count]])


def _as_served(feature: Feature) -> Feature:
    """The feature as the rank that holds the rows sees it: the sender has dropped the padding, and will divide."""
    if feature.mode == "max":
        return Feature(feature.table, "max", "bounds", "order")
    return Feature(feature.table, "sum", "bounds", feature.weighting)


def _first_maximum(values: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """From each rank's maxima and their places in the bag (-1 for none): the maxima, and the ranks that hold them."""
    best = values.masked_fill(places < 0, -torch.inf).amax(0)
    holds = (places >= 0) & ((values == best) | values.isnan())
    owners = places.masked_fill(~holds, torch.inf).argmin(0)
    return best.where(holds.any(0), 0), owners
