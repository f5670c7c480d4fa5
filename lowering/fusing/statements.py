"""Builds the program that computes a group of nodes."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from jagfuse.ir.jagged import ops
from jagfuse.ir.reductions import REDUCTIONS
from jagfuse.ir.symbols import fake, is_one
from jagfuse.lowering.fusing import inline
from jagfuse.lowering.fusing.inline import Index, Inliner
from jagfuse.lowering.fusing.pairs import with_pairs_side_by_side
from jagfuse.lowering.fusing.regions import Region
from jagfuse.lowering.fusing.sums import constant_of, shares_its_buffer
from jagfuse.lowering.program import ZERO, Buffer, Expr, Failure, Output, Program, Requirement, Store, add, cast, make

aten = torch.ops.aten


class ProgramBuilder:
    """Anchors among `members` are inlined where they are read in their own row. Other anchors are loaded."""

    def __init__(
        self, region: Region, starts: dict[fx.Node, fx.Node], has_prefix: bool, members: Collection[fx.Node] = ()
    ) -> None:
        self._region, self._members = region, members
        self._inliner = Inliner(self._inlines, region.layouts, starts, has_prefix)
        self._requirements: list[Requirement] = []
        self._stores: list[Store] = []
        self._outputs: list[Output] = []
        self.read_across_rows: set[fx.Node] = set()
        """Nodes that must be whole in memory before this program starts."""

    def build(self, nodes: Sequence[fx.Node], signals: bool = False) -> Program:
        """One output for each of `nodes` that is not a requirement. If it `signals`, an empty one follows them."""
        for node in nodes:
            (self._require if node.target is ops.require.default else self._add)(node)
        if signals:
            self._outputs.append(Output(Buffer("signal", torch.uint8, (ZERO,), None)))
        name = "_".join(dict.fromkeys(node.target.__name__.split(".")[0].strip("_") for node in nodes))  # type: ignore[union-attr]
        program = Program(f"rows_{name}"[:48], self._row(nodes[0]), self._requirements, self._stores, self._outputs)
        return with_pairs_side_by_side(program)

    def _inlines(self, node: fx.Node, index: Index) -> bool:
        # Only C++ has a place for work that comes before the rows.
        waits = (
            node.target in inline.DENSE_REDUCTIONS and node in self._region.absorbed and not self._inliner.has_prefix
        )
        possible = self._region.can_inline(node, index) and not waits
        if node not in self._region.anchors and possible:
            return True
        if possible and self._is_own_row(node, index[0]):
            return node in self._members
        self.read_across_rows.add(node)
        return False

    def _is_own_row(self, node: fx.Node, lead: Expr) -> bool:
        while lengths := self._region.layouts.get(node):
            if (parent := inline.parent_of(lead, lengths)) is None or inline.is_second_pass(lead):
                return False
            node, lead = lengths, parent
        return lead is self._row(node)

    def _row(self, node: fx.Node) -> Expr:
        node = self._region.driver(node)
        while lengths := self._region.layouts.get(node):
            node = lengths
        return make("row", inline.size(fake(node).shape[0]))

    def _lead(self, node: fx.Node) -> Expr:
        """The index that runs over the whole first dimension of `node`."""
        lengths = self._region.layouts.get(node)
        return self._inliner.items(lengths, self._lead(lengths)) if lengths else self._row(node)

    def _require(self, node: fx.Node) -> None:
        condition, failure = self._region.driver(node), Failure(*node.args[1:])  # type: ignore[arg-type]
        index = (self._lead(condition), *inline.lanes(fake(condition).shape[1:]))
        self._requirements.append(Requirement(self._inliner.value(condition, index), _axes(index), failure))

    def _add(self, node: fx.Node) -> None:
        arguments: Any = node.args
        views = self._region.rearrangements.get(node, [])
        buffer, lead = result_buffer(self._region.stored_as(node)), self._lead(self._region.driver(node))
        initial = None
        if node.target is ops.put.default:
            initial = self._put(buffer, node)
        elif node.target is aten.cat.default:
            self._cat(buffer, lead, *arguments)
        else:
            index = (lead, *inline.lanes(fake(node).shape[1:]))
            scans = node.target is ops.scan.default
            value = self._inliner.value(arguments[0], index) if scans else self._inliner.compute(node, index)
            assert value is not None, f"{node} is not defined over its own rows"
            place = functools.reduce(inline.place_in_view, views, index)
            self._store(buffer, place, value, index, "scan" if scans else "set")
            if scans and arguments[2:]:
                self._stores[-1] = replace(self._stores[-1], combine=REDUCTIONS[arguments[2]].combine)
        returned = self._region.returned_as(node)
        shape = None if returned is self._region.stored_as(node) else result_buffer(returned).shape
        self._outputs.append(Output(buffer, initial, shape))

    def _put(self, buffer: Buffer, node: fx.Node) -> Expr | Buffer:
        """Gives what `buffer` starts as."""
        arguments: Any = node.args
        base, indices, values, accumulate = arguments
        index = (self._lead(self._region.driver(node)), *inline.lanes(fake(values).shape[1:]))
        place = inline.place_of(self._inliner, base, indices, index)
        # The survey can tell where rows write, but not where the items or branches of a row do.
        is_own = (flat := inline.flat_place(self._inliner, indices, index)) and flat.attr[1].op == "flat"
        mode = "add" if accumulate else "set"
        self._store(buffer, place, self._inliner.value(values, index), index, mode, not (is_own and accumulate))
        if shares_its_buffer(node) and base in self._region.layouts and self._row(base) is self._row(node):
            return self._put(buffer, base)
        if (constant := constant_of(base)) is not None:
            return self._inliner.value(constant)
        self.read_across_rows.add(base)
        return replace(inline.buffer_of(base), members=0)

    def _cat(self, buffer: Buffer, lead: Expr, pieces: list[fx.Node], dim: int) -> None:
        offset = ZERO
        for piece in pieces:
            index = (lead, *inline.lanes(fake(piece).shape[1:]))
            place = list(index)
            place[dim] = add(offset, index[dim])
            self._store(buffer, tuple(place), self._inliner.value(piece, index), index, "set")
            offset = add(offset, inline.size(fake(piece).shape[dim]))

    def _store(
        self, buffer: Buffer, place: Index, value: Expr, index: Index, mode: str, is_scatter: bool = False
    ) -> None:
        if value.op == "round" and value.attr == buffer.dtype and mode == "set":
            value = value.args[0]
        self._stores.append(
            Store(buffer, inline.within(buffer, place), cast(value, buffer.dtype), _axes(index), mode, is_scatter)
        )


def _axes(index: Index) -> tuple[Expr, ...]:
    """The item axes from the outside in, then the lanes."""
    items = sorted((axis for axis in index[0].axes if axis.op == "item"), key=lambda axis: len(axis.axes))
    return (*items, *(place for place in index[1:] if place is not ZERO))


def result_buffer(node: fx.Node) -> Buffer:
    tensor = fake(node)
    wide = [dim for dim, extent in enumerate(tensor.shape) if not is_one(extent)]
    return Buffer((node, "result"), tensor.dtype, tuple(map(inline.size, tensor.shape)), wide[-1] if wide else None)
