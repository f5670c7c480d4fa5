"""The calls that make rows, pass them on, or consume them; and those that need help inside a loop body.

A handler returns the call's result, or `NotImplemented` to leave the call to Dynamo.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch._dynamo.variables import ListVariable, RangeVariable, SymNodeVariable, TupleVariable
from torch._dynamo.variables.base import ValueMutationNew

from jagfuse.capture import rows, values
from jagfuse.capture.context import MAX_STEP, Context
from jagfuse.capture.rows import Pieces, Range, Records, Rows, Stacked
from jagfuse.capture.values import Value, call, example, method, plain
from jagfuse.capture.variables import RowsVariable, wrap
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import same

Handler = Callable[..., Any]
HANDLERS: dict[Any, Handler] = {}
"""By function, or by the name of a tensor's method."""

SPLIT_MESSAGE = "the sizes given to split do not add up to the size of the tensor"


def handles(*keys: Any) -> Callable[[Handler], Handler]:
    return lambda handler: HANDLERS.update(dict.fromkeys(keys, handler)) or handler


def _is_unpacked_at_once() -> bool:
    tx = values.translator()
    return tx.instructions[tx.instruction_pointer].opname == "UNPACK_SEQUENCE"


@handles("tolist")
def _tolist(context: Context, tensor: Value) -> Any:
    if not (values.is_tensor(tensor) and context.may_lift()) or _is_unpacked_at_once() or example(tensor).is_complex():
        return NotImplemented
    if not example(tensor).dim():
        return _item(context, tensor)
    dtype = example(tensor).dtype
    wide = torch.float64 if dtype.is_floating_point else dtype if dtype == torch.bool else torch.int64
    return context.lifted(
        Stacked(method(method(tensor, "detach") if dtype.is_floating_point else tensor, "to", wide, copy=True), True),
        list,
    )


@handles("unbind", torch.unbind)
def _unbind(context: Context, tensor: Value, dim: Value = 0) -> Any:
    if not context.may_lift() or _is_unpacked_at_once() or type(dim) is not int:
        return NotImplemented
    if context.is_rows(tensor):
        return context.lifted(Stacked(tensor if dim == 0 else method(tensor, "movedim", dim, 0)), tuple)
    nested = example(tensor)
    if getattr(nested, "layout", None) != torch.jagged or dim != 0 or nested.lengths() is not None:
        return NotImplemented
    items, offsets = method(tensor, "values"), method(tensor, "offsets")
    ragged, lengths = nested._ragged_idx - 1, method(method(offsets, "diff"), "long")
    message = "the offsets of a nested tensor do not cover its values"
    context.body.check(
        context.site(), row_loop.partition, lengths, values.size(items, ragged), "AssumptionFailed", message
    )
    return context.lifted(Pieces(items, ragged, lengths), tuple)


@handles("split", "split_with_sizes", torch.split, torch.split_with_sizes)
def _split(context: Context, tensor: Value, sizes: Value = None, dim: Value = 0, **named: Value) -> Any:
    sizes = next(iter(named.values()), sizes)
    if not (values.is_tensor(tensor) and context.may_lift()) or _is_unpacked_at_once() or type(dim) is not int:
        return NotImplemented
    if type(sizes) in (ListVariable, TupleVariable) and sizes.source is not None:
        context.as_rows(sizes)
    if not isinstance(sizes, RowsVariable):
        return NotImplemented
    lengths, dim = rows.as_tensor(sizes.take()), dim % example(tensor).dim()
    if example(lengths).dim() != 1 or example(lengths).is_floating_point():
        return NotImplemented
    lengths = method(lengths, "long")
    context.body.check(
        context.site(), row_loop.partition, lengths, values.size(tensor, dim), "RuntimeError", SPLIT_MESSAGE
    )
    return context.lifted(Pieces(tensor, dim, lengths), tuple, [sizes])


@handles(range)
def _range(context: Context, *bounds: Value) -> Any:
    if all(type(bound) is int for bound in bounds) or not (context.may_lift() and all(map(values.is_integer, bounds))):
        return NotImplemented
    start, stop, step = (*[0] * (len(bounds) == 1), *bounds, 1)[:3]
    if type(step) is not int or not 0 < abs(step) <= MAX_STEP:
        return NotImplemented
    start, stop = (_number(context, bound) for bound in (start, stop))
    span = values.subtract(stop, start) if step > 0 else values.subtract(start, stop)
    count = span if abs(step) == 1 else call(operator.floordiv, values.add(span, abs(step) - 1), abs(step))
    return context.lifted(Range(start, values.at_least_zero(count), step), range)


