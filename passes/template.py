"""The one body that the unrolled iterations of a loop have in common."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.effects import name_of
from jagfuse.ir.symbols import fake
from jagfuse.passes.emit import faking
from jagfuse.passes.nodes import SPLITS, argument, dim_of, is_assert, is_scalar, value_key

Series = tuple[Any, ...]
"""What stands in one place in each iteration."""

MAX_BODY_NODES = 2000

_METADATA = ("size", "sym_size", "sym_storage_offset", "storage_offset", "stride", "sym_stride")


class NotALoop(Exception):
    """The nodes are not iterations of a loop over rows, so there is nothing to report."""


def _is_constant(series: Series) -> bool:
    return all(each is series[0] or (type(each) is type(series[0]) and each == series[0]) for each in series)


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, fx.Node):
        return (value.args, value.kwargs)
    if isinstance(value, slice):
        return (value.start, value.stop, value.step)
    return list(value.values()) if isinstance(value, dict) else value


def _outline(value: Any) -> Any:
    """What must be equal in all iterations."""
    if isinstance(value, fx.Node):
        return value.op, value.target
    if isinstance(value, dict):
        return type(value), tuple(value)
    return type(value), len(value) if isinstance(value, list | tuple) else None


def _sizes_of(split: fx.Node) -> Any:
    names = ("split_size_or_sections", "split_size", "split_sizes")
    return None if name_of(split) == "unbind" else argument(split, 1, *names)


def _split_of(series: Series) -> Any:
    """The `split` or `unbind` whose pieces these nodes are."""
    source = series[0].args[0] if series[0].target is operator.getitem else None
    return (
        source
        if isinstance(source, fx.Node) and name_of(source) in SPLITS and all(each.args[0] is source for each in series)
        else None
    )


class Template:
    def __init__(self, graph: fx.Graph, count: int) -> None:
        self.count, self._graph = count, graph
        self.members: dict[fx.Node, int] = {}
        """Each node of the loop, and the first iteration that uses it."""
        self.splits: set[fx.Node] = set()
        self.picks_rows = False
        self.body = fx.Graph()
        self._series: dict[Series, fx.Node | None] = {}
        self._operands: dict[fx.Node, fx.Node] = {}
        self._asserts: list[fx.Node] = []
        self._cursors: list[tuple[fx.Node, fx.Node, Any]] = []
        self.tables: list[fx.Node] = []
        """The constant tensors that hold integers which follow no formula."""
        self._mismatch: Series | None = None

    def add(self, seed: Series) -> None:
        """Takes in everything that `seed` is computed from and that differs between iterations."""
        pending = [seed]
        while pending:
            series = pending.pop()
            is_node = isinstance(series[0], fx.Node)
            if (
                _is_constant(series)
                or all(type(each) is int for each in series)
                or (is_node and series in self._series)
            ):
                continue
            if len(set(map(_outline, series))) > 1 or not isinstance(series[0], fx.Node | list | tuple | dict | slice):
                self._mismatch = self._mismatch or series
            elif not is_node:
                pending += zip(*map(_parts, series), strict=True)
            else:
                pending += self._add_nodes(series)
            if len(self._series) > MAX_BODY_NODES:
                raise Declined(f"the loop's body has more than {MAX_BODY_NODES} operations")

    def _add_nodes(self, series: Series) -> list[Series]:
        self._series[series] = None
        for iteration, node in enumerate(series):
            self.members[node] = min(iteration, self.members.get(node, iteration))
        if (split := _split_of(series)) is not None:
            self.splits.add(split)
            sizes = _sizes_of(split)
            whole = [each.args[1] for each in series] == list(range(len(fake(split))))
            if sizes is not None and not (whole and isinstance(sizes, list | tuple)):
                raise NotALoop
            self.picks_rows |= sizes is not None or dim_of(split, 1) == 0
            return [] if sizes is None else [tuple(sizes)]
        self.picks_rows |= self._picks_a_row(series)
        return list(zip(*map(_parts, series), strict=True))

    def _picks_a_row(self, series: Series) -> bool:
        name, source = name_of(series[0]), fake(series[0].args[0]) if series[0].args else None
        if not isinstance(source, Tensor) or isinstance(source, torch.nn.Parameter):
            return False
        if name in ("select", "slice", "narrow"):
            places = tuple(argument(each, 2, "index", "start") for each in series)
            return dim_of(series[0], 1) == 0 and not _is_constant(places)
        keys = [each.args[1] for each in series] if name in ("getitem", "setitem") else [None]
        return not _is_constant(tuple(key[0] if isinstance(key, tuple) and key else key for key in keys))

    def verify(self) -> None:
        if not self.picks_rows:
            raise NotALoop
        if self._mismatch is None:
            return
        nodes = [each for each in self._mismatch[1:] if isinstance(each, fx.Node)]
        if nodes and all(each.op in ("placeholder", "get_attr") for each in nodes):
            raise NotALoop
        if any(each in self.members for each in nodes):
            raise Declined("a value is carried from one row to the next", "compute each row by itself")
        raise Declined("the iterations do not all do the same operations")

    def find_asserts(self) -> set[fx.Node]:
        """The run-time asserts on the loop's numbers, and the arithmetic that only they use.

        The body repeats those of one iteration that are about the data, and not about a view's metadata.
        """
        derived: set[fx.Node] = set()
        pending = list(self.members)
        while pending:
            for user in pending.pop().users:
                if (is_scalar(user) or is_assert(user)) and user not in self.members and user not in derived:
                    derived.add(user)
                    pending.append(user)
        for node in sorted(derived, reverse=True):
            if any(user not in derived for user in node.users):
                derived.remove(node)
        own = {series[1] for series in self._series}
        for node in sorted(derived):
            sources = [each for each in node.all_input_nodes if each in self.members or each in derived]
            if name_of(node) not in _METADATA and own.issuperset(sources):
                own.add(node)
                self._asserts.append(node)
        return derived

    def build(self, items: Sequence[Series]) -> list[fx.Node]:
        """Writes the body up to the end of the loop, and gives its nodes for `items`."""
        self.index = self.body.call_function(row_loop.each, (self.count,))
        for series in sorted(self._series, key=lambda series: series[1]):
            self._value(series)
        copies = {series[1]: node for series, node in self._series.items()}
        for node in self._asserts:
            copies[node] = self.body.node_copy(node, lambda source: copies.get(source) or self._operand(source))
        self.body.call_function(row_loop.close, (self.index,))
        for start, stop, total in self._cursors:
            end = self.body.call_function(row_loop.carry_out, (self.index, start, stop))
            message = "the sizes given to split do not add up to the size of the tensor"
            self.body.call_function(
                row_loop.assume, (self.body.call_function(operator.eq, (end, total)), True, "RuntimeError", message)
            )
        return [self._value(series) for series in items]

    def finish(self, results: Sequence[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node]]:
        self.body.output(tuple(results))
        return fx.GraphModule({}, self.body), list(reversed(self._operands))

    def discard_unused(self) -> None:
        for table in self.tables:
            if not table.users:
                self._graph.erase_node(table)

    def _operand(self, node: fx.Node) -> fx.Node:
        if node not in self._operands:
            with self.body.inserting_before(None):
                self._operands[node] = self.body.placeholder(node.name)
        return self._operands[node]

    def _value(self, series: Series) -> Any:
        first = series[0]
        if _is_constant(series):
            return fx.map_arg(first, self._operand)
        if type(first) is int:
            return self._integer(series)
        if not isinstance(first, fx.Node):
            parts = [self._value(part) for part in zip(*map(_parts, series), strict=True)]
            return (
                slice(*parts)
                if isinstance(first, slice)
                else dict(zip(first, parts, strict=True))
                if isinstance(first, dict)
                else type(first)(parts)
            )
        if self._series[series] is None:
            self._series[series] = node = (
                self._piece(series, split) if (split := _split_of(series)) else self._call(series)
            )
            node.stack_trace = first.stack_trace
        return self._series[series]

    def _call(self, series: Series) -> fx.Node:
        first, name = series[0], name_of(series[0])
        args, kwargs = (self._value(part) for part in zip(*map(_parts, series), strict=True))
        if stand_in := body_ops.stand_in(name, fake(first.args[0]) if first.args else None):
            return self.body.call_function(stand_in, args, kwargs)
        return self.body.create_node(first.op, first.target, args, kwargs)

    def _piece(self, series: Series, split: fx.Node) -> fx.Node:
        source = self._operand(split.all_input_nodes[0])
        if name_of(split) == "unbind":
            index = self._value(tuple(each.args[1] for each in series))
            return self.body.call_function(torch.ops.aten.select.int, (source, dim_of(split, 1), index))
        dim, length = dim_of(split, 2), self._value(tuple(_sizes_of(split)))
        start = self.body.call_function(row_loop.carried, (self.index, 0, "the start of a piece"))
        stop = self.body.call_function(operator.add, (start, length))
        self._cursors.append((start, stop, self.body.call_method("size", (source, dim))))
        return self.body.call_function(body_ops.narrow, (source, dim, start, length))

    def _integer(self, series: Series) -> fx.Node:
        """A formula in the index, or else a table."""
        first, step = series[0], series[1] - series[0]
        if series == tuple(first + step * iteration for iteration in range(self.count)):
            return self.body.call_function(
                operator.add, (self.body.call_function(operator.mul, (self.index, step)), first)
            )
        anchor = min(self.members)
        with self._graph.inserting_before(anchor):
            table = self._graph.call_function(torch.tensor, (list(series),))
        with faking(self._graph):
            table.meta[value_key(anchor)] = torch.empty(self.count, dtype=torch.long)
        self.tables.append(table)
        entry = self.body.call_function(body_ops.subscript, (self._operand(table), self.index))
        return self.body.call_function(body_ops.item, (entry,))
