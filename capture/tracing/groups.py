"""Loops in which each step picks its own items: `x[labels == k]`.

That makes a loop one over rows, even to a constant or over a list of layers. That may show only once Dynamo has
begun to unroll it, and the trace then starts again. If it cannot be lifted after all, it is unrolled in a graph that
keeps the sizes which depend on data, since stock Dynamo would give the function up at the mask.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.bytecode import flow_of
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.scopes import Variables
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value, example, node_of
from jagfuse.ir.diagnostics import Location
from jagfuse.ir.symbols import fake

_EQUALITIES = (operator.eq, torch.eq, "eq", "__eq__")
_CONJUNCTIONS = (operator.and_, torch.logical_and, "logical_and")
# As in `not mask.any()` and `mask.sum() == 0`.
_MAX_STEPS_FROM_A_MASK = 3
_REASON = "the loop is over layers or constants, each of which picks its own items in turn"
_HINT = "loop over a range, or over one `ModuleList` of layers that are alike"


def note_subscript(context: Context, key: Value) -> None:
    if values.is_tensor(key) and example(key).dtype == torch.bool:
        note_selection(context, key)


def note_selection(context: Context, mask: Value) -> None:
    """Items are picked by `mask`."""
    if not values.is_tensor(mask) or not context.may_lift():
        return
    if context.scopes:
        context.loops[0].is_row_loop |= bool(_symbols_of_keys(node_of(mask)) - context.loops[0].symbols)
    elif site := _route(context, node_of(mask)):
        context.selects_groups = context.session.reads_scalars
        context.session.report(site, _REASON, _HINT)


def note_test(context: Context, condition: Value) -> None:
    """Outside lifted loops, the code branches on `condition`, which may ask whether a group has any items."""
    node: Any = node_of(condition) if values.is_tensor(condition) and context.may_lift() else None
    for _ in range(_MAX_STEPS_FROM_A_MASK):
        if isinstance(node, fx.Node) and node.args:
            if getattr(fake(node), "ndim", 0):
                _route(context, node)
                return
            node = node.args[0]


def _route(context: Context, mask: fx.Node) -> Site | None:
    """If `mask` comes of the variable of a loop that is being unrolled, tries that loop as one over rows."""
    tx = values.translator()
    if mask.target not in (*_EQUALITIES, operator.getitem) or type(key := mask.args[-1]) is not int:
        return None
    if (head := (flow := flow_of(tx)).loop_around(tx.instruction_pointer)) is None:
        return None
    instruction, variables = tx.instructions[head], Variables(tx)
    site = Site((tx.f_code, instruction.offset), Location(tx.f_code.co_filename, instruction.positions.lineno))
    assigned = flow.loop(head + 1, head, flow.target(head)).stored if instruction.opname == "FOR_ITER" else ()
    known = (values.plain(each) for each in map(variables.get, assigned) if each is not None and each.is_realized())
    if site.where not in context.session.routed and any(type(each) is int and each == key for each in known):
        context.session.route(site.where, context.output)
    return site


def _symbols_of_keys(mask: fx.Node) -> set[Any]:
    """The symbols in the numbers that `mask` compares labels with."""
    if mask.target in _CONJUNCTIONS:
        return set().union(*map(_symbols_of_keys, mask.all_input_nodes))
    keys = [each for each in map(fake, mask.all_input_nodes) if isinstance(each, torch.SymInt)]
    return set(free_unbacked_symbols(keys)) if mask.target in _EQUALITIES else set()