def _number(context: Context, value: Value) -> Value:
    if not values.is_tensor(value):
        return value
    return call(body_ops.item, value) if context.body.is_open else method(value, "item")


def _together(context: Context, iterables: tuple[Value, ...]) -> list[Rows] | None:
    """The rows of each, if all have some."""
    kinds = (ListVariable, TupleVariable, RangeVariable)
    if not (context.may_lift() and all(context.is_rows(each) or type(each) in kinds for each in iterables)):
        return None
    sequences = [each for each in iterables if type(each) in kinds[:2]]
    if not all(map(values.holds_data, sequences)):
        return None
    certain = any(map(context.is_rows, iterables))
    found = {id(each): context.as_rows(each, certain) for each in sequences}
    if not certain or None in found.values():
        return None
    contents = [found.get(id(each)) or context.as_rows(each) for each in iterables]
    return None if None in contents else contents  # type: ignore[return-value]


def _records(
    context: Context, fields: list[Rows], count: Value, kind: type, sources: tuple[Value, ...]
) -> RowsVariable:
    sites = context.lifted(fields[0], kind, sources).sites
    return RowsVariable([Records(tuple, tuple(fields), lambda item: wrap(item, sites), length=count)], kind, sites)


@handles(zip)
def _zip(context: Context, *iterables: Value, strict: Value = False) -> Any:
    if not iterables or (fields := _together(context, iterables)) is None:
        return NotImplemented
    count = fields[0].count()
    for field in fields[1:]:
        if strict and not values.holds(operator.eq, count, field.count()):
            equal = call(operator.eq, count, field.count())
            context.body.check(
                context.site(), row_loop.assume, equal, True, "ValueError", "zip() arguments differ in length"
            )
        count = values.smaller(count, field.count())
    return _records(context, fields, count, zip, iterables)


@handles(enumerate)
def _enumerate(context: Context, iterable: Value, start: Value = 0) -> Any:
    if not values.is_number(start) or (fields := _together(context, (iterable,))) is None:
        return NotImplemented
    count = fields[0].count()
    return _records(context, [Range(start, count), *fields], count, enumerate, (iterable,))


@handles(itertools.pairwise)
def _pairwise(context: Context, iterable: Value) -> Any:
    if (fields := _together(context, (iterable,))) is None:
        return NotImplemented
    count = values.at_least_zero(values.subtract(fields[0].count(), 1))
    return _records(
        context, [fields[0].part(start, count, 1) for start in (0, 1)], count, itertools.pairwise, (iterable,)
    )


@handles(reversed)
def _reversed(context: Context, sequence: Value) -> Any:
    if isinstance(sequence, RangeVariable) and context.may_lift() and (content := context.as_rows(sequence)):
        sequence = context.lifted(content, range)
    if not isinstance(sequence, RowsVariable):
        return NotImplemented
    count = sequence.rows.count()
    return sequence.derived(sequence.take().part(values.subtract(count, 1), count, -1), reversed)


@handles(itertools.accumulate)
def _accumulate(context: Context, numbers: Value, *, initial: Value = None) -> Any:
    if not isinstance(numbers, RowsVariable):
        return NotImplemented
    content = numbers.take() if initial is None else rows.join([rows.from_items([initial]), numbers.take()])
    listed = not isinstance(content, Stacked) or content.listed
    return numbers.derived(Stacked(method(rows.as_tensor(content), "cumsum", 0), listed), itertools.accumulate)


@handles(len)
def _len(context: Context, sequence: Value) -> Any:
    return (
        sequence.rows.count()
        if isinstance(sequence, RowsVariable) and sequence.kind in (list, tuple, range)
        else NotImplemented
    )


@handles(isinstance)
def _isinstance(context: Context, value: Value, kinds: Value) -> Any:
    return issubclass(value.kind, kinds.as_python_constant()) if isinstance(value, RowsVariable) else NotImplemented


