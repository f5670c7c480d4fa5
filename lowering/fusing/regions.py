"""Finds the part of an ATen graph that row kernels compute.

It starts at the jagged ops, and spreads through every supported op that keeps rows on the first dimension.
"""

import math
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from jagfuse.ir.jagged import is_ours, ops
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.symbols import fake, is_one, same
from jagfuse.lowering.fusing import inline, ties

aten = torch.ops.aten

# A dense row with more elements than this is left to Inductor, which can spread one row over many threads.
MAX_DENSE_ROW = 16384
# A longer chain of ops is cut into two kernels. This bounds recursion and the time to compile one.
MAX_DEPTH = 64

# These write many places for one element of their input, so nothing can be pulled through them.
STATEMENTS = (ops.put.default, ops.require.default, ops.scan.default, aten.cat.default)
_IN_ORDER = (*inline.CONTIGUOUS_VIEWS, aten.alias.default, aten.clone.default)
_LENGTHS_ARGUMENT: dict[Any, int] = {
    ops.positions.default: 0,
    ops.broadcast.default: 1,
    ops.reduce.default: 1,
    ops.scan.default: 1,
    ops.transposed.default: 1,
}


def lengths_of(node: fx.Node) -> Any:
    position = _LENGTHS_ARGUMENT.get(node.target)
    return None if position is None else node.args[position]


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


class Region:
    def __init__(self, graph: fx.Graph) -> None:
        self.layouts: dict[fx.Node, fx.Node | None] = {}
        """The region's nodes. For those that hold items, the `lengths` that cut them into rows."""
        self.cuts: set[fx.Node] = set()
        """Nodes that are always stored, and read from memory."""
        self.absorbed: set[fx.Node] = set()
        """Ordinary nodes that feed it, and are cheaper to compute there than to store."""
        self.anchors: set[fx.Node] = set()
        """The nodes that are computed by one kernel only: reductions, and what is stored anyway."""

        depths: dict[fx.Node, int] = {}
        for node in graph.nodes:
            self._spread(node)
            if inline.supported(node):
                depths[node] = 1 + max((depths.get(source, 0) for source in node.all_input_nodes), default=0)
                if depths[node] > MAX_DEPTH and node.target not in inline.VIEWS:
                    self.cuts.add(node)
                    del depths[node]

        escaping: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if any(self._is_outside(user) or (user in escaping and not self.is_stored(user)) for user in node.users):
                escaping.add(node)
            if node not in self.layouts:
                reduces_region = node.target in inline.DENSE_REDUCTIONS and node.args[0] in self.layouts
                if inline.supported(node) and _is_cheap(node, node not in escaping) and not reduces_region:
                    self.absorbed.add(node)
            elif node.target is ops.reduce.default or (node in escaping and self._is_costly(node)):
                self.anchors.add(node)

        for node in ties.compared_with_their_extreme(graph, lambda node: node in self.layouts or node in self.absorbed):
            self.cuts.add(node)
            if node not in self.layouts and not is_backward(node):  # Or Inductor might compute it again for backward.
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

        self.rearrangements = {node: views for node in self.layouts if (views := self._rearrangement(node))}
        """For a node that is only needed as a transposed copy: the views that lead to that, and the copy."""
        self._copies = {views[-1] for views in self.rearrangements.values()}

    def _rearrangement(self, node: fx.Node) -> list[fx.Node]:
        if not self.is_stored(node) or self.layouts[node] or node.target in STATEMENTS:
            return []
        views: list[fx.Node] = []
        is_transposed = False
        while len(node.users) == 1 and (node := next(iter(node.users))).target in inline.REARRANGING:
            views.append(node)
            if node.target is aten.clone.default and is_transposed:
                return views if fake(node).is_contiguous() else []
            is_transposed |= node.target is aten.permute.default
        return []

    def stored_as(self, node: fx.Node) -> fx.Node:
        """The node whose value a kernel writes when it makes `node`."""
        return self.rearrangements.get(node, [node])[-1]

    def returned_as(self, node: fx.Node) -> fx.Node:
        """A result that is only reshaped and returned is allocated in its last shape, which saves making a view."""
        last = stored = self.stored_as(node)
        while len(last.users) == 1 and (user := next(iter(last.users))).target in _IN_ORDER:
            last = user
        is_returned = [user.op for user in last.users] == ["output"]
        return last if is_returned and node.target is not ops.put.default else stored

    def is_stored(self, node: fx.Node) -> bool:
        """Whether a kernel makes `node` when something needs it in memory. Views and copies need none."""
        passive = node.target in inline.VIEWS or node.target in (ops.rows.default, ops.starts.default)
        return node in self.layouts and not passive

    def can_inline(self, node: fx.Node, index: inline.Index) -> bool:
        if node in self.cuts or node.target in STATEMENTS or node in self._copies:
            return False
        if node in self.layouts:
            lengths = self.layouts[node]
            return lengths is None or inline.parent_of(index[0], lengths) is not None
        if node not in self.absorbed:
            return False
        if node.target in inline.DENSE_REDUCTIONS:  # Anywhere else, each sum would be taken many times.
            return all(place.op in ("row", "const") for place in index)
        if node.target in inline.RESHAPES and not only_moves_ones(node):
            return node.args[0] in self.layouts or node.args[0] in self.absorbed
        varies = any(axis.op == "row" for place in index for axis in place.axes)
        return varies or node.target in inline.VIEWS or not fake(node).is_floating_point()

    def driver(self, node: fx.Node) -> fx.Node:
        """The node whose first dimension the statement that makes `node` runs over."""
        if node.target is ops.put.default:
            operands: Any = [*node.args[1], node.args[2]]  # type: ignore[misc]
            return next((operand for operand in operands if self.layouts.get(operand)), operands[0])
        return node.all_input_nodes[0] if node.target is ops.require.default else node

    def _is_outside(self, user: fx.Node) -> bool:
        return user not in self.layouts and user not in self.absorbed

    def _is_costly(self, node: fx.Node) -> bool:
        return self.is_stored(node) and fake(node).is_floating_point()

    def _spread(self, node: fx.Node) -> None:
        if is_ours(node.target):
            if not _is_fusable(node):
                return
            if node.target in (ops.broadcast.default, ops.positions.default, ops.scan.default, ops.transposed.default):
                self.layouts[node] = lengths_of(node)
            elif node.target is ops.take.default:
                self.layouts[node] = self._layout_among(node.args[1])
            elif node.target in (ops.reduce.default, ops.starts.default, ops.rows.default):
                self.layouts[node] = self.layouts.get(lengths_of(node) or node.all_input_nodes[0])
            else:
                self.layouts[node] = None
        elif inline.supported(node) or _is_side_by_side(node):
            carriers = [source for source in node.all_input_nodes if self._carries_rows(source, node)]
            if carriers:
                self.layouts[node] = self._layout_among(carriers)

    def _layout_among(self, nodes: Any) -> fx.Node | None:
        return next(filter(None, map(self.layouts.get, nodes)), None)

    def _carries_rows(self, source: fx.Node, node: fx.Node) -> bool:
        """Whether row `r` of `node` is made from row `r` of `source`, which is in the region."""
        if source not in self.layouts or source.target in (ops.put.default, ops.require.default, aten.cat.default):
            return False
        before, after = fake(source), fake(node)
        if not (after.dim() and same(before.shape[0], after.shape[0])):
            return False
        if node.target in inline.DENSE_REDUCTIONS:
            return 0 not in inline.reduced_dims(node)
        if node.target in (aten.permute.default, aten.select.int):
            dims: Any = node.args[1]
            return dims[0] % before.dim() == 0 if node.target is aten.permute.default else dims % before.dim() != 0
        is_reshape = node.target in inline.VIEWS and node.target is not aten.expand.default
        return is_reshape or before.dim() == after.dim()


