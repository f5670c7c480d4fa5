"""Reads what the graph around a recurrence gives it. What is quick to compute is inlined, and so is never stored."""

import torch
from torch import fx

from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake
from jagfuse.lowering.fusing import inline
from jagfuse.lowering.fusing.inline import Index, Inliner
from jagfuse.lowering.fusing.recurrences.sequences import Sequences
from jagfuse.lowering.fusing.regions import Region, only_moves_ones
from jagfuse.lowering.program import Expr

aten = torch.ops.aten

_QUICK = (
    *(aten.add, aten.sub, aten.mul, aten.neg, aten.where, torch.ops.prims.convert_element_type),
    *(ops.take, ops.rows, ops.broadcast),
)


class Operands(Inliner):
    def __init__(self, region: Region, lengths: fx.Node, sequences: Sequences) -> None:
        super().__init__(self._is_inlined, region.layouts, {}, False)
        self._region, self._lengths_of_sequences, self._sequences = region, lengths, sequences

    def _is_inlined(self, node: fx.Node, index: Index) -> bool:
        if not inline.supported(node) or node in self._region.cuts or node is self._lengths_of_sequences:
            return False
        if (lengths := self.layouts.get(node)) and inline.parent_of(index[0], lengths) is None:
            return False
        if node.target in inline.VIEWS:
            return node.target not in inline.RESHAPES or only_moves_ones(node)
        if node.target in (ops.reduce.default, ops.transposed.default, *inline.DENSE_REDUCTIONS):
            return False
        return not fake(node).is_floating_point() or (bool(lengths) and node.target.overloadpacket in _QUICK)  # type: ignore[union-attr]

    def load(self, node: fx.Node, index: Index) -> Expr:
        if index == (self._sequences.number,):
            if node is self._lengths_of_sequences:
                return self._sequences.length
            if node.target is ops.starts.default and node.args[0] is self._lengths_of_sequences:
                return self._sequences.start
        return super().load(node, index)
