"""Lets a loop look up a sharded table. Batching never touches the DTensor: it sees a plain tensor of that shape."""

from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.exchange import sharded_bag
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import View
from jagfuse.passes.shared.emit import Emitter
from jagfuse.passes.shared.nodes import loop_operands


def tables_of(loop: fx.Node) -> set[fx.Node]:
    """The operands that the body uses only as the tables of sharded lookups."""
    return {
        operand
        for operand, inside in loop_operands(loop).items()
        if inside.users and all(user.target is sharded_bag and user.args[0] is inside for user in inside.users)
    }


def plain_like(table: Tensor) -> Tensor:
    return torch.empty(table.shape, dtype=table.dtype, device=table.device)


def bind(batch: Batch, emitter: Emitter, table: fx.Node, like: Tensor, steps: list[Step]) -> View:
    """The view that stands for `table`. Nothing reads it."""
    if any(step.op is row_loop.stop for step in steps):  # To find where it stops, later rows are looked up too.
        raise Declined("the loop looks up a sharded table, and can stop early", "look up all ids before the loop")

    def look_up(ids: Tensor, *settings: Any) -> Tensor:
        return emitter.call_opaque(sharded_bag, (table, ids, *settings), like, (ids.shape[0], like.shape[1]))

    view = batch.shared(plain_like(like))
    batch.sharded[view.storage] = look_up
    return view
