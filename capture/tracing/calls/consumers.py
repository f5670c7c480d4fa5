"""Calls that turn rows into a tensor."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.variables import ListVariable, TupleVariable

from jagfuse.capture.tracing import rows, values
from jagfuse.capture.tracing.audit.doubts import MIXED_TYPES, Trait
from jagfuse.capture.tracing.calls.numbers import as_number
from jagfuse.capture.tracing.calls.table import handles
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.rows import Pieces, Stacked
from jagfuse.capture.tracing.values import Value, call, example, method, plain
from jagfuse.capture.tracing.variables import RowsVariable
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
    if not isinstance(sequences, RowsVariable) or padding_side not in ("left", "right"):
        return NotImplemented
    content = _tensors(context, sequences)
    if isinstance(content, Stacked) or content.dim:
        return _stack(context, sequences, 0 if batch_first else 1)
    longest = as_number(context, method(method(content.lengths, "amax", 0), "clamp", 0, values.size(content.tensor)))
    call(check_that, call(operator.ge, longest, 0))
    trailing = [values.size(content.tensor, dim) for dim in range(1, example(content.tensor).dim())]
    fill = (
        padding_value
        if example(content.tensor).is_floating_point() or not isinstance(padding_value, float)
        else int(padding_value)
    )
    padded = method(content.tensor, "new_full", [content.count(), longest, *trailing], fill)

    def place(index: Value, piece: Value) -> None:
        length = values.size(piece)
        start = values.subtract(longest, length) if padding_side == "left" else 0
        method(call(body_ops.narrow, call(body_ops.subscript, padded, index), 0, start, length), "copy_", piece)

    context.map_rows(context.site(), content, place, "pad_sequence became one kernel over all rows")
    return padded if batch_first else _fresh(method(padded, "transpose", 0, 1))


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
    if dtype is None and example(tensor).dtype != torch.get_default_dtype():
        context.require_rows(content, "AssumptionFailed")  # With no items to go by, torch takes the default dtype.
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
    (torch.FloatTensor, torch.float32),
):
    handles(_class)(
        lambda context, data, dtype=_dtype: (
            NotImplemented if values.is_number(data) else _tensor(context, data, dtype, "cpu")
        )
    )
