"""Looks up sharded tables, with the same few collectives for any number of them, however they are spread.

Forward: a header, the ids, the answers. Backward: the answers' gradient, then that of any sample weights.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.dispatch import is_fake
from jagfuse.ir.compat.distributed import group_named, placing_of
from jagfuse.ir.exchange import Sharding, lookup_shards
from jagfuse.ir.options import Options
from jagfuse.ir.tables import Plan, TableInputError
from jagfuse.kernels import targets
from jagfuse.kernels.distributed import returns
from jagfuse.kernels.distributed.client import Client, Trip
from jagfuse.kernels.distributed.gradients import placed, wanted_for
from jagfuse.kernels.distributed.messages import Messages, Sorted
from jagfuse.kernels.distributed.replicas import join_replicas
from jagfuse.kernels.distributed.routes import Routes
from jagfuse.kernels.distributed.server import Served, Server
from jagfuse.kernels.distributed.wire import all_to_all, exchange_headers, receive_pieces, send_pieces
from jagfuse.kernels.tables.backward import Gradients, Snapshot, first_order
from jagfuse.kernels.tables.faults import find_fault
from jagfuse.kernels.tables.on_aten import Items
from jagfuse.kernels.tables.shards import spread_of

# A winner's place in its bag travels among the answers, as a float.
_LONGEST_MAX_BAG = 1 << 24


class ShardedLookup:
    """Computes `lookup_shards(plan, sharding, operands)`, where each feature is a result of its own."""

    def __init__(self, plan: Plan, sharding: Sharding, options: Options, device: torch.device) -> None:
        self.plan, self.sharding, self.options, self.device = plan, sharding, options, device
        self.scales = {k: slots[2] for k, slots in enumerate(plan.slots()) if slots[2] >= 0}
        self._routed: dict[tuple[Any, ...], _Routed] = {}

    def run(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if is_fake(operands[-1]):  # DDP runs each compiled part of a graph to learn its shapes.
            return lookup_shards(self.plan, self.sharding, operands)
        tables, group = operands[: len(self.plan.tables)], group_named(self.sharding.group)
        # A later process group can have the same name.
        if (key := (group.rank(), group.size(), *map(placing_of, tables))) not in self._routed:
            self._routed[key] = _Routed(self, tables)
        operands = [*tables, *(tensor.resolve_neg() for tensor in operands[len(tables) :])]
        sources = [*tables, *(operands[slot] for slot in self.scales.values())]
        needs = tuple(torch.is_grad_enabled() and source.requires_grad for source in sources)
        if any(needs):
            return _Lookup.apply(self._routed[key], operands, needs, *sources)
        return self._routed[key].forward(operands, needs)[0]


class _Routed:
    """A lookup of tables that have these shapes and spreads."""

    def __init__(self, lookup: ShardedLookup, tables: Sequence[Tensor]) -> None:
        self.plan, self.sharding, self.scales, self.device = lookup.plan, lookup.sharding, lookup.scales, lookup.device
        self.target, group = targets.resolve(lookup.options.target, self.device), group_named(self.sharding.group)
        shapes, self.spreads = [tuple(table.shape) for table in tables], [spread_of(table) for table in tables]
        self.routes = routes = Routes(self.plan, shapes, self.spreads, group.rank(), group.size())
        self.messages = Messages(self.plan, routes, self.target)
        self.client = Client(self.plan, routes, self.messages.real)
        self.server = Server(self.plan, routes, self.messages.real, self.target, lookup.options.check)
        # How a rank spells its bags is its own affair.
        asked = [(each.feature._replace(bags="rows"), each.members) for each in routes.requests]
        self._outline = hashlib.sha256(
            repr((self.plan.tables, asked, shapes, self.spreads, self.sharding[1:])).encode()
        )
        rows = [torch.empty(table.width, dtype=table.dtype, device=self.device) for table in self.plan.tables]
        self._stand_ins = [row.expand(shape) for row, shape in zip(rows, shapes, strict=True)]

    def forward(self, operands: Sequence[Tensor], needs: tuple[bool, ...]) -> tuple[list[Tensor], Trip, Served]:
        group, count = group_named(self.sharding.group), len(self.plan.tables)
        batch, sent, expected, parcel_sizes = self._announce([*self._stand_ins, *operands[count:]], needs, group)
        arrived = all_to_all(self.messages.write(batch, parcel_sizes), expected, sent, group)
        answers, sizes, served = self.server.answer(operands[:count], self.messages.read(arrived, expected))
        trip = self.client.start(batch, parcel_sizes)
        pieces = receive_pieces(answers, self.client.answer_sizes(trip), sizes, group)
        return self.client.results(batch, trip, pieces), trip, served

    def _announce(
        self, operands: Sequence[Tensor], needs: tuple[bool, ...], group: Any
    ) -> tuple[Sorted, list[int], list[int], list[int]]:
        """The sorted batch, and the sizes of the messages to send, of those to expect, and of the parcels."""
        (outline := self._outline.copy()).update(bytes(needs))
        refusal = None
        try:
            batch = self.messages.sort(operands)
            self._check_max_bags(operands)
            sizes = torch.cat([batch.message_sizes, batch.parcel_sizes])
        except TableInputError as error:
            refusal, sizes = error, torch.full((group.size(),), -1, device=self.device)
        own, expected = exchange_headers(
            group, outline.digest(), sizes, lambda: refusal or find_fault(self.plan, operands)
        )
        return batch, own[: group.size()], expected, own[group.size() :]

    def _check_max_bags(self, operands: Sequence[Tensor]) -> None:
        maxima = [request.members[0] for request in self.routes.requests if request.returns_winners]
        calls = list(self.plan.calls(operands)) if maxima else []
        for call in (calls[k] for k in maxima if calls[k].ids.numel() > _LONGEST_MAX_BAG):
            if (Items.of(call, len(call.weight)).sizes > _LONGEST_MAX_BAG).any():
                name = call.table.name
                raise TableInputError(f"table {name!r}: a sharded max bag holds at most {_LONGEST_MAX_BAG} ids")

    def backward(
        self, operands: Sequence[Tensor], gradients: Gradients, trip: Trip, served: Served, needs: Sequence[bool]
    ) -> Gradients:
        """The gradients of the tables, then of the sample weights. Only the latter read more than the tables."""
        group, tables = group_named(self.sharding.group), operands[: len(self.plan.tables)]
        sizes = returns.piece_sizes(self.routes.requests, served.asked)
        arrived = send_pieces(self.client.gradient_pieces(trip, gradients, self.device), [*map(sum, sizes)], group)
        pieces = arrived.split_with_sizes([*itertools.chain(*sizes)])
        returned, used = returns.read(pieces, self.routes.requests, served.asked)

        factors: dict[int, Tensor | None] = dict.fromkeys(self.scales)
        if learning := [k for k, need in zip(self.scales, needs[len(tables) :], strict=True) if need]:
            requests = [number for number, each in enumerate(self.routes.requests) if each.members[0] in learning]
            products, sent = self.server.factor_gradients(served, returned, requests)
            own = receive_pieces(
                torch.cat([arrived[:0], *products]), self.client.factor_sizes(trip, requests), sent, group
            )
            found = self.client.factor_gradients(list(self.plan.calls(operands)), requests, own)
            factors |= {k: each for k, each in zip(learning, found, strict=True) if gradients[k] is not None}

        averages, wanted = self.sharding.average_gradients, wanted_for(tables, needs, used)
        if averages:
            arrived /= group.size()
        parts = self.server.table_gradients(served, returned, wanted)
        join_replicas(self.plan, tables, self.spreads, parts, averages, self.target)
        return [*(placed(table, parts.get(t), wanted[t]) for t, table in enumerate(tables)), *factors.values()]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: _Routed, operands: Sequence[Tensor], needs: Any, *sources: Tensor) -> Any:
        results, ctx.trip, ctx.served = lookup.forward(operands, needs)
        count = len(lookup.plan.tables)
        ctx.lookup, ctx.tables, ctx.needs = lookup, sources[:count], needs
        if any(needs[count:]):
            ctx.snapshot = Snapshot(operands, range(count, len(operands)))
            ctx.save_for_backward(*operands, *ctx.snapshot.take(operands))
        learning = {k for k, need in zip(lookup.scales, needs[count:], strict=True) if need}
        frozen = [not needs[feature.table] and k not in learning for k, feature in enumerate(lookup.plan.features)]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(result for result, is_frozen in zip(results, frozen, strict=True) if is_frozen))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        count = len(ctx.tables) + len(ctx.snapshot.slots) if saved else 0

        def compute() -> Gradients:
            operands = ctx.snapshot.restore(saved[:count], saved[count:]) if saved else ctx.tables
            return ctx.lookup.backward(operands, gradients, ctx.trip, ctx.served, ctx.needs)

        return None, None, None, *first_order(compute, [*gradients, *saved[:count]])