def drained(context: Context, iterable: Value) -> Value:
    """A generator expression over rows is run to its end, as if it were a list comprehension."""
    frame = getattr(iterable, "inline_tracer", None)
    if frame is None or frame.f_code.co_name != "<genexpr>":
        return iterable
    if not any(
        isinstance(value, RowsVariable) and not value.is_spent
        for value in frame.symbolic_locals.values()
        if value.is_realized()
    ):
        return iterable
    context.drained[id(frame)] = result = ListVariable([], mutation_type=ValueMutationNew())
    values.variable(list).call_function(values.translator(), [iterable], {})
    return result


def _converter(kind: type) -> Handler:
    def convert(context: Context, iterable: Value) -> Any:
        if isinstance(iterable := drained(context, iterable), RowsVariable):
            return iterable.derived(iterable.take(), kind)
        return kind(iterable.items) if type(iterable) is ListVariable and iterable.source is None else NotImplemented

    return convert


handles(list)(_converter(list))
handles(tuple)(_converter(tuple))


def _require_rows(context: Context, content: Rows, error: str) -> None:
    if not values.holds(operator.gt, content.count(), 0):
        some = call(operator.gt, content.count(), 0)
        context.body.check(context.site(), row_loop.assume, some, True, error, "a list of rows is empty")


def _reducer(builtin: Callable[..., Any], name: str) -> Handler:
    def reduce(context: Context, *args: Value) -> Any:
        if builtin in (max, min) and len(args) > 1:
            return _extreme_of(context, name, args)
        sequence = drained(context, args[0])
        if not isinstance(sequence, RowsVariable):
            return (
                NotImplemented
                if sequence is args[0]
                else values.variable(builtin).call_function(
                    values.translator(), [sequence, *map(values.variable, args[1:])], {}
                )
            )
        content = sequence.take()
        listed = not isinstance(content, Stacked) or content.listed
        tensor = content.tensor if builtin is sum and not listed else rows.as_tensor(content)  # type: ignore[attr-defined]
        if listed and example(tensor).dim() != 1:
            sequence.refuse()
        if builtin in (max, min):
            _require_rows(context, content, "ValueError")
        result = method(tensor, name, 0)
        result = _number(context, result) if listed or builtin in (any, all) else result
        return values.add(args[1], result) if args[1:] else result

    return reduce


for _builtin, _name in ((sum, "sum"), (max, "amax"), (min, "amin"), (any, "any"), (all, "all")):
    handles(_builtin)(_reducer(_builtin, _name))


def _extreme_of(context: Context, name: str, operands: tuple[Value, ...]) -> Any:
    """Python's `max` of 0-d tensors and symbolic numbers."""
    tensors = [example(each) for each in operands if values.is_tensor(each)]
    if not (context.body.is_open and tensors and any(isinstance(each, SymNodeVariable) for each in operands)):
        return NotImplemented
    fractional = (
        any(row_loop.kind_of(example(each)) is float for each in operands) and not tensors[0].is_floating_point()
    )
    dtype = torch.float64 if fractional else tensors[0].dtype
    first, *rest = (
        each if values.is_tensor(each) else call(body_ops.tensor_of, each, dtype, tensors[0].device)
        for each in operands
    )
    for other in rest:
        first = call(torch.maximum if name == "amax" else torch.minimum, first, other)
    return first


def _tensors(context: Context, sequence: Value) -> Stacked | Pieces:
    content = sequence.take()
    if not isinstance(content, Stacked | Pieces):
        content = context.map_rows(context.site(), content, lambda _, item: item)
    if not isinstance(content, Stacked | Pieces) or content.listed:
        raise Declined("the list does not hold tensors")
    _require_rows(context, content, "RuntimeError")
    return content


def _fresh(tensor: Value) -> Value:
    return method(tensor, "clone", memory_format=torch.contiguous_format)


