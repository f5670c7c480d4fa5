"""Small tools for reading and editing a torch-level graph while keeping its fake values right."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from jagfuse.ir.calls import match
from jagfuse.ir.symbols import Sizes, expression, fake
from jagfuse.passes.shared.forms import ITEM, reads_only_shape
from jagfuse.passes.shared.nodes import value_key

_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack")


def same_sizes(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Adds no guard: sizes that merely happen to agree in this call are not the same."""
    return len(left) == len(right) and statically_known_true(sym_eq(tuple(left), tuple(right)))


def only_user(node: fx.Node) -> fx.Node | None:
    """The one node that reads the values of `node`."""
    users = [user for user in node.users if not reads_only_shape(user, node)]
    return users[0] if len(users) == 1 else None


def emit(like: fx.Node, target: Callable[..., Any], *args: Any, value: Any = None, **kwargs: Any) -> fx.Node:
    """A call at the graph's insertion point, with the source line of `like`. Its value is computed unless given."""
    node = like.graph.call_function(target, args, kwargs)
    if value is None:
        with fake(like).fake_mode, torch.enable_grad():
            value = target(*fx.node.map_arg(args, fake), **kwargs)
    node.meta = {key: like.meta[key] for key in _ORIGIN if key in like.meta}
    node.meta[value_key(like)] = value
    return node


def emit_items(node: fx.Node) -> list[fx.Node]:
    return [emit(node, operator.getitem, node, k, value=value) for k, value in enumerate(fake(node))]


def sizes_from(nodes: Iterable[fx.Node], like: fx.Node) -> Callable[[Sequence[Any]], list[Any]]:
    """A function that emits the nodes for a shape, reading its symbols from `nodes`."""
    sizes = Sizes(like.graph, value_key(like))
    for node in nodes:
        sizes.learn(node)
    return lambda shape: [sizes.node(expression(size)) for size in shape]


def stand_in(like: Tensor, shape: Sequence[Any], dtype: torch.dtype, requires_grad: bool) -> Tensor:
    """A contiguous fake tensor that, like any result, is not a leaf."""
    with like.fake_mode, torch.enable_grad():  # type: ignore[attr-defined]
        return torch.empty(shape, dtype=dtype, device=like.device, requires_grad=requires_grad).clone()


def erase(nodes: Iterable[fx.Node]) -> None:
    """Erases `nodes`, given in graph order, and the scalar settings that only they read."""
    for node in reversed(list(nodes)):
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for source in inputs:
            if not source.users and isinstance(fake(source), torch.SymFloat) and match(source, ITEM):
                node.graph.erase_node(source)
