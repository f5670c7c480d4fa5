"""Sequences with one item for each row, of a length that need not be known while tracing."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch._dynamo.variables import ConstDictVariable, ListVariable, TupleVariable
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.lists import SizeVariable
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jagfuse.capture.entry import objects
from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.audit.doubts import MIXED_TYPES, UNKNOWN, Trait
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value, call, example, method, node_of, size
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import expression, same


class RowSequence:
    container: ClassVar[type] = list
    """What eager has, where these rows are themselves an item."""

    def count(self) -> Value:
        raise NotImplementedError

    def item(self, index: Value) -> "Value | RowSequence":
        """Inside a loop body. An item that is itself a list is given as rows."""
        raise NotImplementedError

    def item_at(self, index: int) -> "Value | RowSequence":
        """Outside any loop body, for an index that is known to be in range."""
        raise Declined("an item of the list is used outside a loop")

    def part(self, start: Value, count: Value, step: int) -> "RowSequence":
        return Strided(self, start, count, step)

    def reversed(self) -> "RowSequence":
        return Reversed(self, values.subtract(self.count(), 1), self.count(), -1)


@dataclass(frozen=True)
class Range(RowSequence):
    start: Value
    length: Value
    step: int = 1

    def count(self) -> Value:
        return self.length

    def item(self, index: Value) -> Value:
        return values.add(self.start, values.multiply(index, self.step))

    item_at = item

    def part(self, start: Value, count: Value, step: int) -> RowSequence:
        return Range(self.item(start), count, self.step * step)

    def reversed(self) -> RowSequence:
        return self.part(values.subtract(self.length, 1), self.length, -1)


@dataclass(frozen=True)
class Strided(RowSequence):
    rows: RowSequence
    start: Value
    length: Value
    step: int

    def count(self) -> Value:
        return self.length

    def item(self, index: Value) -> Any:
        return self.rows.item(Range(self.start, self.length, self.step).item(index))


class Reversed(Strided):
    """All of `rows`, from the last to the first."""


@dataclass(frozen=True)
class Held(RowSequence):
    """Rows whose items are all in one tensor."""

    tensor: Value
    _: KW_ONLY
    apart: bool = False
    """Whether, in eager, each item is a tensor of its own. Otherwise they are views of `tensor`, made all at once."""
    flags: Mapping[Trait, Value] = field(default_factory=dict)
    """For each trait that only some items have: a tensor that says which, or `UNKNOWN`."""
    has_history: bool = field(default_factory=torch.is_grad_enabled)
    """Whether the views were made with gradients on."""
    first_version: int = field(init=False)
    first_layout: tuple[Any, ...] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "first_version", version_of(example(self.tensor)))
        object.__setattr__(self, "first_layout", _layout(self.tensor))

    def _taken(self, item: Value, index: Value = None) -> Value:
        """Notes what eager knows of `item`: the one at `index` in a body, or else some that are taken outside."""
        book, whole = ledger(), example(self.tensor)
        for trait, flags in self.flags.items():
            if index is None and trait is Trait.WIDE:
                raise Declined(*MIXED_TYPES)
            is_known = index is not None and flags is not UNKNOWN
            book.doubts.note(trait, item, Stacked(flags, True).item(index) if is_known else UNKNOWN)
        if values.is_tensor(item):
            book.modes.note_move(example(item), [whole])
            if self.apart:
                book.reach.note_pick(example(item), whole)
            elif self.has_history and index is not None:
                book.modes.note_row(node_of(item), whole, self.first_version)
        return item


@dataclass(frozen=True)
class Stacked(Held):
    """The slices of a tensor along its first dimension; or, if `listed`, what `tolist()` gives."""

    listed: bool = False

    def count(self) -> Value:
        return size(self.tensor)

    def item(self, index: Value) -> Any:
        row = call(body_ops.subscript, self.tensor, index)
        if self.listed and example(row).dim():
            return self._inner(row)
        return self._taken(call(body_ops.item, row) if self.listed else row, index)

    def item_at(self, index: int) -> Any:
        row = method(self.tensor, "select", 0, index)
        if self.listed and example(row).dim():
            return self._inner(row)
        return self._taken(method(row, "item") if self.listed else row)

    def reversed(self) -> RowSequence:
        if not self.listed or self.flags:
            return super().reversed()
        return replace(self, tensor=method(self.tensor, "flip", 0))

    def _inner(self, numbers: Value) -> RowSequence:
        return Stacked(numbers, True, flags=dict.fromkeys(self.flags, UNKNOWN))

    def part(self, start: Value, count: Value, step: int) -> RowSequence:
        if step != 1:
            return super().part(start, count, step)
        tensor = call(torch.ops.aten.slice.Tensor, self.tensor, 0, start, values.add(start, count))
        return replace(self, tensor=self._taken(tensor), flags=dict.fromkeys(self.flags, UNKNOWN))


@dataclass(frozen=True)
class Pieces(Held):
    """`tensor.split(lengths.tolist(), dim)`; or, if `listed`, each piece's `tolist()`."""

    dim: int
    lengths: Value
    listed: bool = False
    edges: dict[Any, Value] = field(default_factory=dict, init=False, compare=False)
    container = tuple

    def beside(self, other: "Pieces") -> "Pieces":
        """For the same lengths. The two then read each edge once, so their pieces are known to be equally long."""
        object.__setattr__(self, "edges", other.edges)
        return self

    def count(self) -> Value:
        return size(self.lengths)

    def item(self, index: Value) -> Any:
        length = Stacked(self.lengths, True).item(index)
        piece = call(row_loop.piece, self.tensor, self.dim, self.lengths, index, length)
        return Stacked(piece, True) if self.listed else self._taken(piece, index)

    def item_at(self, index: int) -> Any:
        start, stop = (self._edge(place) for place in (index, values.add(index, 1)))
        call(check_that, call(operator.le, start, stop))
        piece = call(torch.ops.aten.slice.Tensor, self.tensor, self.dim, start, stop)
        return Stacked(piece, True) if self.listed else self._taken(piece)

    def _edge(self, place: Value) -> Value:
        """Where piece `place` starts. Each edge is read once, and all from one tensor."""
        if place == 0:
            return 0
        if None not in self.edges:
            self.edges[None] = method(self.lengths, "cumsum", 0)
        if (key := expression(example(place))) not in self.edges:
            edge = self.edges[key] = Stacked(self.edges[None], True).item_at(values.subtract(place, 1))
            call(check_that, call(operator.ge, edge, 0))
        if not statically_known_true(example(self.edges[key]) <= example(size(self.tensor, self.dim))):
            call(check_that, call(operator.le, self.edges[key], size(self.tensor, self.dim)))
        return self.edges[key]


