"""Keeps what forward read of an argument, where backward computes from it again and it may have changed since.

Forward itself overwrites some arguments. Offsets and the like are Python numbers in eager, so the caller is free to
refill their tensor before backward, which autograd does not see if it happens through NumPy.
"""

import torch
from torch import Tensor, fx

from jagfuse.ir.editor import Editor
from jagfuse.ir.jagged import is_ours, ops
from jagfuse.ir.symbols import fake, is_one, memory
from jagfuse.lowering.fusing.regions import is_backward

aten = torch.ops.aten

_SIZE_READERS = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


class CannotSnapshot(Exception):
    """The graph addresses the memory around an argument, which a copy would lack."""


def _snapshot(tensor: Tensor) -> Tensor:
    """Inductor would remove a `clone`, and backward would be handed the argument itself."""
    if tensor.stride() == (1,):
        return tensor.clone()
    copy = _allocate(tensor)
    if all(tensor.stride()):
        return copy.copy_(tensor)
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    copy[once] = tensor[once]
    return copy


def _allocate(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


# The wrappers of `custom_op` would cost several times what the copy of some offsets does.
_library = torch.library.Library("jagfuse", "FRAGMENT")
_library.define("snapshot(Tensor tensor) -> Tensor")
_library.impl("snapshot", _snapshot, "CompositeExplicitAutograd")
torch.library.register_fake("jagfuse::snapshot", _allocate, lib=_library)


def snapshot_changing(graph: fx.Graph) -> None:
    if not (needed := _behind_backward(graph)):
        return
    overwritten = _overwritten(graph)
    strided = {memory(fake(view)) for view in needed if view.target is aten.as_strided.default}
    for argument in dict.fromkeys([*overwritten, *_bookkeeping(needed)]):
        readers = [user for user in argument.users if user in needed and not _writes(user, argument)]
        if not readers:
            continue
        if memory(fake(argument)) in strided:
            if argument in overwritten:
                raise CannotSnapshot("a gradient depends on `as_strided` of an argument that is overwritten")
            continue
        copy = Editor.after(argument).call(torch.ops.jagfuse.snapshot.default, argument)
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


def _bookkeeping(needed: set[fx.Node]) -> list[fx.Node]:
    """The arguments that jagged ops among `needed` take integers or flags from, or one float for each row."""

    def is_small(node: fx.Node, is_per_row: bool) -> bool:
        if not isinstance(value := fake(node), Tensor) or is_backward(node) or node.name.startswith("tangent"):
            return False
        return not value.is_floating_point() or (is_per_row and sum(not is_one(size) for size in value.shape) < 2)

    seen, pending = set(), [(node, node.target is ops.rows.default) for node in needed if is_ours(node.target)]
    while pending:
        node, is_per_row = entry = pending.pop()
        if entry not in seen:
            seen.add(entry)
            pending += [(source, is_per_row) for source in node.all_input_nodes if is_small(source, is_per_row)]
    return sorted({node for node, _ in seen if node.op == "placeholder"})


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
