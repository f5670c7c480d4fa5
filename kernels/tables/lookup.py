"""A grouped lookup as a differentiable call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.dispatch import FakeTensor
from jagfuse.ir.options import Options
from jagfuse.ir.tables import Plan, lookup_tables
from jagfuse.kernels import targets
from jagfuse.kernels.tables.backward import Gradients, Snapshot, first_order
from jagfuse.kernels.tables.claims import are_claimed, notice_ddp
from jagfuse.kernels.tables.launcher import Launcher, SparseRows, Wanted
from jagfuse.kernels.tables.on_aten import AtenLauncher
from jagfuse.kernels.tables.on_cpp import CppLauncher
from jagfuse.kernels.tables.on_triton import TritonLauncher


@functools.lru_cache(maxsize=256)
def launcher_for(plan: Plan, target: str, check: bool) -> Launcher:
    if target == "triton":
        return TritonLauncher(plan, check)
    return CppLauncher(plan) if target == "cpp" else AtenLauncher(plan)


def sparse_gradient(rows: SparseRows, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(*rows, shape, device=rows.values.device, check_invariants=False, is_coalesced=True)


class GroupedLookup:
    """Computes `lookup_tables(plan, operands)` in one kernel.

    As Dynamo's guards ensure, all calls have operands of the same types, and the same ones are lazily negated views.
    """

    def __init__(self, plan: Plan, options: Options, device: torch.device) -> None:
        self.plan = plan
        self.launcher = launcher_for(plan, targets.resolve(options.target, device), options.check)
        self._slots = slots = plan.slots()
        self.scales = {k: slots[k][2] for k, feature in enumerate(plan.features) if feature.weighting == "scale"}
        self.differentiable = [*range(len(plan.tables)), *self.scales.values()]
        # For each result, the numbers among `differentiable` that it depends on.
        number = {k: len(plan.tables) + n for n, k in enumerate(self.scales)}
        self.sources = [
            {plan.features[k].table for k in members} | {number[k] for k in members if k in number}
            for members in plan.members()
        ]
        is_keyed = any(feature.key >= 0 for feature in plan.features)
        self._apart = GroupedLookup(plan.apart(), options, device) if is_keyed else None
        self._negated: bool | None = None
        self._snapshots: dict[tuple[bool, ...], Snapshot] = {}

    def run(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if isinstance(operands[0], FakeTensor):  # DDP runs each compiled part of a graph to learn its shapes.
            return lookup_tables(self.plan, operands)
        # Kernels read memory, which for a lazily negated view has the wrong sign.
        if self._negated is None:
            self._negated = any(tensor.is_neg() for tensor in operands)
        if self._negated:
            operands = [tensor.resolve_neg() for tensor in operands]
        notice_ddp()
        if torch.is_grad_enabled():
            sources = [operands[slot] for slot in self.differentiable]
            if any(tensor.requires_grad for tensor in sources):
                if self._apart:  # Backward makes room for each feature's gradient from the number of its ids.
                    return self._apart.run(self.plan.operands_apart(operands))
                return _Lookup.apply(self, operands, *sources)
        return self.launcher.pool(operands, False)[0]

    def snapshot(self, operands: Sequence[Tensor], needs: tuple[bool, ...]) -> Snapshot:
        """Copies what backward reads. As in eager, the ids of a feature that learns nothing may change before then."""
        if (found := self._snapshots.get(needs)) is None:
            weighted = {k for k, need in zip(self.scales, needs[len(self.plan.tables) :], strict=True) if need}
            learning = [k for k, feature in enumerate(self.plan.features) if needs[feature.table] or k in weighted]
            slots = [slot for k in learning for slot in self._slots[k] if slot >= 0]
            found = self._snapshots[needs] = Snapshot(operands, slots)
        return found

    def gradients(
        self,
        operands: Sequence[Tensor],
        winners: Tensor | None,
        gradients: Gradients,
        needs: Sequence[bool],
        may_store: bool,
    ) -> Gradients:
        """The gradients of the `differentiable` operands, from those of the results."""
        tables = operands[: len(self.plan.tables)]
        reached = set().union(*(used for used, g in zip(self.sources, gradients, strict=True) if g is not None))
        found: list[Tensor | None] = [None] * len(needs)

        wanted: list[Wanted] = [
            "none" if not (need and t in reached) else "sparse" if table.sparse or claimed else "dense"
            for t, (table, need, claimed) in enumerate(zip(self.plan.tables, needs, are_claimed(tables), strict=False))
        ]
        if wanted.count("none") < len(wanted):
            for t, part in enumerate(self.launcher.table_gradients(operands, gradients, winners, wanted, may_store)):
                if part is not None:
                    found[t] = sparse_gradient(part, tables[t].shape) if isinstance(part, SparseRows) else part

        scales = {n: k for n, k in enumerate(self.scales, len(tables)) if needs[n] and n in reached}
        if scales:
            factors = self.launcher.factor_gradients(operands, gradients, list(scales.values()))
            for n, gradient in zip(scales, factors, strict=True):
                found[n] = gradient
        return found


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: GroupedLookup, operands: Sequence[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        tables, needs = len(group.plan.tables), ctx.needs_input_grad[2:]
        results, winners = group.launcher.pool(operands, True)
        # As in eager, a table may change before backward unless the gradient of a sample weight reads it.
        read = [sources[group.plan.features[k].table] for n, k in enumerate(group.scales) if needs[tables + n]]
        snapshot = group.snapshot(operands, needs)
        blocks = snapshot.take(operands)
        ctx.group, ctx.operands, ctx.snapshot, ctx.block_count = group, list(operands), snapshot, len(blocks)
        # The originals are saved too, so that a write that autograd does see raises, as in eager.
        ctx.save_for_backward(winners, *blocks, *map(operands.__getitem__, snapshot.slots), *read)
        for slot in snapshot.slots:
            ctx.operands[slot] = None
        ctx.set_materialize_grads(False)
        if not all(needs):
            pairs = zip(results, group.sources, strict=True)
            ctx.mark_non_differentiable(*(result for result, used in pairs if not any(needs[n] for n in used)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        winners, *saved = ctx.saved_tensors
        blocks, originals, operands = saved[: ctx.block_count], saved[ctx.block_count :], list(ctx.operands)
        for slot, tensor in zip(ctx.snapshot.slots, originals, strict=False):
            operands[slot] = tensor

        # Under create_graph, autograd must record the gradients, so none may go straight to `.grad`.
        may_store = not torch.is_grad_enabled()

        def compute() -> Gradients:
            as_read = ctx.snapshot.restore(operands, blocks)
            return ctx.group.gradients(as_read, winners, gradients, ctx.needs_input_grad[2:], may_store)

        # A table's gradient depends on its sample weights, and theirs on the table.
        return None, None, *first_order(compute, [*gradients, *originals])
