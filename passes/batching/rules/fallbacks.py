"""Operators with no rule of their own. They go through `torch.vmap` if no size is ragged, and otherwise row by row."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from jagfuse.ir import row_loop
from jagfuse.ir.by_row import RowCall, by_row, refuse_unrepeatable
from jagfuse.ir.compat.operators import without_vmap_fallback
from jagfuse.ir.compat.trees import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.jagged import ops
from jagfuse.ir.stand_ins.probing import probed
from jagfuse.ir.symbols import SYMBOLIC, expression
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.levels import Level, deepest
from jagfuse.passes.batching.rules.table import ANY_OTHER, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import ZERO, View

_HINT = "move it out of the loop, or write it with simpler operators"


@rule(ANY_OTHER)
def fall_back(batch: Batch, step: Step, *args: Any, **kwargs: Any) -> Any:
    refuse_unrepeatable(step.op, args, kwargs)
    leaves = tree_leaves((args, kwargs))
    views = [leaf for leaf in leaves if isinstance(leaf, View)]
    sizes = [size for view in views for size in view.shape] + [batch.expr(n) for n in leaves if isinstance(n, SYMBOLIC)]
    is_dense = not any(map(batch.varies, sizes)) and torch.Tag.dynamic_output_shape not in step.op.tags
    results = _with_vmap(batch, step, views, args, kwargs) if is_dense else None
    if results is None:
        results = _row_by_row(batch, step, f"torch.ops.{step.op}", args, kwargs)
    return tree_map_only(View, lambda view: batch.borrow(view, *views), results) if step.op.is_view else results


def _with_vmap(batch: Batch, step: Step, views: list[View], args: Any, kwargs: Any) -> Any:
    """None if `vmap` has no rule either."""
    leaves, structure = tree_flatten((args, kwargs))
    frame = batch.frame_for(views, ())

    def call(*tensors: Tensor) -> Any:
        supply = iter(tensors)
        values = [next(supply) if isinstance(leaf, View) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(
            [batch.number(batch.expr(v)) if isinstance(v, SYMBOLIC) else v for v in values], structure
        )
        return step.op(*args, **kwargs)

    in_dims = tuple(None if batch.is_shared(view) else 0 for view in views)
    data = [batch.whole(v) if dim is None else batch.read(v, frame) for v, dim in zip(views, in_dims, strict=True)]
    if 0 not in in_dims:
        return tree_map_only(Tensor, batch.shared, call(*data))
    try:
        with without_vmap_fallback():
            batched = torch.vmap(call, in_dims)(*data)
    except (RuntimeError, ValueError):
        return None
    return tree_map_only(Tensor, lambda tensor: batch.wrap(tensor, frame), batched)


@row_loop.marker
def unless_tied(has_ties: Tensor, found: Sequence[Tensor], op: Any, *args: Any) -> list[Tensor]:
    """The values and places that `op(*args)` gives. They are `found` in all rows that have no ties."""
    return [each.new_empty(each.shape) for each in found]


@rule(unless_tied)
def _unless_tied(batch: Batch, step: Step, has_ties: View, found: Sequence[View], op: Any, *args: Any) -> list[View]:
    """Eager breaks ties in a way of its own, which shows in the places and in the gradient. So it gets those rows.

    An export has no eager to ask. There the first of equal items wins, which torch's contract allows.
    """
    results = [*map(batch.copy, found)]
    if not torch.compiler.is_exporting() and (batch.learns(step.result[0]) or id(step.result[1]) in batch.referenced):
        with batch.inside(batch.level.child(batch.read(has_ties, batch.frame((), batch.level)).long())):
            exact = _row_by_row(batch, step, f"torch.ops.{op}", args, {}, is_exception=True)
            for result, own in zip(results, exact, strict=True):
                batch.write(result, own.rearranged(range(own.rank), result.shape))
    return results


@rule(probed)
def _row_by_row(
    batch: Batch, step: Step, name: str, args: Sequence[Any], kwargs: dict[str, Any], is_exception: bool = False
) -> Any:
    traced, structure = tree_flatten(step.result)
    if not traced or not all(isinstance(each, Tensor) for each in traced):
        raise Declined(f"{name} has no batching rule, and gives more than tensors", _HINT)
    arguments = _Arguments(batch, name)
    spelled = arguments.spelled(args), {key: arguments.spelled(value) for key, value in kwargs.items()}
    views = arguments.views
    operands = [None if batch.is_shared(view) else [*map(arguments.column, view.shape)] for view in views]
    scope = deepest([batch.scope_of(views), batch.scope(arguments.sizes), batch.floor])
    batch.by_row |= {} if is_exception else {step: (name.removeprefix("torch.ops."), scope)}
    data = [batch.whole(v) if batch.is_shared(v) else batch.read(v, batch.frame(v.shape, scope)) for v in views]

    shapes = [[batch.expr(size) for size in each.shape] for each in traced]
    ragged = [[batch.varies(size) or not batch.is_known(size) for size in shape] for shape in shapes]
    dense = [
        1 if varies else batch.number(size)
        for shape, flags in zip(shapes, ragged, strict=True)
        for size, varies in zip(shape, flags, strict=True)
    ]
    results = [(str(each.dtype).removeprefix("torch."), flags) for each, flags in zip(traced, ragged, strict=True)]
    sizes = torch.stack([batch.on(size, scope).long() for size in arguments.sizes], 1)
    *items, found = by_row(RowCall(name, *spelled, operands, results, is_exception).text(), data, sizes, dense)
    columns = (found.select(1, column) for column in range(found.shape[1]))
    wrapped = [
        _result(batch, scope, own, each, [next(columns) if varies else None for varies in flags])
        for own, each, flags in zip(items, traced, ragged, strict=True)
    ]
    return tree_unflatten(wrapped, structure)


class _Arguments:
    """Spells arguments for a `RowCall`, and gathers the views and the sizes among them."""

    def __init__(self, batch: Batch, name: str) -> None:
        self._batch, self._name = batch, name
        self.views: list[View] = []
        self.sizes: list[sympy.Expr] = [ZERO]  # One column at least, which tells the number of rows.

    def spelled(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(self.spelled, value)]
        if isinstance(value, View):
            self.views.append(value)
            return {"operand": len(self.views) - 1}
        if isinstance(value, torch.SymInt):
            return {"size": self._place(self._batch.expr(value))}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return str(self._batch.root.device)
        if type(value) not in (bool, int, float, str, type(None)):
            raise Declined(f"{self._name} has no batching rule, and is given a {type(value).__name__}", _HINT)
        return value

    def column(self, size: sympy.Expr) -> int | None:
        return self._place(size) if self._batch.varies(size) else None

    def _place(self, size: sympy.Expr) -> int:
        self.sizes += [] if size in self.sizes else [size]
        return self.sizes.index(size)


def _result(batch: Batch, scope: Level, items: Tensor, traced: Tensor, found: list[Tensor | None]) -> View:
    """`found` has the ragged sizes that the rows gave. They must be what the trace took them for."""
    shape = []
    for size, column in zip(traced.shape, found, strict=True):
        expected = batch.expr(size)
        if column is not None and batch.is_known(expected):
            batch.require_equal(expected, batch.name(scope, column))
        elif column is not None:
            expected = batch.meanings[expression(size)] = batch.counted(batch.name(scope, column))
        shape.append(expected)
    frame = batch.frame(tuple(shape), scope)
    return batch.wrap(ops.take(items, [frame.bottom.numbers]) if frame.levels else items, frame)