@dataclass(frozen=True)
class Splits(RowSequence):
    """Each item is itself a `Pieces`, along `dim`."""

    tensors: RowSequence
    dim: int
    lengths: RowSequence
    apart: bool

    def count(self) -> Value:
        return self.lengths.count()

    def item(self, index: Value) -> RowSequence:
        return Pieces(self.tensors.item(index), self.dim, self.lengths.item(index), apart=self.apart)


@dataclass(frozen=True)
class Shaped(RowSequence):
    """Tensors that differ in several dimensions. `flat` has the elements of each, and `sizes` their shapes."""

    flat: Pieces
    sizes: tuple["Stacked | Value", ...]
    """For each dimension, a size for each item or one for all."""

    def count(self) -> Value:
        return self.flat.count()

    def item(self, index: Value) -> Value:
        shape = [each.item(index) if isinstance(each, Stacked) else each for each in self.sizes]
        return call(body_ops.unflattened, self.flat.item(index), shape)


@dataclass(frozen=True)
class Groups(RowSequence):
    """Each item is a list or a tuple of the next few of `members`."""

    members: RowSequence
    starts: Value
    lengths: Value
    kind: type
    wrap: Callable[[RowSequence, type], Value]

    def count(self) -> Value:
        return size(self.lengths)

    def item(self, index: Value) -> Value:
        if type(self.members) is Stacked and self.members.listed:
            return self.wrap(Pieces(self.members.tensor, 0, self.lengths, True).item(index), self.kind)
        start, length = (Stacked(each, True).item(index) for each in (self.starts, self.lengths))
        call(check_that, call(operator.ge, length, 0))
        return self.wrap(Strided(self.members, start, length, 1), self.kind)


