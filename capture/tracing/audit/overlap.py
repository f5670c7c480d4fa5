"""Whether the tensors that different iterations of a loop collect are known to share no memory."""

from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.capture.tracing.audit.copies import Copies
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.effects import name_of
from jagfuse.ir.symbols import expression, fake, is_one, memory


def is_own(item: fx.Node, loop: fx.Node, earlier: set[Any], copies: Copies) -> bool:
    """Whether `item` is made in the iteration of `loop`, or is a part of a tensor that the index picks.

    `earlier` are the symbols that there were before the loop.
    """
    if item < loop or (item.target is row_loop.carried and item.args[0] is loop):
        return False
    if any(_differs_by_row(index, loop, earlier) for index in _indices(item)):
        return not overlaps_itself(item.all_input_nodes[0])
    return all(is_own(source, loop, earlier, copies) for source in _aliased(item, copies))


def slice_behind(item: fx.Node, loop: fx.Node) -> slice | None:
    """The bounds of the slice that the loop takes of an earlier tensor, if `item` is a view of that."""
    while item > loop and (sources := _aliased(item, Copies())):
        if item.target is body_ops.subscript and sources[0] < loop and not overlaps_itself(sources[0]):
            slices = [key for key in tree_leaves(item.args[1]) if isinstance(key, slice)]
            bounded = [key for key in slices if isinstance(key.start, fx.Node) and isinstance(key.stop, fx.Node)]
            return next(iter(bounded), None)
        item = sources[0]
    return None


def overlaps_itself(node: fx.Node) -> bool:
    if name_of(node) in ("unfold", "as_strided") or any(expression(stride) == 0 for stride in fake(node).stride()):
        return True
    return any(map(overlaps_itself, _aliased(node, Copies())))


def _aliased(node: fx.Node, copies: Copies) -> list[fx.Node]:
    """The inputs of `node` whose memory it has in eager."""
    tensors = [each for each in node.all_input_nodes if isinstance(fake(each), Tensor)]
    if views := [each for each in tensors if memory(fake(each)) == memory(fake(node))]:
        return views
    return [each for each in tensors if memory(fake(each)) in map(memory, copies.sources(fake(node)))]


def _indices(node: fx.Node) -> list[Any]:
    """The integers by which `node` picks one slice, or one piece, of its first argument."""
    if node.target is row_loop.piece:
        return [node.args[3]]
    if node.target is not body_ops.subscript and name_of(node) != "select":
        return []
    keys = tree_leaves(node.args[1:])
    singles = [
        key.start
        for key in keys
        if isinstance(key, slice) and None not in (key.start, key.stop) and is_one(fake(key.stop) - fake(key.start))
    ]
    return [key for key in keys if isinstance(key, fx.Node) and row_loop.kind_of(fake(key)) is int] + singles


def _differs_by_row(index: Any, loop: fx.Node, earlier: set[Any]) -> bool:
    place, row = expression(fake(index)), expression(fake(loop))
    slope = place.coeff(row)
    return bool(slope.is_Integer and slope) and earlier.issuperset(free_unbacked_symbols(place - slope * row))
