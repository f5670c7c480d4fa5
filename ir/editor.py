"""The one way to add nodes to a graph. Each gets a fake value and a source line, and runs in the mode of its place."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.ir.compat.dispatch import enable_python_dispatcher
from jagfuse.ir.symbols import Sizes, expression, fake, fake_mode_of

_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "partitioner_tag")
_VALUE_KEYS = ("example_value", "val")  # Dynamo's, and that of an ATen trace.
_COMPUTED: Any = object()


def value_key(graph: fx.Graph) -> str:
    """Where the nodes of `graph` keep their fake values."""
    return next((key for node in graph.nodes for key in _VALUE_KEYS if key in node.meta), "val")


def set_fake(node: fx.Node, value: Any) -> None:
    node.meta[next((key for key in _VALUE_KEYS if key in node.meta), None) or value_key(node.graph)] = value


class Editor:
    """Adds nodes ahead of `place`. They come from the same line as `like`, which is `place` unless it is given."""

    def __init__(self, place: fx.Node, like: fx.Node | None = None) -> None:
        self.graph, self._key = place.graph, value_key(place.graph)
        self.created: list[fx.Node] = []
        self.sizes = Sizes(self._add_size)
        """Makes the node for a size, from the nodes that it has been shown."""
        self.move(place, like)

    @classmethod
    def after(cls, node: fx.Node) -> "Editor":
        """An editor at the earliest place where the value of `node` can be used."""
        last = node.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
        return cls(last.next, node)

    def move(self, place: fx.Node, like: fx.Node | None = None) -> "Editor":
        self.place, self._like = place, like or place
        return self

    def add(self, op: str, target: Any, args: Iterable[Any], kwargs: Mapping[str, Any], value: Any) -> fx.Node:
        with self.graph.inserting_before(self.place):
            node = self.graph.create_node(op, target, tuple(args), dict(kwargs))
        node.meta = {key: self._like.meta[key] for key in _ORIGIN if key in self._like.meta} | {self._key: value}
        self.created.append(node)
        return node

    def call(self, target: Any, *args: Any, value: Any = _COMPUTED, **kwargs: Any) -> fx.Node:
        """`target` is a function, or the name of a method. The fake value is computed, unless it is given."""
        if value is _COMPUTED:
            operands: Any = fx.map_arg(args, fake)
            # The code after a call in Dynamo's graph may ask whether its result requires a gradient.
            gradients = torch.set_grad_enabled(self._key != "val" or torch.is_grad_enabled())
            # Without the Python dispatcher, some operators would fix a symbolic size.
            with gradients, fake_mode_of(self.graph.nodes), enable_python_dispatcher():
                value = target(*operands, **kwargs)
        return self.add("call_method" if isinstance(target, str) else "call_function", target, args, kwargs, value)

    def parts(self, node: fx.Node) -> list[fx.Node]:
        """A node for each result of `node`."""
        return [self.call(operator.getitem, node, place, value=value) for place, value in enumerate(fake(node))]

    def shape(self, sizes: Sequence[Any]) -> list[Any]:
        return [self.sizes.node(expression(size)) for size in sizes]

    def learn_earlier_sizes(self) -> None:
        for node in self.graph.nodes:
            if node is self.place:
                return
            self.sizes.learn(node)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block raises, every node that was made is removed again. Nothing else may be using them yet."""
        try:
            yield
        except BaseException:
            while self.created:
                self.graph.erase_node(self.created.pop())
            raise

    def _add_size(self, function: Any, args: Sequence[Any], value: Any) -> fx.Node:
        """A size belongs to no line, and both forward and backward may use it."""
        node = self.call(function, *args, value=value)
        node.meta = {self._key: value}
        return node


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erases each of `nodes` that nothing uses, or only others of them that are erased."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)
