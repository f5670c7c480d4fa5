"""Keeps the old values of an argument that forward overwrites, where backward may compute from them again."""

import torch
from torch import Tensor, fx
from torch._inductor.fx_utils import get_node_storage

from jagfuse.ir.symbols import fake
from jagfuse.lowering.regions import is_backward

aten = torch.ops.aten

_SIZE_READERS = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


class CannotSnapshot(Exception):
    """The graph addresses the memory around an argument, which a copy would lack."""


@torch.library.custom_op("jagfuse::snapshot", mutates_args=())
def _snapshot(tensor: Tensor) -> Tensor:
    """Inductor would remove a `clone`, and backward would be handed the argument itself."""
    return _allocate(tensor).copy_(tensor)


@_snapshot.register_fake
def _allocate(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def snapshot_overwritten(graph: fx.Graph) -> None:
    needed, inputs = _behind_backward(graph), graph.find_nodes(op="placeholder")
    for argument in _overwritten(graph):
        readers = [user for user in argument.users if user in needed and not _writes(user, argument)]
        if not readers:
            continue
        for view in graph.find_nodes(op="call_function", target=aten.as_strided.default):
            if view in needed and get_node_storage(view) == get_node_storage(argument):
                raise CannotSnapshot("a gradient depends on `as_strided` of an argument that is overwritten")
        with graph.inserting_after(inputs[-1]), fake(argument).fake_mode:
            copy = graph.call_function(torch.ops.jagfuse.snapshot.default, (argument,))
            copy.meta["val"] = _allocate(fake(argument))
        for reader in readers:
            reader.replace_input_with(argument, copy)


def _behind_backward(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that backward holds, and those whose elements it depends on."""
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        reads_elements = node.op == "call_function" and node.target not in _SIZE_READERS
        if reads_elements and (is_backward(node) or not needed.isdisjoint(node.users)):
            needed.add(node)
    return needed


def _overwritten(graph: fx.Graph) -> list[fx.Node]:
    """AOT Autograd writes some arguments within the graph, and returns the new values of the others."""
    returned = {getattr(output, "mutated_input", None) for output in graph.output_node().meta.get("desc", ())} - {None}
    return [
        argument
        for argument in graph.find_nodes(op="placeholder")
        if argument.meta.get("desc") in returned or any(_writes(user, argument) for user in argument.users)
    ]


def _writes(node: fx.Node, argument: fx.Node) -> bool:
    return node.target is aten.copy_.default and node.args[0] is argument