def _uniform(context: Context, content: Stacked | Pieces) -> Value:
    """The items, stacked. Pieces must all be as long."""
    if isinstance(content, Stacked):
        return content.tensor
    length = _number(context, method(content.lengths, "amax", 0))
    equal = method(call(operator.eq, content.lengths, length), "all")
    context.body.check(
        context.site(), row_loop.assume, equal, True, "RuntimeError", "the rows of a list differ in size"
    )
    call(torch._check, call(operator.ge, length, 0))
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
    longest = _number(context, method(method(content.lengths, "amax", 0), "clamp", 0, values.size(content.tensor)))
    call(torch._check, call(operator.ge, longest, 0))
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
            if context.body.is_open and data_is_traced(data)
            else NotImplemented
        )
    content = data.take()
    tensor = method(rows.as_tensor(content), "detach")
    if dtype is None and example(tensor).is_floating_point() and (not isinstance(content, Stacked) or content.listed):
        dtype = torch.get_default_dtype()
    return method(
        tensor, "to", device=device or torch.get_default_device(), dtype=dtype or example(tensor).dtype, copy=True
    )


def data_is_traced(data: Value) -> bool:
    if type(data) in (ListVariable, TupleVariable):
        return all(data_is_traced(plain(item)) for item in data.items)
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


@handles("item")
def _item(context: Context, tensor: Value) -> Any:
    return call(body_ops.item, tensor) if context.body.is_open and values.is_tensor(tensor) else NotImplemented


def _scalar_conversion(convert: Callable[[Value], Value]) -> Handler:
    def handler(context: Context, value: Value) -> Any:
        if not context.body.is_open or not (values.is_tensor(value) or isinstance(value, SymNodeVariable)):
            return NotImplemented
        return convert(_number(context, value))

    return handler


def _is_a(kind: type, number: Value) -> bool:
    return row_loop.kind_of(example(number)) is kind


def truth(number: Value) -> Value:
    return number if _is_a(bool, number) else call(operator.ne, number, 0)


def _as_int(number: Value) -> Value:
    if _is_a(bool, number):
        return call(body_ops.item, call(body_ops.tensor_of, number, torch.int64))
    return number if _is_a(int, number) else call(torch.sym_int, number)


handles(int, operator.index)(_scalar_conversion(_as_int))
handles(float)(
    _scalar_conversion(lambda number: number if _is_a(float, number) else call(torch.sym_float, _as_int(number)))
)
handles(bool)(_scalar_conversion(truth))


def _in_body(stand_in: Callable[..., Any]) -> Handler:
    return lambda context, *args, **kwargs: call(stand_in, *args, **kwargs) if context.body.is_open else NotImplemented


def _with_matching_target(loss: Callable[..., Any]) -> Handler:
    """These compare the two shapes in Python. Broadcasting one to the other leaves that to run time."""

    def handler(context: Context, input: Value, target: Value, *args: Value, **kwargs: Value) -> Any:
        if not (context.body.is_open and values.is_tensor(input) and values.is_tensor(target)):
            return NotImplemented
        pairs = list(zip(example(input).shape, example(target).shape, strict=False))
        unknown = [all(map(row_loop.is_data_dependent, pair)) and not same(*pair) for pair in pairs]
        if example(input).dim() != example(target).dim() or not any(unknown):
            return NotImplemented
        shape = [values.size(input, dim) if differs else -1 for dim, differs in enumerate(unknown)]
        return call(loss, input, method(target, "expand", shape), *args, **kwargs)

    return handler


for _name in (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
):
    handles(getattr(F, _name))(_with_matching_target(getattr(F, _name)))

handles(F.scaled_dot_product_attention)(_in_body(body_ops.attention))
handles("narrow", torch.narrow)(_in_body(body_ops.narrow))
handles("logsumexp", torch.logsumexp, torch.special.logsumexp)(_in_body(body_ops.logsumexp))

_TAKE_SIZES = (
    "repeat",
    "expand",
    "view",
    "reshape",
    "select",
    "topk",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
)
TAKE_SIZES = {
    *_TAKE_SIZES,
    torch.zeros,
    torch.ones,
    torch.empty,
    torch.full,
    torch.arange,
    torch.select,
    torch.topk,
    torch.reshape,
    torch.nn.functional.pad,
}
"""These accept a 0-d tensor for an integer, but not while they are traced."""


def with_integers(value: Value) -> Value:
    if type(value) in (ListVariable, TupleVariable):
        return type(value)([values.variable(with_integers(plain(item))) for item in value.items])
    return call(body_ops.item, value) if values.is_tensor(value) and values.is_integer(value) else value
