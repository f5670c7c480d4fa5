"""Builds the program of a recurrence.

A step is inlined as far as it can be. What must lie in memory, such as a sum that another sum reads, goes into a
*temporary*, which has an entry for each sequence. A later stage of the same step loads it.
"""

import itertools
from collections import defaultdict
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from jagfuse.ir.editor import Editor
from jagfuse.ir.jagged import ops
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.symbols import expression, fake, is_one
from jagfuse.lowering.fusing import inline, pointwise
from jagfuse.lowering.fusing.inline import Index, Inliner
from jagfuse.lowering.fusing.recurrences.operands import Operands
from jagfuse.lowering.fusing.recurrences.sequences import apart, in_groups
from jagfuse.lowering.fusing.recurrences.tracing import TracedStep
from jagfuse.lowering.fusing.regions import Region
from jagfuse.lowering.fusing.statements import result_buffer
from jagfuse.lowering.program import (
    ONE,
    ZERO,
    Buffer,
    Expr,
    Output,
    Program,
    Steps,
    Store,
    add,
    cast,
    const,
    make,
    multiply,
    walk,
)

aten = torch.ops.aten

_STATEMENTS = (ops.put.default, aten.cat.default, aten.slice_scatter.default, aten.select_scatter.default)
_REDUCTIONS = (ops.reduce.default, *inline.DENSE_REDUCTIONS)
_NOWHERE = make("size", attr=sympy.Dummy("nowhere"))
"""Where the items within a step start. They lie in no memory, so a kernel that would need this cannot be made."""


class NoKernel(Exception):
    """Says what a step does that a kernel cannot."""


