"""Calls that turn rows into a tensor."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.variables import ListVariable, TupleVariable

from jagfuse.capture.tracing import rows, values
from jagfuse.capture.tracing.audit.doubts import MIXED_TYPES, Trait
from jagfuse.capture.tracing.calls.numbers import as_number
from jagfuse.capture.tracing.calls.table import Handler, handles
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.rows import Pieces, Stacked
from jagfuse.capture.tracing.values import Value, call, example, method, plain
from jagfuse.capture.tracing.variables import NestedVariable, RowsVariable
from jagfuse.ir import body_ops
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.diagnostics import Declined


def _tensors(context: Context, sequence: Value) -> Stacked | Pieces:
    content = sequence.take()
    if not isinstance(content, Stacked | Pieces):
        content = context.map_rows(context.site(), content, lambda _, item: item)
    if not isinstance(content, Stacked | Pieces) or content.listed:
        raise Declined("the list does not hold tensors")
    context.require_rows(content, "RuntimeError")
    context.require_of_rows(content, "all")
    return content


def _fresh(tensor: Value) -> Value:
    return method(tensor, "clone", memory_format=torch.contiguous_format)


def _uniform(context: Context, content: Stacked | Pieces) -> Value:
    """The items, stacked. Pieces must all be as long."""
    if isinstance(content, Stacked):
        return content.tensor
    length = as_number(context, method(content.lengths, "amax", 0))
    equal = method(call(operator.eq, content.lengths, length), "all")
    context.require(equal, "RuntimeError", "the rows of a list differ in size")
    call(check_that, call(operator.ge, length, 0))
    shape = [values.size(content.tensor, dim) for dim in range(example(content.tensor).dim())]
    shape[content.dim : content.dim + 1] = content.count(), length
    return method(method(content.tensor, "reshape", shape), "movedim", content.dim, 0)


@handles(torch.stack)
def _stack(context: Context, tensors: Value, dim: Value = 0) -> Any:
    if not isinstance(tensors, RowsVariable):
        return NotImplemented
    stacked = _uniform(context, _tensors(context, tensors))
    return _fresh(stacked if dim == 0 else method(stacked, "movedim", 0, dim))


@handles(torch.cat, torch.concat, torch.concatenate)
def _cat(context: Context, tensors: Value, dim: Value = 0, axis: Value = None) -> Any:
    if context.loops and type(tensors) in (ListVariable, TupleVariable) and tensors.items:
        grown = [name for name, start in context.loops[-1].carried.items() if start is plain(tensors.items[0])]
        context.loops[-1].growing |= dict.fromkeys(grown, dim if axis is None else axis)
    if not isinstance(tensors, RowsVariable):
        return NotImplemented
    content = _tensors(context, tensors)
    if not (rank := rows.item_rank(content)):
        raise Declined("zero-dimensional tensors cannot be concatenated")
    dim = range(rank)[dim if axis is None else axis]
    if isinstance(content, Pieces) and content.dim == dim:
        return _fresh(content.tensor)
    return _fresh(method(method(_uniform(context, content), "movedim", 0, dim), "flatten", dim, dim + 1))


@handles(torch.vstack)
def _vstack(context: Context, tensors: Value) -> Any:
    if not isinstance(tensors, RowsVariable) or not (rank := rows.item_rank(_tensors(context, tensors))):
        return NotImplemented
    return _stack(context, tensors) if rank == 1 else _cat(context, tensors)


@handles(torch.hstack)
def _hstack(context: Context, tensors: Value) -> Any:
    if not isinstance(tensors, RowsVariable):
        return NotImplemented
    rank = rows.item_rank(_tensors(context, tensors))
    return _cat(context, tensors, min(rank - 1, 1)) if rank else _stack(context, tensors)


@handles(torch.nn.utils.rnn.pad_sequence)
def _pad_sequence(
    context: Context,
    sequences: Value,
    batch_first: Value = False,
    padding_value: Value = 0.0,
    padding_side: Value = "right",
) -> Any:
    if type(sequences) in (ListVariable, TupleVariable) and sequences.source is not None and context.may_lift():
        context.as_rows(sequences, beside_rows=len(sequences.items) > 1)
    if padding_side not in ("left", "right"):
        return NotImplemented
    if context.body.is_open and _are_alike(sequences):
        fill = _fill(plain(sequences.items[0]), padding_value)
        return call(body_ops.pad_sequence, sequences, batch_first, fill, padding_side)
    if not isinstance(sequences, RowsVariable):
        return NotImplemented
    content = _tensors(context, sequences)
    if isinstance(content, Stacked) or content.dim:
        return _stack(context, sequences, 0 if batch_first else 1)
    longest = as_number(context, method(method(content.lengths, "amax", 0), "clamp", 0, values.size(content.tensor)))
    call(check_that, call(operator.ge, longest, 0))
    trailing = [values.size(content.tensor, dim) for dim in range(1, example(content.tensor).dim())]
    fill = _fill(content.tensor, padding_value)
    padded = method(content.tensor, "new_full", [content.count(), longest, *trailing], fill)

    def place(index: Value, piece: Value) -> None:
        length = values.size(piece)
        start = values.subtract(longest, length) if padding_side == "left" else 0
        method(call(body_ops.narrow, call(body_ops.subscript, padded, index), 0, start, length), "copy_", piece)

    context.map_rows(context.site(), content, place, "pad_sequence became one kernel over all rows")
    return padded if batch_first else _fresh(method(padded, "transpose", 0, 1))


def _fill(like: Value, value: Value) -> Value:
    return value if example(like).is_floating_point() or not isinstance(value, float) else int(value)


def _are_alike(sequence: Value) -> bool:
    """Whether it is a plain list of tensors that have one dtype, and one rank above 0."""
    if type(sequence) not in (ListVariable, TupleVariable) or not all(map(values.is_tensor, sequence.items)):
        return False
    kinds = {(each.dtype, each.dim()) for each in map(example, sequence.items)}
    return len(kinds) == 1 and kinds.pop()[1] > 0


def _nester(keeps_history: bool) -> Handler:
    def nest(context: Context, tensors: Value, dtype: Value = None, device: Value = None, layout: Value = None) -> Any:
        is_jagged = (layout.as_python_constant() if hasattr(layout, "as_python_constant") else layout) is torch.jagged
        if context.scopes or not (is_jagged and isinstance(tensors, RowsVariable) and tensors.kind in (list, tuple)):
            return NotImplemented
        content = _tensors(context, tensors)
        if not rows.item_rank(content) or (isinstance(content, Pieces) and content.dim):
            tensors.refuse()
        pieces = rows.as_pieces(content, 0)
        items = pieces.tensor if keeps_history else method(pieces.tensor, "detach")
        items = method(_fresh(items), "to", device=device or example(items).device, dtype=dtype or example(items).dtype)
        return NestedVariable(items, pieces.lengths, tensors.sites)

    return nest


handles(torch.nested.as_nested_tensor)(_nester(keeps_history=True))
handles(torch.nested.nested_tensor)(_nester(keeps_history=False))


@handles(torch.tensor, torch.as_tensor)
def _tensor(
    context: Context, data: Value, dtype: Value = None, device: Value = None, requires_grad: Value = False
) -> Any:
    dtype, device = (
        each if each is None or isinstance(each, torch.dtype | torch.device | str) else each.as_python_constant()
        for each in (dtype, device)
    )
    if requires_grad or values.is_tensor(data):
        return NotImplemented
    if not isinstance(data, RowsVariable):
        return (
            call(body_ops.tensor_of, data, dtype, device)
            if context.body.is_open and _is_traced(data)
            else NotImplemented
        )
    content = data.take()
    if isinstance(content, Stacked) and Trait.WIDE in content.flags:
        content = _in_one_type(context, content, dtype)
    tensor = method(rows.as_tensor(content), "detach")
    if example(tensor).dim() > 1 or (dtype is None and example(tensor).dtype != torch.get_default_dtype()):
        context.require_rows(
            content, "AssumptionFailed"
        )  # With no items to go by, it is a vector of the default dtype.
    if dtype is None and example(tensor).is_floating_point() and (not isinstance(content, Stacked) or content.listed):
        dtype = torch.get_default_dtype()
    return method(
        tensor, "to", device=device or torch.get_default_device(), dtype=dtype or example(tensor).dtype, copy=True
    )


def _in_one_type(context: Context, content: Stacked, dtype: torch.dtype | None) -> Stacked:
    """One item of the wider type is enough to give `torch.tensor` that dtype."""
    if dtype is None:
        if example(content.tensor).dtype not in (torch.get_default_dtype(), torch.float64, torch.int64):
            raise Declined(*MIXED_TYPES)
        context.require_of_rows(replace(content, flags={Trait.WIDE: content.flags[Trait.WIDE]}), "any")
    return replace(content, flags={})


def _is_traced(data: Value) -> bool:
    if type(data) in (ListVariable, TupleVariable):
        return all(_is_traced(plain(item)) for item in data.items)
    return values.is_number(data) or values.is_tensor(data)


@handles("new_tensor")
def _new_tensor(context: Context, like: Value, data: Value, dtype: Value = None, device: Value = None) -> Any:
    return _tensor(context, data, dtype or example(like).dtype, device or example(like).device)


for _class, _dtype in (
    (torch.LongTensor, torch.int64),
    (torch.IntTensor, torch.int32),
    (torch.BoolTensor, torch.bool),
    (torch.FloatTensor, torch.float32),
    (torch.DoubleTensor, torch.float64),
    (torch.Tensor, None),
):
    handles(_class)(
        lambda context, data, dtype=_dtype: (
            NotImplemented
            if values.is_number(data)
            else _tensor(context, data, dtype or torch.get_default_dtype(), "cpu")
        )
    )
