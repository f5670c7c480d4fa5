"""The code of one step of a scan: a batch of its own, with a row for each step that runs at one time."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.ir import row_loop
from jagfuse.ir.compat.operators import OpOverload
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.jagged import ops
from jagfuse.ir.recurrence import Recurrence, recur
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import expression, fake
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.levels import Level
from jagfuse.passes.batching.views import Frame, Term, View
from jagfuse.passes.shared.emit import Emitter, faking

_PRODUCTS = (torch.ops.aten.mm.default, ops.gated_product.default)


class Outline:
    """Its methods take values of the `outer` batch, whose current level is the loop's, and give the same in `batch`."""

    def __init__(self, outer: Batch) -> None:
        self._outer, self._graph = outer, fx.Graph()
        self._end = self._graph.output(None)
        self._emitter = Emitter(self._graph)
        self._states: dict[fx.Node, tuple[int, Tensor]] = {}
        self._items: dict[fx.Node, Tensor] = {}
        self._shared: dict[fx.Node, Tensor] = {}
        self._numbers: dict[sympy.Basic, sympy.Basic] = {}
        with self.inside():
            self._count = row_loop.new_size()
            self._sizes = {self._emitter.input(self._count): outer.level.size}
            self.batch = Batch(outer.root.device, self._emitter)
        self.batch.written, self.batch.learning, self.batch.referenced = outer.written, outer.learning, outer.referenced
        self.batch.enter(self.batch.root.child(self._count))
        self.level = self.batch.level

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """Within this, calls go into the step's code."""
        with faking(self._outer.graph), self._emitter.before(self._end):
            yield

    def state(self, number: int, history: Tensor, source: Tensor) -> View:
        """What each step reads from a history."""
        node = self._input(history, is_item=True)
        self._states[node] = number, source
        return self._on_level(node)

    def number(self, expr: sympy.Basic) -> Any:
        outer = self._outer
        if not outer.varies(expr) and all(symbol.is_integer for symbol in expr.free_symbols):
            return self._size(expr)
        if expr not in self._numbers:
            is_shared = outer.scope([expr]) is outer.root
            data = outer.on(expr, outer.root if is_shared else outer.level)
            (self._shared if is_shared else self._items)[node := self._input(data, not is_shared)] = data
            own = self.batch.name(self.batch.root if is_shared else self.level, self._emitter.tensor(node))
            self._numbers[expr] = self.batch.counted(own) if expr in outer.counts else own
        return self._numbers[expr]

    def view(self, view: View) -> View:
        """What several steps have in common is not copied for each."""
        outer, scope = self._outer, self._outer.scope_of([view])
        ragged = [dim for dim, size in enumerate(view.shape) if outer.varies(size)]
        if outer.is_shared(view):
            return self._whole(outer.whole(view))
        if ragged:
            data, items = outer.dim_as_level(view, dim := ragged[0], scope)
            start, length = self.number(outer.name(scope, items.starts)), self.number(view.shape[dim])
            piece = self._whole(data.squeeze(dim + 1)).narrowed(0, start, self.batch.counted(length))
            return piece.rearranged([*range(1, dim + 1), 0, *range(dim + 1, view.rank)])
        data = outer.read(view, Frame(scope, view.shape, {}))
        if scope is not outer.level:
            return self._whole(data).selected(0, self.number(outer.name(scope, scope.numbers)))
        self._items[node := self._input(data, is_item=True)] = data
        return self._on_level(node)

    def part_of(self, whole: View, terms: Sequence[Term], shape: Sequence[sympy.Expr]) -> View:
        own = tuple(replace(term, start=self.number(term.start)) for term in terms)
        return View(whole.storage, own, tuple(map(self.number, shape)))

    def finish(self, results: Sequence[View]) -> None:
        """The body makes its checks again when the states are known, so the step needs none."""
        with self.inside():
            data = [self.batch.read(view, Frame(self.level, view.shape, {})) for view in results]
        self._end.args = ([*map(self._emitter.node, data)],)
        self._graph.eliminate_dead_code(lambda node: node.op != "call_function")
        for op in (node.target for node in self._graph.nodes if isinstance(node.target, OpOverload)):
            if torch.Tag.nondeterministic_seeded in op.tags:
                raise Declined(
                    "random numbers that need the state, or decide an exit, are drawn step by step",
                    "draw them beforehand",
                )
        for name, _ in self.batch.by_row.values():
            raise Declined(f"the next step depends on {name}, which has no batching rule", "give it one")

    def work(self) -> sympy.Expr:
        """About how many elements one step computes."""
        calls = (node for node in self._graph.nodes if isinstance(node.target, OpOverload) and not node.target.is_view)
        sizes = (
            expression(fake(node).numel() * (fake(node.args[0]).shape[-1] if node.target in _PRODUCTS else 1))
            for node in calls
            if isinstance(fake(node), Tensor)
        )
        total = sum(sizes, sympy.Integer(0))
        return total.xreplace(dict.fromkeys(free_unbacked_symbols(total), sympy.Integer(1)))

    def run(self, sequences: Level, firsts: Sequence[Tensor], stops: bool) -> list[Tensor]:
        """The histories after all steps. Those under one element of `sequences` run in order."""
        level = self._outer.level
        assert level.parent is not None
        learning = self._differentiable()
        items, shared = (
            {node: data if node in learning else data.detach() for node, data in each.items() if node.users}
            for each in (self._items, self._shared)
        )
        reads = [number for number, _ in self._states.values()]
        code = Recurrence.of(self._graph, [*self._sizes, *self._states, *items, *shared], reads, stops)
        sources, lengths = (
            [each for _, each in self._states.values()],
            level.parent.reduce(level.lengths, sequences, "sum"),
        )
        return recur(
            code.text(), lengths, firsts, sources, [*items.values()], [*shared.values()], [*self._sizes.values()]
        )

    def _differentiable(self) -> set[fx.Node]:
        """The nodes that a gradient can reach. Autograd would give the others one of zeros, where eager gives none."""
        found = {self._end}
        for node in reversed(self._graph.nodes):
            if node in found and node.target is not torch.ops.aten.detach.default:
                found.update(
                    each for each in node.all_input_nodes if any(map(Tensor.is_floating_point, tensors_in(fake(each))))
                )
        return found

    def _size(self, expr: sympy.Basic) -> sympy.Basic:
        for symbol in sorted(expr.free_symbols, key=str):
            if not self._emitter.editor.sizes.has(symbol):
                self._sizes[self._emitter.input(self._outer.number(symbol))] = self._outer.number(symbol)
        return expr

    def _input(self, data: Tensor, is_item: bool) -> fx.Node:
        shape = [self._count, *data.shape[1:]] if is_item else list(data.shape)
        for size in data.shape[is_item:]:
            self._size(expression(size))
        with faking(self._outer.graph):
            return self._emitter.input(torch.empty(shape, dtype=data.dtype, device=data.device))

    def _on_level(self, node: fx.Node) -> View:
        return self.batch.wrap(self._emitter.tensor(node), Frame(self.level, (), {}))

    def _whole(self, data: Tensor) -> View:
        self._shared[node := self._input(data, is_item=False)] = data
        with self.inside():
            return self.batch.shared(self._emitter.tensor(node))
