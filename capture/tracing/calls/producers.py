"""Calls that make rows, or pass them on."""

import itertools
import operator
from typing import Any

import numpy
import torch
from torch._dynamo.variables import ListVariable, RangeVariable, TupleVariable
from torch._dynamo.variables.base import ValueMutationNew

from jagfuse.capture.tracing import arrays, rows, values
from jagfuse.capture.tracing.audit import numpy_scalars
from jagfuse.capture.tracing.audit.doubts import UNKNOWN
from jagfuse.capture.tracing.audit.trace import write_targets
from jagfuse.capture.tracing.calls.numbers import as_number, read_item
from jagfuse.capture.tracing.calls.table import Handler, handles
from jagfuse.capture.tracing.context import MAX_STEP, Context
from jagfuse.capture.tracing.rows import Pieces, Range, Records, RowSequence, Stacked
from jagfuse.capture.tracing.values import Value, call, example, method
from jagfuse.capture.tracing.variables import Opaque, Refusal, RowsVariable, wrap
from jagfuse.ir import row_loop
from jagfuse.ir.compat.tensors import ragged_dim

SPLIT_MESSAGE = "the sizes given to split do not add up to the size of the tensor"


def _is_unpacked_at_once() -> bool:
    tx = values.translator()
    return tx.instructions[tx.instruction_pointer].opname == "UNPACK_SEQUENCE"


@handles("tolist")
def _tolist(context: Context, tensor: Value) -> Any:
    if arrays.is_array(tensor) and context.may_lift() and not _is_unpacked_at_once():
        tensor = arrays.tensor_behind(tensor)
    if not (values.is_tensor(tensor) and context.may_lift()) or _is_unpacked_at_once():
        return NotImplemented
    if example(tensor).is_complex() or example(tensor).dtype == torch.uint64:
        return NotImplemented
    if not example(tensor).dim():
        return read_item(context, tensor)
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
    if values.is_tensor(tensor) and context.is_rows(tensor):
        return context.lifted(Stacked(tensor if dim == 0 else method(tensor, "movedim", dim, 0)), tuple)
    nested = example(tensor)
    if getattr(nested, "layout", None) != torch.jagged or dim != 0 or nested.lengths() is not None:
        return NotImplemented
    items, offsets = method(tensor, "values"), method(tensor, "offsets")
    ragged, lengths = ragged_dim(nested) - 1, method(method(offsets, "diff"), "long")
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
    if not isinstance(sizes, RowsVariable) or not -example(tensor).dim() <= dim < example(tensor).dim():
        return NotImplemented
    lengths, dim = rows.as_tensor(sizes.take()), dim % example(tensor).dim()
    if example(lengths).dim() != 1 or example(lengths).is_floating_point():
        return NotImplemented
    source, lengths = values.node_of(lengths), method(lengths, "long")
    context.body.check(
        context.site(), row_loop.partition, lengths, values.size(tensor, dim), "RuntimeError", SPLIT_MESSAGE
    )
    pieces = Pieces(tensor, dim, lengths)
    return context.lifted(pieces.beside(context.first_splits.setdefault(source, pieces)), tuple, [sizes])


@handles(range)
def _range(context: Context, *bounds: Value) -> Any:
    if all(type(bound) is int for bound in bounds) or not (context.may_lift() and all(map(values.is_integer, bounds))):
        return NotImplemented
    start, stop, step = (*[0] * (len(bounds) == 1), *bounds, 1)[:3]
    if type(step) is not int or not 0 < abs(step) <= MAX_STEP:
        return NotImplemented
    start, stop = (as_number(context, bound) for bound in (start, stop))
    span = values.subtract(stop, start) if step > 0 else values.subtract(start, stop)
    count = span if abs(step) == 1 else call(operator.floordiv, values.add(span, abs(step) - 1), abs(step))
    return context.lifted(Range(start, values.at_least_zero(count), step), range)


def _together(context: Context, iterables: tuple[Value, ...]) -> list[RowSequence] | None:
    """The rows of each, if all have some."""
    kinds = (ListVariable, TupleVariable, RangeVariable)
    if not context.may_lift():
        return None
    others = [each for each in iterables if not (context.is_rows(each) or context.routed_options(each))]
    if any(type(each) not in kinds for each in others):
        return None
    sequences = [each for each in others if type(each) in kinds[:2]]
    if not all(map(values.holds_data, sequences)):
        return None
    certain = len(others) < len(iterables)
    found = {id(each): context.as_rows(each, certain) for each in sequences}
    if not certain or None in found.values():
        return None
    contents = [found.get(id(each)) or context.as_rows(each) for each in iterables]
    return None if None in contents else contents  # type: ignore[return-value]