def _is_fusable(node: fx.Node) -> bool:
    if node.target not in inline.RULES and node.target not in STATEMENTS:
        return False
    tensors = [fake(source) for source in node.all_input_nodes if isinstance(fake(source), torch.Tensor)]
    if not all(inline.is_dense(tensor) and tensor.device == tensors[0].device for tensor in tensors):
        return False
    if node.target is ops.rows.default:
        hints = (getattr(getattr(extent, "node", None), "hint", extent) for extent in tensors[0].shape[1:])
        return math.prod(hint or 1 for hint in hints) <= MAX_DENSE_ROW
    if node.target is ops.put.default and node.args[3]:
        # A GPU adds with atomics: those exist for words only, and their order varies.
        dtype = tensors[0].dtype
        ordered = tensors[0].is_cpu or not torch.are_deterministic_algorithms_enabled()
        return ordered and dtype == accumulator(dtype) and dtype.itemsize >= 4
    return tensors[0].dim() > 0


def _is_side_by_side(node: fx.Node) -> bool:
    if node.target is not aten.cat.default or len(node.args) < 2 or not inline.is_dense(result := fake(node)):
        return False
    pieces = map(fake, node.all_input_nodes)
    return node.args[1] not in (0, -result.dim()) and all(piece.dim() == result.dim() for piece in pieces)


def _is_cheap(node: fx.Node, only_feeds_region: bool) -> bool:
    if node.target in inline.DENSE_REDUCTIONS:  # Lengths are summed where they are used, to save a call.
        return only_feeds_region and fake(node.args[0]).dtype in (torch.int32, torch.int64)
    return node.target in inline.VIEWS or only_feeds_region or not fake(node).is_floating_point()


def only_moves_ones(node: fx.Node) -> bool:
    before, after = ([extent for extent in fake(each).shape if not is_one(extent)] for each in (node.args[0], node))
    return len(before) == len(after) and all(map(same, before, after))
