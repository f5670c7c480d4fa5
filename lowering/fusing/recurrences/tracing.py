"""The step of a `jagfuse.recur` as an ATen graph, for one step of each of many sequences."""

from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from jagfuse.ir.compat.dispatch import enable_python_dispatcher
from jagfuse.ir.compat.inductor import select_decomp_table
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.compat.trees import tree_flatten, tree_unflatten
from jagfuse.ir.jagged import ops
from jagfuse.ir.recurrence import Recurrence
from jagfuse.ir.symbols import expression, fake
from jagfuse.lowering.fusing.recurrences.decompositions import DECOMPOSITIONS


class TracedStep:
    def __init__(self, node: fx.Node) -> None:
        arguments: Any = node.args
        text, self.lengths, self.firsts, sources, items, shared, sizes = arguments
        self.plan, self._written = Recurrence.parse(text), list[int]()
        self.graph = self._trace(*fx.map_arg((self.firsts, sources, items, shared, sizes), fake))

        self.steps, *rest = self.graph.find_nodes(op="placeholder")
        placeholders = iter(rest)
        self.histories = [next(placeholders) for _ in self.firsts]
        self.items = {next(placeholders): each for each in (*sources, *items)}
        """For the placeholders that have an entry for each step: the node outside that has those of all steps."""
        self.shared = {next(placeholders): each for each in shared}
        self.count = expression(fake(self.steps).shape[0])
        self.varying = self._varying()
        """The nodes that are not the same for all steps."""

        results = iter(self.graph.output_node().args[0])  # type: ignore[arg-type]
        self.updates: list[tuple[int, Any, Any]] = [(k, next(results), next(results)) for k in self._written]
        self.is_last: Any = next(results, None)

    def outside(self, size: sympy.Expr) -> sympy.Expr:
        return size.xreplace({self.count: expression(fake(self.lengths).shape[0])})

    def _trace(self, firsts: Any, sources: Any, items: Any, shared: Any, sizes: Any) -> fx.Graph:
        mode = (lengths := fake(self.lengths)).fake_mode
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), enable_python_dispatcher(), torch.no_grad():
            # A symbol of its own tells the dimension of the sequences from any that has the same size.
            check_that((count := mode.shape_env.create_unbacked_symint()) >= 2)
            histories = [self.plan.room_for(each, sizes[0]) for each in firsts]
            own = ([each.new_empty(count, *each.shape[1:]) for each in group] for group in (sources, items))
            whole = [each.new_empty(each.shape) for each in shared]
            inputs, layout = tree_flatten([lengths.new_empty(count), histories, *own, whole, sizes])
            traced = make_fx(lambda *leaves: self._advance(*tree_unflatten(leaves, layout)))(*inputs)
            traced.graph.eliminate_dead_code()
            traced.recompile()
            # Some of torch's gradients are computed in place.
            traced = make_fx(torch.func.functionalize(traced), {**select_decomp_table(), **DECOMPOSITIONS})(*inputs)
        traced.graph.eliminate_dead_code()
        return traced.graph

    def _advance(self, *inputs: Any) -> list[Tensor]:
        updates, is_last = self.plan.advance(*inputs)
        self._written = [k for k, *_ in updates]
        return [*(each for _, *tensors in updates for each in tensors), *([] if is_last is None else [is_last])]

    def _varying(self) -> set[fx.Node]:
        found, symbols = {self.steps, *self.histories, *self.items}, {self.count}
        for node in self.graph.nodes:
            reads_one = not found.isdisjoint(node.all_input_nodes)
            if isinstance(fake(node), torch.SymInt):
                own = expression(fake(node)).free_symbols
                symbols |= own if reads_one and node.target is ops.total.default else set()
                reads_one = not symbols.isdisjoint(own)
            found.update([node] if reads_one else [])
        return found