class StepBuilder(Inliner):
    def __init__(self, step: TracedStep, outside: Region, edit: Editor, target: str) -> None:
        """`edit` adds to the graph outside what is the same in every step."""
        region = Region(step.graph)
        super().__init__(self._is_inlined, region.layouts, {}, False)
        self._step, self._edit = step, edit
        has_weights = any(_multiplies_by_a_weight(node, step.varying) for node in step.varying)
        self._sequences = (in_groups if has_weights and not step.plan.stops else apart)(step.lengths, edit, target)
        self._operands = Operands(outside, step.lengths, self._sequences)
        self._place = self._sequences.step(step.lengths, step.plan)
        self._outside = dict(step.shared)
        self._worth_storing = _reduced_reductions(step.graph) | region.cuts
        self._buffers = {node: result_buffer(node) for node in step.histories}
        self._stage_of: dict[Buffer, int] = {}
        """For each temporary, the last stage that writes it."""
        self._stages: defaultdict[int, list[Store]] = defaultdict(list)

    def program(self) -> Program:
        step, sequences = self._step, self._sequences
        pairs = zip(step.histories, step.firsts, strict=True)
        outputs = [Output(self._buffers[node], inline.buffer_of(first)) for node, first in pairs]
        updates = [self._update(outputs[k].buffer, places, values) for k, places, values in step.updates]
        if is_last := step.is_last and self.value(step.is_last, (sequences.lead,)):
            outputs.insert(0, Output(taken := result_buffer(step.lengths), ZERO))
            updates.append(Store(taken, (sequences.row,), add(sequences.time, ONE), (sequences.time,)))
        stages = [*(self._stages[number] for number in sorted(self._stages)), updates]
        program = Program(
            "steps_backward" if step.plan.learning else "steps",
            sequences.row,
            [],
            [*itertools.chain(*stages)],
            [*outputs, *map(Output, self._stage_of)],
            Steps(sequences.time, stages, is_last),
        )
        if not all(
            self._edit.sizes.has(each) for size in program.sizes for each in step.outside(size.attr).free_symbols
        ):
            raise NoKernel("a step looks up what it has computed for the items of a row")
        return program

    def flat(self, lengths: fx.Node, parent: Expr, item: Expr) -> Expr:
        return make("flat", _NOWHERE, item, attr=(lengths, parent))

    def load(self, node: fx.Node, index: Index) -> Expr:
        """A sequence reads no entry but its own, whatever the index of that has come to look like."""
        if node is self._step.steps:
            return self._place
        if node in self._step.items:
            return self._operands.value(self._step.items[node], (self._place, *index[1:]))
        if node not in self._step.varying:
            read = self._operands.value if node in self._step.shared else super().load
            return read(self._hoisted(node), index)
        buffer = self._buffers.get(node) or self._temporary(node)
        return make("load", *index, dtype=accumulator(buffer.dtype), attr=buffer)

    def _is_inlined(self, node: fx.Node, index: Index) -> bool:
        if not inline.supported(node):
            return False
        if node not in self._step.varying:
            is_view = node.target in inline.VIEWS and node.target is not aten.clone.default
            return is_view or not fake(node).is_floating_point()
        return node not in self._worth_storing or self._share_of(node) is None

    def _hoisted(self, node: fx.Node) -> Any:
        if not isinstance(fake(node), Tensor | tuple | list):
            return self._edit.sizes.node(expression(fake(node)))
        if node not in self._outside:
            if node.op != "call_function":
                raise NoKernel("a step makes a constant tensor")
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._hoisted)
            self._outside[node] = self._edit.call(node.target, *args, **kwargs)
        return self._outside[node]

    def _share_of(self, node: fx.Node) -> Expr | None:
        """How much of the first dimension of `node` each sequence has, if all have the same."""
        if not (inline.is_dense(value := fake(node)) and value.dim()):
            return None
        if self._step.count in (share := expression(value.shape[0]) / self._step.count).free_symbols:
            return None
        return const(int(share)) if share.is_Integer else make("size", attr=share)

    def _lead(self, node: fx.Node) -> Expr:
        """The index that runs over what a sequence has of the first dimension of `node`."""
        if lengths := self.layouts.get(node):
            return self.items(lengths, self._lead(lengths))
        if (share := self._share_of(node)) is None:
            raise NoKernel(f"no kernel computes {_name_of(node)} on the items within a step")
        own = self._sequences.lead
        return own if share is ONE else add(multiply(own, share), make("lane", share, attr=0))

    def _whole(self, node: fx.Node, driver: fx.Node | None = None) -> Index:
        return (lead := self._lead(driver or node)), *inline.lanes(fake(node).shape[1:], [lead])

    def _update(self, history: Buffer, places: fx.Node, values: fx.Node) -> Store:
        index = self._whole(values)
        place = inline.checked(self.value(places, index[:1]), history.shape[0], inline.BAD_INDEX, index[0])
        return self._store(history, (place, *index[1:]), values, index, "add" if self._step.plan.learning else "set")

    def _temporary(self, node: fx.Node) -> Buffer:
        is_known = node.target in _STATEMENTS or (inline.supported(node) and node.target is not ops.starts.default)
        if not is_known or self._share_of(node) is None:
            raise NoKernel(f"no kernel computes {_name_of(node)} within a step")
        buffer = self._buffers[node] = result_buffer(node)
        for stores in self._writes(node, buffer, *node.args):
            read = (expr.attr for each in stores for expr in walk(each.operands) if expr.op == "load")
            self._stage_of[buffer] = 1 + max(self._stage_of.get(each, 0) for each in (buffer, *read))
            self._stages[self._stage_of[buffer]] += stores
        return buffer

    def _writes(self, node: fx.Node, buffer: Buffer, *args: Any) -> list[list[Store]]:
        """The stores that make `node`, in groups that must run one after another."""
        if node.target not in _STATEMENTS:
            if (value := self.compute(node, index := self._whole(node))) is None:
                raise NoKernel(f"no kernel computes {_name_of(node)} within a step")
            return [[Store(buffer, index, cast(value, buffer.dtype), _axes(index))]]
        if node.target is aten.cat.default:
            pieces, dim = args[0], args[1] if args[1:] else 0
            starts = itertools.accumulate((inline.size(fake(each).shape[dim]) for each in pieces), add, initial=ZERO)
            return [[self._part(buffer, piece, dim, start) for piece, start in zip(pieces, starts, strict=False)]]
        base = self._store(buffer, index := self._whole(node), args[0], index)
        if node.target is ops.put.default:
            _, indices, values, accumulate = args
            index = self._whole(values, next(filter(self.layouts.get, indices), None))
            place = inline.place_of(self, node, indices, index)
            return [[base], [self._store(buffer, place, values, index, "add" if accumulate else "set", True)]]
        return [[base], [self._slice(buffer, *args[1:])]]

    def _slice(
        self, buffer: Buffer, source: fx.Node, dim: int = 0, start: Any = 0, stop: Any = None, stride: int = 1
    ) -> Store:
        first = self.value(start or 0)
        is_from_the_end = first.op == "const" and first.attr < 0
        first = pointwise.maximum(add(buffer.shape[dim], first), ZERO) if is_from_the_end else first
        return self._part(buffer, source, dim, first, stride)

    def _part(self, buffer: Buffer, source: fx.Node, dim: int, start: Expr, stride: int = 1) -> Store:
        """Writes `source` along `dim` from `start` on, or if it lacks that dimension, at `start`."""
        if not (dim := dim % len(buffer.shape)):
            raise NoKernel("a step joins the values of several sequences")
        index = self._whole(source)
        place = list(index) if len(index) == len(buffer.shape) else [*index[:dim], ZERO, *index[dim:]]
        place[dim] = add(start, multiply(place[dim], const(stride)))
        return self._store(buffer, tuple(place), source, index)

    def _store(
        self, buffer: Buffer, place: Index, source: fx.Node, index: Index, mode: str = "set", is_scatter: bool = False
    ) -> Store:
        return Store(buffer, place, cast(self.value(source, index), buffer.dtype), _axes(index), mode, is_scatter)


def _name_of(node: fx.Node) -> str:
    """That of the operator, also for one of its several results."""
    return str(node.target) if hasattr(node.target, "overloadpacket") else _name_of(node.all_input_nodes[0])


def _axes(index: Index) -> tuple[Expr, ...]:
    """The item axes from the outside in, then the lanes."""
    axes = {axis for place in index for axis in place.axes}
    items = sorted((axis for axis in axes if axis.op == "item"), key=lambda axis: len(axis.axes))
    return *items, *sorted((axis for axis in axes if axis.op == "lane"), key=lambda axis: axis.attr)


def _reduced_reductions(graph: fx.Graph) -> set[fx.Node]:
    """Those that another one reads, and that would otherwise be computed for each of its terms."""
    reduced: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        reduced.update(node.all_input_nodes if node.target in _REDUCTIONS or node in reduced else ())
    return {node for node in reduced if node.target in _REDUCTIONS}


def _multiplies_by_a_weight(node: fx.Node, varying: set[fx.Node]) -> bool:
    """Whether it sums the products with a matrix that all sequences share."""
    is_product = node.target is aten.sum.dim_IntList and node.all_input_nodes[0].target is aten.mul.Tensor
    factors = node.all_input_nodes[0].all_input_nodes if is_product else []
    return any(each not in varying and sum(not is_one(size) for size in fake(each).shape) > 1 for each in factors)
