"""The one way round Inductor: a plain Python function that makes some calls itself, and has the rest compiled.

FX's `split_module` does not serve. It enters a mode again in each part, where these must be compiled in the mode that
they run in, and it needs a node for every symbol.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from jagfuse.ir.compat.graphs import inherit_sources
from jagfuse.ir.compat.operators import OpOverload
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.effects import is_stock, name_of, storages, written
from jagfuse.ir.modes import is_check
from jagfuse.ir.symbols import SYMBOLIC, expression, fake
from jagfuse.kernels import launches
from jagfuse.lowering.bypass.plain import as_plain_function

# To bind each of many inputs to a name, list them and clear the names takes a fifth as long as a lookup in each.
MAX_NAMED_INPUTS = 64

CompileRest = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


class Parts:
    """Takes the nodes of `module` in order: `add` puts one in the current part, `keep` ends the part before it."""

    def __init__(self, module: fx.GraphModule, example_inputs: Sequence[Any], compile_rest: CompileRest) -> None:
        self._module, self._compile = module, compile_rest
        self._outer = fx.Graph()
        placeholders = module.graph.find_nodes(op="placeholder")
        self._examples = dict(zip(placeholders, example_inputs, strict=True))
        self._values = {node: self._outer.placeholder(node.name) for node in placeholders}
        self._pending: dict[fx.Node, None] = {}
        self._symbols: dict[Any, fx.Node] = {}
        self._remade: set[fx.Node] = set()
        for node in module.graph.nodes:
            value = fake(node)
            binds = isinstance(value, torch.SymInt) and (symbol := expression(value)).is_Symbol
            if binds and self._symbols.setdefault(symbol, node) is node:
                continue
            if node.op == "get_attr" or _is_derived(node):
                self._remade.add(node)

    def add(self, node: fx.Node) -> None:
        self._pending[node] = None

    def keep(self, node: fx.Node, target: Callable[..., Any] | None = None, args: tuple[Any, ...] = ()) -> None:
        """Copies `node` into the joining function, as a call of `target` on `args` if those are given."""
        self._end_part()
        if target is None:
            self._values[node] = self._outer.node_copy(node, self._outside)
        else:
            self._values[node] = self._outer.call_function(_named(target), fx.node.map_arg(args, self._outside))

    def finish(self) -> Callable[..., Any]:
        if len(self._examples) > MAX_NAMED_INPUTS:
            _take_inputs_as_one(self._outer)
        return as_plain_function(fx.GraphModule(self._module, self._outer))

    def _outside(self, node: fx.Node) -> fx.Node:
        if node not in self._values:
            self._values[node] = self._outer.node_copy(node, self._outside)
        return self._values[node]

    def _end_part(self) -> None:
        part, self._pending = self._pending, {}
        nodes = [node for node in part if node not in self._remade]
        work = [node for node in nodes if not _is_free(node)]
        # One ordinary op has nothing to be fused with, and a compiled call costs more than a few views.
        if len(work) > 1 or any(not is_stock(node) or isinstance(node.target, OpOverload) for node in work):
            self._compile_part(nodes)
            return
        for node in nodes:
            self._outside(node)

    def _compile_part(self, nodes: Sequence[fx.Node]) -> None:
        graph, inner, inputs = fx.Graph(), dict[fx.Node, fx.Node](), dict[fx.Node, fx.Node]()
        start, own = graph.create_node("call_function", tuple), set(nodes)

        def inside(node: fx.Node) -> fx.Node:
            if node in inner:
                return inner[node]
            if node in own or node in self._remade:
                inner[node] = graph.node_copy(node, inside)
                return inner[node]
            # A size such as `s0 - 1` means something only beside the input that gives `s0`.
            for symbol in sorted(_free_symbols(node), key=str):
                if (source := self._symbols.get(symbol, node)) is not node and source in self._values:
                    inside(source)
            with graph.inserting_before(start):
                inner[node] = inputs[node] = graph.placeholder(node.name)
            inner[node].meta = {key: value for key, value in node.meta.items() if key != "unbacked_bindings"}
            return inner[node]

        for node in nodes:
            inside(node)
        # Inductor repeats each assert about a size that is made from data, and needs the other sizes in it.
        for symbol in sorted(_bounds_of(list(inner)) & self._symbols.keys(), key=str):
            if self._symbols[symbol] in self._values:
                inside(self._symbols[symbol])
        outputs = [node for node in nodes if isinstance(fake(node), torch.SymInt) or self._is_needed_after(node, own)]
        graph.output(tuple(inner[node] for node in outputs))
        graph.erase_node(start)
        part = fx.GraphModule(self._module, graph)
        part.meta = dict(self._module.meta)
        inherit_sources(part, self._module, {placeholder: node for node, placeholder in inputs.items()})
        compiled = self._compile(part, [self._examples.get(node, fake(node)) for node in inputs])
        call = self._outer.call_function(_named(compiled), tuple(self._outside(node) for node in inputs))
        for position, node in enumerate(outputs):
            self._values[node] = self._outer.call_function(operator.getitem, (call, position))

    def _is_needed_after(self, node: fx.Node, own: set[fx.Node]) -> bool:
        return any(self._is_needed_after(user, own) if user in self._remade else user not in own for user in node.users)


def _take_inputs_as_one(graph: fx.Graph) -> None:
    """Makes the function take `*inputs`. A list that holds only inputs is then picked from those in one call."""
    places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
    with graph.inserting_before(None):
        inputs = graph.placeholder("*inputs")

    def picked(value: Any) -> Any:
        if (
            isinstance(value, list)
            and len(value) > 1
            and all(isinstance(each, fx.Node) and each in places for each in value)
        ):
            return graph.call_function(_named(operator.itemgetter(*map(places.get, value))), (inputs,))
        return fx.map_arg(
            value,
            lambda each: graph.call_function(operator.getitem, (inputs, places[each])) if each in places else each,
        )

    for node in [node for node in graph.nodes if not places.keys().isdisjoint(node.all_input_nodes)]:
        with graph.inserting_before(node):
            is_ours = getattr(node.target, "__module__", None) == __name__
            node.args = tuple(map(picked, node.args)) if is_ours else picked(node.args)
            node.kwargs = picked(node.kwargs)
    for node in places:
        graph.erase_node(node)


def _is_derived(node: fx.Node) -> bool:
    """A size or other scalar that costs nothing to work out again, in each part that uses it."""
    value = fake(node)
    if not node.op.startswith("call_") or not is_stock(node) or node.meta.get("unbacked_bindings"):
        return False
    if node.target is getattr and not isinstance(value, Tensor):
        return True
    return isinstance(value, (*SYMBOLIC, torch.Size, int, float)) or name_of(node) in ("size", "stride")


def _is_free(node: fx.Node) -> bool:
    """A view, or a cast to the type that a tensor has already."""
    if not is_stock(node) or written(node):
        return False
    memory = storages(node)
    return is_check(node) or (bool(memory) and any(memory <= storages(source) for source in node.all_input_nodes))


def _free_symbols(node: fx.Node) -> Any:
    value = fake(node)
    return free_symbols(value) if isinstance(value, (Tensor, *SYMBOLIC)) else ()


def _bounds_of(nodes: Sequence[fx.Node]) -> set[Any]:
    """The sizes that run-time asserts relate to the data-dependent ones in `nodes`."""
    values = [value for node in nodes for value in tree_leaves(fake(node)) if isinstance(value, (Tensor, *SYMBOLIC))]
    sizes: list[Any] = [size for value in values for size in (value.shape if isinstance(value, Tensor) else [value])]
    return {
        symbol
        for size in sizes
        for unbacked in free_unbacked_symbols(size)
        for check in size.node.shape_env.deferred_runtime_asserts.get(unbacked, ())
        for symbol in check.expr.free_symbols - set(free_unbacked_symbols(check.expr))
    }


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX spells a call's target by its module and name, which a method or a compiled graph does not have."""
    if getattr(function, "__module__", None) == launches.__name__:
        return function

    def call(*args: Any) -> Any:
        return function(*args)

    return call
