"""A grouped lookup from plain PyTorch ops, one feature at a time, for where no kernel can be compiled."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jagfuse.ir.table_rows import dequantize
from jagfuse.ir.tables import Call, Plan
from jagfuse.kernels.tables.faults import check_call
from jagfuse.kernels.tables.launcher import Launcher, SparseRows, Wanted
from jagfuse.kernels.tables.layout import check_operands, sum_type


class Items(NamedTuple):
    """The ids of a feature that are not left out as padding."""

    positions: Tensor
    ids: Tensor
    bags: Tensor
    sizes: Tensor
    factors: Tensor
    """For max pooling, each id's place in its bag."""

    @classmethod
    def of(cls, call: Call, rows: int) -> "Items":
        check_call(call, rows)
        ids, count = call.ids.flatten().long(), call.bag_count
        positions = torch.arange(len(ids), device=ids.device)
        if call.offsets is None:
            bags = positions // max(1, len(ids) // max(1, count))
        else:
            bags = torch.searchsorted(call.offsets.long().contiguous(), positions, right=True) - 1
        kept = (bags >= 0) & (bags < count) & ((ids != call.feature.padding) | call.feature.reads_padding)
        positions, ids, bags = positions[kept], ids[kept], bags[kept]
        sizes = torch.bincount(bags, minlength=count)
        if call.factors is not None:
            return cls(positions, ids, bags, sizes, call.factors.flatten()[kept])
        return cls(
            positions, ids, bags, sizes, torch.arange(len(ids), device=ids.device) - (sizes.cumsum(0) - sizes)[bags]
        )


class AtenLauncher(Launcher):
    def __init__(self, plan: Plan) -> None:
        self.plan, self.real = plan, sum_type(plan)
        self._rounded = [result.rounded for result in plan.results for _ in range(result.features)]

    def pool(self, operands: Sequence[Tensor], find_winners: bool) -> tuple[list[Tensor], Tensor | None]:
        check_operands(self.plan, operands)
        pooled, winners = [], []
        for call, rounded in zip(self.plan.calls_apart(operands), self._rounded, strict=True):
            items = Items.of(call, len(call.weight))
            rows = self._rows(call, items)
            if call.feature.mode == "max":
                values, won = _first_maximum(rows, items)
                winners.append(won.flatten())
            else:
                values = rows.new_zeros(call.bag_count, call.table.width)
                values.index_add_(0, items.bags, _weighted(call, items, rows))
                if call.feature.mode == "mean":
                    values /= items.sizes.clamp(min=int(not call.feature.reads_padding))[:, None]
            pooled.append(values.to(call.table.dtype) if rounded else values)
        return list(self.plan.join(pooled)), torch.cat(winners) if winners and find_winners else None

    def table_gradients(
        self,
        operands: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        winners: Tensor | None,
        wanted: Sequence[Wanted],
        may_store: bool = False,
    ) -> list[Tensor | SparseRows | None]:
        shares: dict[int, list[tuple[Tensor, Tensor]]] = {t: [] for t, kind in enumerate(wanted) if kind != "none"}
        for call, gradient in self._by_feature(operands, gradients):
            if call.feature.mode == "max" and winners is not None:
                size = call.bag_count * call.table.width
                won, winners = winners[:size].view(call.bag_count, call.table.width), winners[size:]
            if gradient is None or call.feature.table not in shares:
                continue
            items = Items.of(call, len(call.weight))
            values, touched = _weighted(call, items, gradient[items.bags]), items.ids != call.feature.padding
            if call.feature.mode == "mean":
                values = values / items.sizes[items.bags, None]
            if call.feature.mode == "max":
                wins = won[items.bags] == items.factors[:, None]
                values, touched = values.where(wins, 0), wins.any(1)
            shares[call.feature.table].append((items.ids[touched], values[touched]))

        found: list[Tensor | SparseRows | None] = [None] * len(wanted)
        for t, parts in shares.items():
            ids, values = map(torch.cat, zip(*parts, strict=True))
            numbers, slots = ids.unique(return_inverse=True)
            sums = values.new_zeros(len(numbers), values.shape[1]).index_add_(0, slots, values).to(operands[t].dtype)
            sparse = wanted[t] == "sparse"
            found[t] = (
                SparseRows(numbers[None], sums)
                if sparse
                else sums.new_zeros(operands[t].shape).index_copy_(0, numbers, sums)
            )
        return found

    def factor_gradients(
        self, operands: Sequence[Tensor], gradients: Sequence[Tensor | None], wanted: Sequence[int]
    ) -> list[Tensor]:
        features, found = list(self._by_feature(operands, gradients)), []
        for call, gradient in (features[k] for k in wanted):
            assert call.factors is not None
            found.append(call.factors.new_zeros(call.factors.shape))
            if gradient is not None:
                items = Items.of(call, len(call.weight))
                products = (self._rows(call, items) * gradient[items.bags]).sum(1)
                found[-1].view(-1)[items.positions] = products.to(call.factors.dtype)
        return found

    def _rows(self, call: Call, items: Items) -> Tensor:
        rows = call.weight[items.ids]
        return (dequantize(rows, call.table.bits, call.table.width) if call.table.bits else rows).to(self.real)

    def _by_feature(
        self, operands: Sequence[Tensor], gradients: Sequence[Tensor | None]
    ) -> Iterator[tuple[Call, Tensor | None]]:
        calls = list(self.plan.calls(operands))
        for result, members, gradient in zip(self.plan.results, self.plan.members(), gradients, strict=True):
            start = 0
            for call in calls[members.start : members.stop]:
                shape = call.bag_count, call.table.width
                size = shape[0] * shape[1] if result.stacked else shape[1]
                yield call, None if gradient is None else gradient.narrow(-1, start, size).reshape(shape).to(self.real)
                start += size


def _weighted(call: Call, items: Items, rows: Tensor) -> Tensor:
    if call.feature.weighting == "mask":
        return rows.where(items.factors[:, None], 0)
    return rows * items.factors[:, None].to(rows.dtype) if call.feature.weighting == "scale" else rows


def _first_maximum(rows: Tensor, items: Items) -> tuple[Tensor, Tensor]:
    """Each bag's maximum and the place of its first holder. Only a NaN in first place counts."""
    shape, orders = (len(items.sizes), rows.shape[1]), items.factors[:, None].expand(rows.shape)
    bags, nobody = items.bags[:, None].expand(rows.shape), torch.iinfo(torch.int32).max
    rows = rows.masked_fill(rows.isnan() & (orders > 0), -torch.inf)
    best = rows.new_zeros(shape).scatter_reduce_(0, bags, rows, "amax", include_self=False)
    holds = (rows == best[items.bags]) & (rows > -torch.inf) | (orders == 0) & ~(best[items.bags] > rows)
    winners = orders.new_full(shape, nobody).scatter_reduce_(0, bags, orders.where(holds, nobody), "amin")
    return best, winners.masked_fill(winners == nobody, -1).int()
