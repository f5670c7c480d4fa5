"""Loops in which each step picks its own items: `x[labels == k]`.

That makes a loop one over rows, even to a constant. A loop over a list of layers is not lifted, since they are not
one tensor. Stock Dynamo would give its function up at the mask, so the graph keeps the sizes that depend on data, and
the loop is unrolled in it.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.bytecode import flow_of
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value, example, node_of
from jagfuse.ir.diagnostics import Location
from jagfuse.ir.symbols import fake

_EQUALITIES = (operator.eq, torch.eq, "eq", "__eq__")
_CONJUNCTIONS = (operator.and_, torch.logical_and, "logical_and")
_REASON = "the loop is over layers or constants, each of which picks its own items in turn"
_HINT = "loop over a range, and index one tensor that holds the weights of all"


def note_selection(context: Context, mask: Value) -> None:
    """Items are picked by `mask`."""
    if not values.is_tensor(mask) or example(mask).dtype != torch.bool or not context.may_lift():
        return
    tx, node = values.translator(), node_of(mask)
    if context.scopes:
        context.loops[0].is_row_loop |= bool(_symbols_of_keys(node) - context.loops[0].symbols)
        return
    if node.target not in (*_EQUALITIES, operator.getitem) or type(node.args[-1]) is not int:
        return
    if (head := flow_of(tx).loop_around(tx.instruction_pointer)) is None:
        return
    instruction = tx.instructions[head]
    site = Site((tx.f_code, instruction.offset), Location(tx.f_code.co_filename, instruction.positions.lineno))
    context.selects_groups = context.session.reads_scalars
    context.session.report(site, _REASON, _HINT)


def _symbols_of_keys(mask: fx.Node) -> set[Any]:
    """The symbols in the numbers that `mask` compares labels with."""
    if mask.target in _CONJUNCTIONS:
        return set().union(*map(_symbols_of_keys, mask.all_input_nodes))
    keys = [each for each in map(fake, mask.all_input_nodes) if isinstance(each, torch.SymInt)]
    return set(free_unbacked_symbols(keys)) if mask.target in _EQUALITIES else set()