def _records(
    context: Context, fields: list[RowSequence], count: Value, kind: type, sources: tuple[Value, ...]
) -> RowsVariable:
    sites = context.lifted(fields[0], kind, sources).sites
    content = Records(tuple, tuple(fields), lambda item: wrap(item, sites), length=count)
    return RowsVariable([content], kind, sites).reading(sources)


@handles(zip)
def _zip(context: Context, *iterables: Value, strict: Value = False) -> Any:
    if not iterables or (fields := _together(context, iterables)) is None:
        return NotImplemented
    count = fields[0].count()
    for field in fields[1:]:
        if strict and not values.holds(operator.eq, count, field.count()):
            equal = call(operator.eq, count, field.count())
            context.require(equal, "ValueError", "zip() arguments differ in length")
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
    if type(sequence) is ListVariable and context.may_lift() and values.holds_data(sequence):
        context.as_rows(sequence)
    if isinstance(sequence, RangeVariable) and context.may_lift() and (content := context.as_rows(sequence)):
        sequence = context.lifted(content, range)
    if context.body.is_open and context.is_rows(sequence) and values.is_tensor(sequence):
        return values.method(sequence, "flip", 0)  # Older versions of torch would first ask for its length.
    if not isinstance(sequence, RowsVariable):
        return NotImplemented
    return sequence.derived(sequence.take().reversed(), reversed)


@handles(itertools.accumulate)
def _accumulate(context: Context, numbers: Value, *, initial: Value = None) -> Any:
    if not isinstance(numbers, RowsVariable):
        return NotImplemented
    content = numbers.take() if initial is None else rows.join([rows.from_items([initial]), numbers.take()])
    tensor = rows.as_tensor(content)
    # The first sum is the first item itself, which shows if that is a bool or a tensor.
    if example(tensor).dim() != 1 or example(tensor).dtype == torch.bool:
        numbers.refuse()
    if isinstance(content, Stacked) and not content.listed:
        sums = method(tensor, "cumsum", 0, dtype=example(tensor).dtype)
        context.ledger.note_alias(sums, tensor)
        context.ledger.copies.watch(numbers.sites, example(sums))
        return numbers.derived(
            Stacked(sums, apart=True, flags=dict.fromkeys(content.flags, UNKNOWN)), itertools.accumulate
        )
    require_small_sum(context, tensor)
    return numbers.derived(Stacked(method(tensor, "cumsum", 0), True), itertools.accumulate)


def require_small_sum(context: Context, numbers: Value) -> None:
    """Python's integers have no limit, and a tensor's wrap."""
    if example(numbers).dtype == torch.int64:
        size = method(method(method(numbers, "double"), "abs"), "sum")
        context.require(call(operator.lt, size, 2.0**62), "AssumptionFailed", "a sum of integers may pass 64 bits")


@handles(len)
def _len(context: Context, sequence: Value) -> Any:
    return (
        sequence.rows.count()
        if isinstance(sequence, RowsVariable) and sequence.kind in (list, tuple, range, numpy.ndarray)
        else NotImplemented
    )


@handles(type)
def _type(context: Context, value: Value) -> Any:
    _require_known_type(context, value)
    return NotImplemented


def _require_known_type(context: Context, value: Value) -> None:
    if context.body.is_open:
        context.require_one_type(value)
    if (sites := context.ledger.numpy_scalars.sites) and row_loop.is_data_dependent(_number_in(value)):
        Opaque(sites, numpy_scalars.SHOWS[0]).refuse()


def _number_in(value: Value) -> Any:
    return example(value) if values.is_number(value) else 0


@handles(isinstance, torch.is_tensor)
def _isinstance(context: Context, value: Value, kinds: Value = None) -> Any:
    _require_known_type(context, value)
    if not isinstance(value, RowsVariable):
        return NotImplemented
    return kinds is not None and issubclass(value.kind, kinds.as_python_constant())


def drained(context: Context, iterable: Value, may_stop: bool = False) -> Value:
    """A generator expression over rows is run to its end, as if it were a list comprehension.

    If eager `may_stop` before the end, it must change nothing.
    """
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
    graph = context.output.graph
    earlier = set(graph.nodes)
    values.variable(list).call_function(values.translator(), [iterable], {})
    nodes = [node for node in graph.nodes if node not in earlier]
    nodes += [inner for node in nodes if "body" in node.meta for inner in node.meta["body"].graph.nodes]
    if may_stop and isinstance(result, RowsVariable) and any(map(write_targets, nodes)):
        raise Refusal(result, "`any` or `all` may stop before a later row changes a tensor")
    return result


def _converter(kind: type) -> Handler:
    def convert(context: Context, iterable: Value) -> Any:
        if isinstance(iterable := drained(context, iterable), RowsVariable):
            return iterable.derived(iterable.take(), kind)
        return kind(iterable.items) if type(iterable) is ListVariable and iterable.source is None else NotImplemented

    return convert


handles(list)(_converter(list))
handles(tuple)(_converter(tuple))
