"""The integers that a graph reads from tensors, and what it computes from them before any real work."""

from collections.abc import Collection, Container

import torch
from torch import Tensor, fx

from jagfuse.ir.calls import Forms, call_of, match
from jagfuse.ir.effects import has_changed
from jagfuse.ir.modes import is_check
from jagfuse.ir.symbols import fake
from jagfuse.passes.shared.forms import CREATION, ITEM
from jagfuse.passes.shared.nodes import is_scalar, is_view

aten = torch.ops.aten

_ON_COUNTS: Forms = {
    aten.full: f"size fill_value {CREATION}",
    aten.cat: "tensors dim",
    aten.to.dtype: "self dtype",
    aten.cumsum: "self dim dtype",
}
_ADDRESSES = (aten.sym_stride, aten.sym_storage_offset)


def is_assert(node: fx.Node) -> bool:
    """Whether it is a check on numbers."""
    return is_check(node) and all(map(is_scalar, node.all_input_nodes))


def asks_for_an_address(node: fx.Node) -> bool:
    """Whether it reads a stride or an offset, as torch does to check its own record of a view."""
    return call_of(node).family in _ADDRESSES or node.target in ("stride", "storage_offset")


def sized_by_scalars(graph: fx.Graph) -> dict[fx.Node, None]:
    """The integers read from tensors, and the numbers, asserts, views and integer tensors that come of them."""
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        value = fake(node)
        if item := match(node, ITEM):
            if isinstance(value, torch.SymInt) and not has_changed(item["self"]):
                found[node] = None
        elif any(source in found for source in node.all_input_nodes) and call_of(node).steps is not None:
            is_counts = isinstance(value, Tensor) and value.dtype == torch.int64 and match(node, _ON_COUNTS)
            is_steady = is_counts and not any(map(has_changed, (node, *node.all_input_nodes)))
            if is_scalar(node) or is_assert(node) or is_view(node) or is_steady:
                found[node] = None
    return found


def unneeded(movable: Collection[fx.Node], checked: Container[fx.Node]) -> list[fx.Node]:
    """The nodes that only the asserts in `checked` use, which something else makes again.

    Such an assert stays while the number it is about is needed.
    """
    needed: set[fx.Node] = set()
    for node in sorted(movable, reverse=True):
        is_used = any(user in needed or user not in movable for user in node.users)
        if is_used or (is_assert(node) and node not in checked):
            needed.add(node)
    for node in movable:
        sources = [source for source in node.all_input_nodes if source in movable]
        if (is_scalar(node) or is_assert(node)) and sources and needed.issuperset(sources):
            needed.add(node)
    return [node for node in movable if node not in needed]


def ancestry(node: fx.Node, among: Container[fx.Node]) -> set[fx.Node]:
    """`node`, and what it is computed from, without leaving `among`."""
    found, pending = {node}, [node]
    while pending:
        sources = [each for each in pending.pop().all_input_nodes if each in among and each not in found]
        found.update(sources)
        pending += sources
    return found
