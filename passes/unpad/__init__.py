"""Leaves the padding of a reply where it is, and does no work on it.

    before:  real = layer(padded)[: lengths.sum().item()];  row_loop(real, lengths)
    after:   real = layer(padded[: lengths.sum().item()]);  row_loop(real, lengths)

    before:  real = padded[: lengths.sum().item()];  row_loop(real, lengths)
    after:   row_loop(padded, lengths), whose body does the trim

`trims.py` does the first. In a body, a trim is only a bound that the kernel checks, so its size never has to reach
Python. The asserts on that size move into the body with it.
"""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir import row_loop
from jagfuse.ir.calls import Call, match
from jagfuse.ir.diagnostics import Journal, Location
from jagfuse.ir.effects import storages
from jagfuse.ir.modes import mode_of
from jagfuse.ir.symbols import fake, same
from jagfuse.passes.shared.forms import CUTS, ITEM
from jagfuse.passes.shared.nodes import in_a_body, loop_operands, means_the_same_in, misdescribed
from jagfuse.passes.shared.numbers import ancestry, asks_for_an_address, is_assert, sized_by_scalars, unneeded
from jagfuse.passes.unpad.trims import move_ahead


def read_padding_in_place(module: fx.GraphModule, journal: Journal) -> None:
    graph = module.graph
    for node in list(graph.nodes):
        if move_ahead(node):
            journal.rewrote("unpad", Location.of(node), "the trim moved ahead of the row-wise work before it")
    if loops := graph.find_nodes(op="call_function", target=row_loop.row_loop):
        _trim_in_bodies(graph, loops, journal)


def _trim_in_bodies(graph: fx.Graph, loops: list[fx.Node], journal: Journal) -> None:
    movable, stale = sized_by_scalars(graph), misdescribed(graph)
    steady = [node for node in movable if not any(stale & storages(each) for each in (node, *node.all_input_nodes))]
    bodies = [_Body(loop, {node for node in steady if means_the_same_in(mode_of(loop), node)}) for loop in loops]
    for body in bodies:
        body.absorb_operands()

    cuts = [call for node in movable if (call := match(node, CUTS)) and call.family is not torch.ops.aten.select]
    homes: dict[fx.Node, _Body | None] = {}
    for check in filter(is_assert, movable):
        sources = ancestry(check, movable)
        if any(map(asks_for_an_address, sources)) or any(_is_tracers_own(check, cut) for cut in cuts):
            homes[check] = None
        elif home := next((body for body in bodies if body.can_repeat(sources)), None):
            homes[check] = home
    gone = unneeded(movable, homes)
    for node in gone:
        if home := homes.get(node):
            home.repeat(node)
    for node in reversed(gone):
        if match(node, ITEM) and any(node in body.copies for body in bodies):
            journal.rewrote(
                "unpad", Location.of(node), "the padded tensor is read in place, and its real size stays in a tensor"
            )
        graph.erase_node(node)


def _is_tracers_own(check: fx.Node, cut: Call) -> bool:
    """Whether it only says, on the line of `cut`, that its bounds are in order. A body needs no such assumption."""
    test: Any = check.args[0]
    if Location.of(check) != Location.of(cut.node) or getattr(test, "target", None) not in (operator.ge, operator.le):
        return False
    given = [fake(cut.arguments[name]) for name in ("start", "end", "length") if cut.arguments.get(name) is not None]
    bounds = [0, fake(cut["self"]).shape[cut["dim"]], fake(cut.node).shape[cut["dim"]], *given]
    return all(any(same(fake(side), bound) for bound in bounds if not isinstance(bound, Tensor)) for side in test.args)


class _Body:
    """A loop's body, which is made to compute for itself what is `movable`."""

    def __init__(self, loop: fx.Node, movable: Container[fx.Node]) -> None:
        self._loop, self._movable = loop, movable
        self._graph, self._operands = loop.meta["body"].graph, loop_operands(loop)
        self._start = self._first_call()
        self.copies: dict[fx.Node, fx.Node] = {}

    def absorb_operands(self) -> None:
        for operand in [each for each in self._operands if each in self._movable]:
            self._operands[operand].replace_all_uses_with(self.repeat(operand))
            self._graph.erase_node(self._operands.pop(operand))
        self._loop.args = tuple(self._operands)

    def can_repeat(self, nodes: set[fx.Node]) -> bool:
        """Whether `nodes` read no number that the body does not, and need nothing that comes after the loop."""
        operands = (source for node in nodes for source in node.all_input_nodes if source not in nodes)
        are_known = all(node in self.copies if match(node, ITEM) else node in self._movable for node in nodes)
        return are_known and all(source < self._loop for source in operands)

    def repeat(self, node: fx.Node) -> fx.Node:
        """The body's node for one of the graph around it."""
        if node not in self._movable:
            if node not in self._operands:
                with self._graph.inserting_before(self._first_call()):
                    self._operands[node] = self._graph.placeholder(node.name)
                self._loop.args = tuple(self._operands)
            return self._operands[node]
        if node not in self.copies:
            op, target, args, kwargs = in_a_body(node)
            args, kwargs = fx.map_arg((args, kwargs), self.repeat)
            with self._graph.inserting_before(self._start):
                self.copies[node] = self._graph.create_node(op, target, args, kwargs)
        return self.copies[node]

    def _first_call(self) -> fx.Node:
        return next(node for node in self._graph.nodes if node.op != "placeholder")
