"""The one body that the unrolled iterations of a loop have in common."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.calls import assign, call_of, match, part, subscript
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.editor import Editor, erase_unused
from jagfuse.ir.symbols import fake
from jagfuse.passes.shared.emit import faking
from jagfuse.passes.shared.forms import CUTS, SPLITS
from jagfuse.passes.shared.nodes import in_a_body, is_scalar
from jagfuse.passes.shared.numbers import ancestry, asks_for_an_address, is_assert

Series = tuple[Any, ...]
"""What stands in one place in each iteration."""

MAX_BODY_NODES = 2000


class NotALoop(Exception):
    """The nodes are not iterations of a loop over rows, so there is nothing to report."""


def _is_constant(series: Series) -> bool:
    """Python takes `1`, `1.0` and `True` for equal, and `0.0` and `-0.0`, but torch does not."""
    first = series[0]
    return all(each is first or (each == first and repr(each) == repr(first)) for each in series)


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, fx.Node):
        return in_a_body(value)[2:]
    if isinstance(value, slice):
        return (value.start, value.stop, value.step)
    return list(value.values()) if isinstance(value, dict) else value


def _outline(value: Any) -> Any:
    """What must be equal in all iterations."""
    if isinstance(value, fx.Node):
        return in_a_body(value)[:2]
    if isinstance(value, dict):
        return type(value), tuple(value)
    return type(value), len(value) if isinstance(value, list | tuple) else None


def _sizes_of(split: fx.Node) -> Any:
    """The size or sizes that `split` cuts by, or None if it is an `unbind`."""
    arguments = call_of(split).arguments
    return arguments.get("split_sizes", arguments.get("split_size"))


def _dim_of(node: fx.Node) -> Any:
    call = call_of(node)
    return call["dim"] % fake(call["self"]).dim() if isinstance(call["dim"], int) else call["dim"]


def _places(series: Series) -> Series:
    return tuple(call_of(each)["place"] for each in series)


def _split_of(series: Series) -> Any:
    """The `split` or `unbind` whose pieces these nodes are."""
    sources = {call["parts"] if (call := call_of(each)).op is part else None for each in series}
    return source if match(source := sources.pop(), SPLITS) and not sources else None


def _row_picked(node: fx.Node) -> Any:
    """What indexes the first dimension, if `node` indexes a tensor that is no parameter."""
    call = match(node, {**CUTS, subscript: "self keys", assign: "self keys value"})
    if call is None or isinstance(fake(call["self"]), torch.nn.Parameter):
        return None
    if "keys" in call.arguments:
        return call["keys"][:1]
    return None if _dim_of(node) != 0 else [call.arguments.get(name) for name in ("index", "start", "end")]


def _claim(check: fx.Node, arithmetic: set[fx.Node], renaming: dict[fx.Node, fx.Node]) -> str:
    """What an assert says, about the nodes that its `arithmetic` starts from."""

    def formula(node: fx.Node) -> Any:
        return (node.target, fx.map_arg(node.args, formula)) if node in arithmetic else renaming.get(node, node)

    return repr(fx.map_arg(check.args[0], formula))


class Template:
    def __init__(self, graph: fx.Graph, count: int) -> None:
        self.count, self._graph = count, graph
        self.members: dict[fx.Node, int] = {}
        """Each node of the loop, and the first iteration that uses it."""
        self.repeated: set[fx.Node] = set()
        """The nodes that stand in more than one place, so that the body computes them more than once."""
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
            if node in self.members:
                self.repeated.add(node)
            self.members[node] = min(iteration, self.members.get(node, iteration))
        if (split := _split_of(series)) is not None:
            self.splits.add(split)
            sizes = _sizes_of(split)
            whole = _places(series) == tuple(range(len(fake(split))))
            if sizes is not None and not (whole and isinstance(sizes, list | tuple)):
                raise NotALoop
            self.picks_rows |= sizes is not None or _dim_of(split) == 0
            return [] if sizes is None else [tuple(sizes)]
        self.picks_rows |= not _is_constant(tuple(map(_row_picked, series)))
        return list(zip(*map(_parts, series), strict=True))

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
        """The run-time asserts on the loop's numbers that the body makes again, and the arithmetic that only they use.

        The body repeats those that all iterations have. It needs none on a view's metadata, or on the sum of a split.
        """
        derived: set[fx.Node] = set()
        pending = list(self.members)
        while pending:
            for user in pending.pop().users:
                if (is_scalar(user) or is_assert(user)) and user not in self.members and user not in derived:
                    derived.add(user)
                    pending.append(user)
        chains = {check: ancestry(check, derived) for check in sorted(filter(is_assert, derived))}
        made = {check for check, chain in chains.items() if any(map(self._is_bookkeeping, chain))}
        claims = {check: _claim(check, derived, {}) for check in chains.keys() - made}
        stated = set(claims.values())
        renamings = [{series[1]: series[k] for series in self._series} for k in range(self.count)]
        for check in sorted(claims):
            sources = {each for node in chains[check] for each in node.all_input_nodes if each in self.members}
            if sources <= renamings[0].keys():
                each_time = {_claim(check, derived, renaming) for renaming in renamings}
                if len(each_time & stated) > 1:
                    made |= {other for other, claim in claims.items() if claim in each_time}
                    self._asserts = sorted({*self._asserts, *chains[check]})
        for node in sorted(derived, reverse=True):
            if any(user not in derived for user in node.users) or (node in chains and node not in made):
                derived.remove(node)
        return derived

    def _is_bookkeeping(self, node: fx.Node) -> bool:
        is_sum = node.target is operator.eq and any(_sizes_of(split) is not None for split in self.splits)
        return asks_for_an_address(node) or is_sum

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
        erase_unused(self.tables)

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
            parts = [self._value(each) for each in zip(*map(_parts, series), strict=True)]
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
        args, kwargs = (self._value(each) for each in zip(*map(_parts, series), strict=True))
        op, target = _outline(series[0])
        return self.body.create_node(op, target, args, kwargs)

    def _piece(self, series: Series, split: fx.Node) -> fx.Node:
        source, dim = self._operand(call_of(split)["self"]), _dim_of(split)
        if (sizes := _sizes_of(split)) is None:
            return self.body.call_function(torch.ops.aten.select.int, (source, dim, self._value(_places(series))))
        length = self._value(tuple(sizes))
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
        with faking(self._graph):
            value = torch.empty(self.count, dtype=torch.long)
        table = Editor(min(self.members)).call(torch.tensor, list(series), value=value)
        self.tables.append(table)
        entry = self.body.call_function(body_ops.subscript, (self._operand(table), self.index))
        return self.body.call_function(body_ops.item, (entry,))
