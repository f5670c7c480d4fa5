"""Turns what a closed loop or branch appended to a list into rows."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.variables import (
    ConstDictVariable,
    ListVariable,
    TupleVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.lists import SizeVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.capture.entry import objects
from jagfuse.capture.entry.lists import KINDS
from jagfuse.capture.tracing import rows, values
from jagfuse.capture.tracing.audit import overlap
from jagfuse.capture.tracing.audit.doubts import UNKNOWN, Trait
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.body import Body
from jagfuse.capture.tracing.rows import Pieces, RowSequence, Stacked
from jagfuse.capture.tracing.scopes import Loop, Scope
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value, call, example, method, node_of, plain
from jagfuse.capture.tracing.variables import RowsVariable, wrap
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import expression


class Collector:
    def __init__(self, body: Body, scope: Scope, count: Value, site: Site, outermost: Scope) -> None:
        """`count` is how often the scope ran, if that is known. The list outlives the scopes up to `outermost`."""
        self._outermost = outermost
        self._body, self._scope, self._count, self._site = body, scope, count, site

    def gather(self, appended: Any) -> RowSequence:
        return self._flatten(appended) if isinstance(appended, RowSequence) else self._collect(appended)

    def _collect(self, item: Any) -> RowSequence:
        """The scope appended `item` once each time that it ran."""
        item = plain(item)
        inner = item.rows if isinstance(item, RowsVariable) else None
        if isinstance(inner, Stacked) and inner.listed:
            return replace(self._collect(rows.as_tensor(inner) if inner.flags else inner.tensor), listed=True)  # type: ignore[type-var]
        if isinstance(inner, Pieces) and not (inner.listed or inner.flags):
            return rows.Splits(self._collect(inner.tensor), inner.dim, self._collect(inner.lengths), inner.apart)
        if (parts := _fields_of(item)) is not None:
            return self._records(item, parts)
        if not (values.is_number(item) or values.is_tensor(item)):
            if isinstance(item, VariableTracker) or self._count is None:
                raise Declined("the loop collects values that are neither tensors nor numbers")
            return rows.Repeated(item, self._count)
        doubts = ledger().doubts
        flags = {trait: doubts.flag(trait, item) for trait in Trait if doubts.differs(trait, item)}
        flags = {trait: flag if flag is UNKNOWN else self._stack(flag) for trait, flag in flags.items()}
        if values.is_number(item):
            return Stacked(self._stack(item), True, flags=flags)
        if not (ragged := ragged_dims(item, self._outermost)):
            return Stacked(self._noted(item, self._stack(item)), apart=True, flags=flags)
        if len(ragged) > 1:
            return self._shaped(item, ragged, flags)
        joined, lengths = self._noted(item, self._join(item, ragged[0])), self._stack(values.size(item, ragged[0]))
        return Pieces(joined, ragged[0], lengths, apart=True, flags=flags)

    def _records(self, item: Any, parts: dict[Any, Value]) -> RowSequence:
        kind, cls = item.python_type(), None
        if not issubclass(kind, tuple):
            if not self._scope.has_made(item):
                raise Declined("the loop collects one list, dict or object many times")
            ledger().containers.note_collected(item)
        if kind not in KINDS.values():
            kind, cls = object, VariableTracker.build(values.translator(), kind, item.cls_source)
        fields = tuple(map(self._collect, parts.values()))
        return rows.Records(kind, fields, lambda each: wrap(each, [self._site]), tuple(parts), cls=cls)

    def _shaped(self, item: Value, ragged: list[int], flags: dict[Trait, Value]) -> RowSequence:
        flat = call(body_ops.flattened, item, self._scope.handle)
        ledger().note_alias(flat, item)
        pieces = Pieces(
            self._noted(item, self._join(flat, 0)), 0, self._stack(values.size(flat)), apart=True, flags=flags
        )
        sizes = [values.size(item, dim) for dim in range(example(item).dim())]
        return rows.Shaped(
            pieces, tuple(Stacked(self._stack(n), True) if dim in ragged else n for dim, n in enumerate(sizes))
        )

    def _flatten(self, content: RowSequence) -> RowSequence:
        """The scope appended all of `content` each time that it ran."""
        if isinstance(content, rows.Records) and content.length is None:
            return replace(content, fields=tuple(map(self._flatten, content.fields)))
        if isinstance(content, rows.Shaped):
            sizes = (self._flatten(each) if isinstance(each, Stacked) else each for each in content.sizes)
            return rows.Shaped(self._flatten(content.flat), tuple(sizes))  # type: ignore[arg-type]
        if isinstance(content, rows.Repeated) and not isinstance(content.value, VariableTracker):
            return replace(content, length=values.size(self._join(call(torch.empty, [content.length]), 0)))
        if isinstance(content, Stacked) and not any(ragged_dims(content.tensor, self._scope)):
            joined: Stacked | Pieces = replace(content, tensor=self._join(content.tensor, 0))
        elif isinstance(content, Pieces):
            tensor = self._join(content.tensor, content.dim)
            joined = replace(content, tensor=tensor, lengths=self._join(content.lengths, 0))
        else:
            raise Declined("the items that an inner loop collects differ in size from one outer row to the next")
        if not content.listed:
            self._noted(content.tensor, joined.tensor)
        flags = {trait: each if each is UNKNOWN else self._join(each, 0) for trait, each in content.flags.items()}
        if not content.apart and ledger().doubts.differs(Trait.LEARNS, content.tensor):
            flags[Trait.LEARNS] = UNKNOWN
        return replace(joined, apart=True, flags=flags)

    def _stack(self, item: Value) -> Value:
        return self._body.result(row_loop.collect, item, self._scope.handle, self._count)

    def _join(self, item: Value, dim: int) -> Value:
        if set(ragged_dims(item, self._scope)) - {dim}:
            raise Declined(
                "the loop collects tensors that are ragged in more than one dimension", "pad or flatten them"
            )
        length = example(item).shape[dim]
        is_whole = isinstance(self._scope, Loop) and not self._scope.exits
        total = self._scope.totals.get(expression(length)) if is_whole else None  # type: ignore[attr-defined]
        if self._count is not None and dim not in ragged_dims(item, self._scope):
            total = values.multiply(values.size(item, dim), self._count)
        return self._body.result(row_loop.concatenate, item, self._scope.handle, dim, total)

    def _noted(self, item: Value, result: Value) -> Value:
        self._body.note_copy(self._site, result, item, repeats=isinstance(self._scope, Loop) and self._may_repeat(item))
        return result

    def _may_repeat(self, item: Value) -> bool:
        """Whether two iterations may collect the same memory. Slices that follow one another do not."""
        node, loop = node_of(item), node_of(self._scope.handle)
        if overlap.is_own(node, loop, self._scope.symbols, ledger().copies):
            return False
        if not (self._body.checks_order(self._site) and (bounds := overlap.slice_behind(node, loop))):
            return True
        starts, stops = (self._stack(values.from_node(bound)) for bound in (bounds.start, bounds.stop))

        def are_in_order() -> Value:
            edges = method(call(torch.stack, [starts, stops], 1), "flatten")
            return method(call(operator.ge, method(edges, "diff", prepend=method(edges, "new_zeros", [1])), 0), "all")

        self._body.require_later(self._site, are_in_order, "the slices that the loop collects may overlap")
        return False


def _fields_of(item: Any) -> dict[Any, Value] | None:
    """By key, if `item` is a container with some in it, and can be built again from those."""
    if type(item) is ConstDictVariable:
        return {key.vt.as_python_constant(): value for key, value in item.items.items()} or None
    is_instance = isinstance(item, UserDefinedObjectVariable)
    if type(item) in (TupleVariable, ListVariable, SizeVariable) or (
        is_instance and objects.is_named_tuple(item.python_type())
    ):
        return dict(enumerate(item.items)) or None
    if is_instance and objects.is_plain_class(item.python_type()) and item.source is None:
        found = values.attributes(item)
        return found if found and not any(name.startswith("__") for name in found) else None
    return None


def ragged_dims(value: Value, scope: Scope) -> list[int]:
    shape = example(value).shape if values.is_tensor(value) else ()
    # An input that is first used in the loop gets its dynamic sizes there, but they are not made from data.
    return [dim for dim, size in enumerate(shape) if not scope.symbols.issuperset(free_unbacked_symbols(size))]
