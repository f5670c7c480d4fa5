"""Loops over experts or other layers, each of which picks its own items: `experts[e](x[chosen == e])`.

Such a loop is not lifted, since its layers are not one tensor. Stock Dynamo would give its function up at the mask, so
the graph keeps the sizes that depend on data, and the loop is unrolled in it.
"""

import operator

import torch

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.bytecode import flow_of
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value, example, node_of
from jagfuse.ir.diagnostics import Location

_BY_A_NUMBER = (operator.eq, torch.eq, "eq", "__eq__", operator.getitem)
_REASON = "the loop is over layers or constants, each of which picks its own items in turn"
_HINT = "loop over a range, and index one tensor that holds the weights of all"


def note_selection(context: Context, mask: Value) -> None:
    """Items are picked by `mask`."""
    if context.scopes or not values.is_tensor(mask) or example(mask).dtype != torch.bool or not context.may_lift():
        return
    tx, node = values.translator(), node_of(mask)
    if node.target not in _BY_A_NUMBER or type(node.args[-1]) is not int:
        return
    if (head := flow_of(tx).loop_around(tx.instruction_pointer)) is None:
        return
    instruction = tx.instructions[head]
    site = Site((tx.f_code, instruction.offset), Location(tx.f_code.co_filename, instruction.positions.lineno))
    context.selects_groups = context.session.reads_scalars
    context.session.report(site, _REASON, _HINT)
