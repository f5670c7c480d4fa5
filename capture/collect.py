"""Turns what a closed loop or branch appended to a list into rows."""

from dataclasses import replace
from typing import Any

from torch._dynamo.variables import ConstDictVariable, ListVariable, TupleVariable, VariableTracker
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.capture import rows, values
from jagfuse.capture.body import Body
from jagfuse.capture.rows import Pieces, Rows, Stacked
from jagfuse.capture.scopes import Loop, Scope
from jagfuse.capture.values import Value, example, plain
from jagfuse.capture.variables import RowsVariable, Site, wrap
from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import expression


class Collector:
    def __init__(self, body: Body, scope: Scope, count: Value, site: Site) -> None:
        """`count` is how often the scope ran, if that is known."""
        self._body, self._scope, self._count, self._site = body, scope, count, site

    def collect(self, item: Any) -> Rows:
        """The scope appended `item` once each time that it ran."""
        item = plain(item)
        if isinstance(item, RowsVariable) and isinstance(item.rows, Stacked) and item.rows.listed:
            return replace(self.collect(item.rows.tensor), listed=True)  # type: ignore[type-var]
        if isinstance(item, RowsVariable) and isinstance(item.rows, Pieces) and not item.rows.listed:
            return rows.Splits(self.collect(item.rows.tensor), item.rows.dim, self.collect(item.rows.lengths))
        if type(item) in (TupleVariable, ListVariable, ConstDictVariable) and item.items:
            is_dict = type(item) is ConstDictVariable
            keys = tuple(key.vt.as_python_constant() for key in item.items) if is_dict else ()
            fields = tuple(map(self.collect, item.items.values() if is_dict else item.items))
            return rows.Records(item.python_type(), fields, lambda each: wrap(each, [self._site]), keys)
        if values.is_number(item):
            return Stacked(self._stack(item), True)
        if not values.is_tensor(item):
            if isinstance(item, VariableTracker) or self._count is None:
                raise Declined("the loop collects values that are neither tensors nor numbers")
            return rows.Repeated(item, self._count)
        if not (ragged := ragged_dims(item, self._scope)):
            return Stacked(self._noted(item, self._stack(item)))
        return Pieces(self._join(item, ragged[0]), ragged[0], self._stack(values.size(item, ragged[0])))

    def flatten(self, content: Rows) -> Rows:
        """The scope appended all of `content` each time that it ran."""
        if isinstance(content, rows.Records) and content.length is None:
            return replace(content, fields=tuple(map(self.flatten, content.fields)))
        if isinstance(content, Stacked) and not any(ragged_dims(content.tensor, self._scope)):
            return replace(content, tensor=self._join(content.tensor, 0))
        if not isinstance(content, Pieces):
            raise Declined("the items that an inner loop collects differ in size from one outer row to the next")
        return replace(content, tensor=self._join(content.tensor, content.dim), lengths=self._join(content.lengths, 0))

    def _stack(self, item: Value) -> Value:
        return self._body.result(row_loop.collect, item, self._scope.handle, self._count)

    def _join(self, item: Value, dim: int) -> Value:
        if set(ragged_dims(item, self._scope)) - {dim}:
            raise Declined(
                "the loop collects tensors that are ragged in more than one dimension", "pad or flatten them"
            )
        length = example(item).shape[dim]
        total = self._scope.totals.get(expression(length)) if isinstance(self._scope, Loop) else None
        if self._count is not None and dim not in ragged_dims(item, self._scope):
            total = values.multiply(values.size(item, dim), self._count)
        return self._noted(item, self._body.result(row_loop.concatenate, item, self._scope.handle, dim, total))

    def _noted(self, item: Value, result: Value) -> Value:
        self._body.note_copy(self._site, item, result)
        return result


def ragged_dims(value: Value, scope: Scope) -> list[int]:
    shape = example(value).shape if values.is_tensor(value) else ()
    # An input that is first used in the loop gets its dynamic sizes there, but they are not made from data.
    return [dim for dim, size in enumerate(shape) if not scope.symbols.issuperset(free_unbacked_symbols(size))]