@dataclass(frozen=True)
class Repeated(RowSequence):
    value: Value
    length: Value

    def count(self) -> Value:
        return self.length

    def item(self, index: Value) -> Value:
        return self.value

    item_at = item

    def part(self, start: Value, count: Value, step: int) -> RowSequence:
        return Repeated(self.value, count)

    def reversed(self) -> RowSequence:
        return self


@dataclass(frozen=True)
class Records(RowSequence):
    """Each item is a tuple, a list, or a dict or an object with the given `keys`, of one item from each of `fields`."""

    kind: type
    fields: tuple[RowSequence, ...]
    wrap: Callable[[Any], Value]
    """Makes a variable of a field's item."""
    keys: tuple[Any, ...] = ()
    length: Value = None
    cls: Value = None
    """If `kind` is `object`, the class of the items."""

    def count(self) -> Value:
        return next(count for count in (self.length, *(each.count() for each in self.fields)) if count is not None)

    def columns(self) -> list[RowSequence]:
        """The fields, each of which knows its length."""
        return [replace(each, length=self.count()) if isinstance(each, Repeated) else each for each in self.fields]

    def item(self, index: Value) -> Value:
        return self._record([each.item(index) for each in self.fields])

    def item_at(self, index: int) -> Value:
        index = values.add(self.count(), index) if index < 0 and self.length is not None else index
        return self._record([each.item_at(index) for each in self.fields])

    def _record(self, items: Sequence[Any]) -> Value:
        items = [self.wrap(item) for item in items]
        if self.kind is object:
            return values.inline(objects.build, self.cls, self.keys, items)
        if self.kind is torch.Size:
            return SizeVariable(items)
        if self.kind is dict:
            return ConstDictVariable(
                dict(zip(map(values.variable, self.keys), items, strict=True)), mutation_type=ValueMutationNew()
            )
        return TupleVariable(items) if self.kind is tuple else ListVariable(items, mutation_type=ValueMutationNew())


def held_in(rows: RowSequence) -> Iterator[Stacked | Pieces]:
    if isinstance(rows, Stacked | Pieces):
        yield rows
    for inner in (*getattr(rows, "fields", ()), *vars(rows).values()):
        yield from held_in(inner) if isinstance(inner, RowSequence) else ()


def is_stale(rows: RowSequence) -> bool:
    """Whether views that are taken now would differ from those that eager took when it made `rows`."""
    for views in (each for each in held_in(rows) if not each.apart):
        gains_history = torch.is_grad_enabled() and not views.has_history and example(views.tensor).requires_grad
        if gains_history or not all(map(same, _layout(views.tensor), views.first_layout)):
            return True
    return False


def _layout(tensor: Value) -> tuple[Any, ...]:
    return example(tensor).dim(), *example(tensor).shape, *example(tensor).stride()


def as_tensor(rows: RowSequence) -> Value:
    """The numbers in `rows`, which must be of one type."""
    if isinstance(rows, Held) and Trait.WIDE in rows.flags:
        raise Declined(*MIXED_TYPES)
    if isinstance(rows, Reversed):
        return method(as_tensor(rows.rows), "flip", 0)
    if isinstance(rows, Range):
        return values.add(values.multiply(call(torch.arange, rows.length), rows.step), rows.start)
    if isinstance(rows, Repeated) and values.is_number(rows.value):
        return call(
            torch.full, [rows.length], rows.value, dtype=row_loop.SCALAR_DTYPES[row_loop.kind_of(example(rows.value))]
        )
    if isinstance(rows, Stacked) and (rows.listed or example(rows.tensor).dim() == 1):
        return rows.tensor
    raise Declined("the list does not hold numbers")


def from_items(items: Sequence[Value], sites: Iterable[Site] = ()) -> RowSequence:
    """The rows that hold copies of a few numbers or tensors."""
    if not (all(map(values.is_number, items)) or all(map(values.is_tensor, items))):
        raise Declined("a list mixes kinds of items", "keep tensors and numbers in lists of their own")
    return join([_alone(item) for item in items], sites)


def _alone(item: Value) -> Stacked:
    flags = {trait: UNKNOWN for trait in Trait if ledger().doubts.differs(trait, item)}
    if values.is_number(item):
        dtype = row_loop.SCALAR_DTYPES[row_loop.kind_of(example(item))]
        return Stacked(call(torch.full, [1], item, dtype=dtype), True, flags=flags)
    row = method(item, "unsqueeze", 0)
    ledger().modes.note_move(example(row), [example(item)])
    return Stacked(row, apart=True, flags=flags)


def join(parts: Sequence[RowSequence], sites: Iterable[Site] = ()) -> RowSequence:
    """`parts`, one after another. `sites` made the list."""
    if len(parts) == 1:
        return parts[0]
    parts = [Stacked(as_tensor(part), True) if isinstance(part, Range | Repeated) else part for part in parts]
    usable = [part for part in parts if isinstance(part, Stacked | Pieces)]
    if (
        len(usable) < len(parts)
        or len({(part.listed, example(part.tensor).dtype, len(_item_shape(part))) for part in usable}) > 1
    ):
        raise Declined("a list mixes kinds of items", "give all of its items one type and one number of dimensions")
    shapes = [_item_shape(part) for part in usable]
    ragged = [
        dim
        for dim, sizes in enumerate(zip(*shapes, strict=True))
        if any(n is None or not same(n, sizes[0]) for n in sizes)
    ]
    if len(ragged) > 1:
        raise Declined("the items of a list differ in more than one dimension")
    tensors = [example(part.tensor) for part in usable]
    flags = {trait: UNKNOWN for part in usable for trait in part.flags}
    flags |= {Trait.LEARNS: UNKNOWN} if len({tensor.requires_grad for tensor in tensors}) > 1 else {}
    joined: Stacked | Pieces
    if ragged:
        pieces = [as_pieces(part, ragged[0]) for part in usable]
        device = example(pieces[0].lengths).device
        lengths = call(torch.cat, [method(each.lengths, "to", device) for each in pieces])
        joined = replace(
            pieces[0], tensor=call(torch.cat, [each.tensor for each in pieces], ragged[0]), lengths=lengths
        )
        tensors += [example(each.tensor) for each in pieces]
    else:
        joined = replace(usable[0], tensor=call(torch.cat, [part.tensor for part in usable]))
    if not joined.listed:
        ledger().note_alias(joined.tensor, *tensors)
        repeats = ledger().copies.may_share(tensors[: len(usable)])
        ledger().copies.watch(sites, example(joined.tensor), repeats=repeats)
    return replace(joined, apart=True, flags=flags)


def _item_shape(rows: "Stacked | Pieces") -> list[Any]:
    shape = example(rows.tensor).shape
    return (
        list(shape[1:])
        if isinstance(rows, Stacked)
        else [None if dim == rows.dim else n for dim, n in enumerate(shape)]
    )


def as_pieces(rows: "Stacked | Pieces", dim: int) -> Pieces:
    if isinstance(rows, Pieces):
        return rows
    lengths = call(
        torch.full, [rows.count()], size(rows.tensor, dim + 1), dtype=torch.long, device=example(rows.tensor).device
    )
    return Pieces(method(method(rows.tensor, "movedim", 0, dim), "flatten", dim, dim + 1), dim, lengths, rows.listed)


def item_rank(rows: Stacked | Pieces) -> int:
    return len(_item_shape(rows))
