"""Lists among a frame's arguments, packed into tensors before the frame runs.

Dynamo guards on the length of a list, so each new length would compile again. Instead the frame gets one
more, hidden, argument that holds the packed lists, and the trace reads that where it would read a list.
The real arguments stay as they are, so the frame is still right if it runs uncompiled.
"""

import ast
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.source import GetItemSource, LocalSource
from torch._dynamo.variables import ConstDictVariable, ListVariable, UserDefinedObjectVariable, VariableTracker

from jagfuse.capture.entry import lists
from jagfuse.capture.entry.lists import HIDDEN
from jagfuse.capture.records import skip_code
from jagfuse.capture.tracing import rows, values
from jagfuse.capture.tracing.audit.doubts import UNKNOWN, Trait
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.handover import Lengths
from jagfuse.capture.tracing.session import Session
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.variables import Opaque, RowsVariable, wrap

# A shorter list of tensors of one shape is more likely features or layers than rows, unless its length changes.
MIN_UNIFORM_ITEMS = 16

NOT_PACKABLE = "the items of the list cannot be packed into tensors", "give them one type, dtype, rank and device"

Path = tuple[str, tuple[Any, ...]]
"""An argument's name, and the getters that lead from it to a list."""


@dataclass
class PackedList:
    path: Path
    site: Site
    layout: lists.Layout = lists.NEW

    def pack(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """The layout as text, for Dynamo to guard on, and then the tensors."""
        items: Any = _follow(self.path, arguments)
        if type(items) not in (list, tuple):
            return ("",)
        layout, tensors = lists.pack(items, self.layout)
        if layout == lists.OTHER:
            return ("",)
        self.layout = layout
        return (_as_text(type(items) is list, layout), *tensors)


@functools.lru_cache(256)
def _as_text(is_list: bool, layout: lists.Layout) -> str:
    return repr((is_list, layout))


@dataclass
class Packing:
    """What is packed for one function."""

    lists: dict[str, PackedList] = field(default_factory=dict)
    seen_lengths: dict[str, int] = field(default_factory=dict)
    lengths: Lengths = field(default_factory=dict)
    code: Any = None
    """The function's code with the hidden argument, once something is packed."""

    def pack(self, arguments: Mapping[str, Any]) -> "Packed":
        return Packed(self, arguments)


class Packed:
    """The hidden argument. A list is packed when a guard first asks for it, so not for code that has no use for it."""

    def __init__(self, packing: Packing, arguments: Mapping[str, Any]) -> None:
        self._packing, self._arguments = packing, arguments
        self.done: dict[int, tuple[Any, ...]] = {}

    def __getitem__(self, place: int) -> tuple[Any, ...]:
        if place not in self.done:
            self.done[place] = [*self._packing.lists.values()][place].pack(self._arguments)
        return self.done[place]


skip_code(Packed.__getitem__.__code__)


def _path(source: str) -> Path | None:
    """From the way that Dynamo names a value, such as `L['batch']['ids']`."""
    getters: list[Any] = []
    try:
        node: Any = ast.parse(source, mode="eval").body
        while not isinstance(node, ast.Name):
            is_attribute = isinstance(node, ast.Attribute)
            key = node.attr if is_attribute else ast.literal_eval(node.slice)
            getters.insert(0, operator.attrgetter(key) if is_attribute else operator.itemgetter(key))
            node = node.value
    except (AttributeError, SyntaxError, ValueError):
        return None
    return (key, tuple(getters[1:])) if node.id == "L" and getters else None


def _follow(path: Path, arguments: Mapping[str, Any]) -> Any:
    value = arguments.get(path[0])
    try:
        for getter in path[1]:
            if isinstance(value, torch.nn.Module):  # its lists are settings, not data
                return None
            value = getter(value)
    except (AttributeError, LookupError, TypeError):
        return None
    return value


def is_data_argument(sequence: Any, root: Any) -> bool:
    """Whether a list comes from the caller of the frame `root`, and holds neither layers nor names."""
    path = sequence.source and _path(sequence.source.name)
    items: Any = path and path[0] not in root.f_code.co_freevars and _follow(path, root.f_locals)
    return type(items) in (list, tuple) and bool(items) and not (callable(items[0]) or isinstance(items[0], str))


def request_packing(session: Session, output: Any, sequence: Any, site: Site, beside_rows: bool) -> None:
    """Starts the trace again with `sequence` packed, if it can be and it looks like rows."""
    name, arguments, packing = sequence.source.name, output.root_tx.f_locals, session.packing
    if name in packing.lists or (path := _path(name)) is None or path[0] in output.root_tx.f_code.co_freevars:
        return
    candidate = PackedList(path, Site(name, site.where))
    with values.outside_trace():
        packed = candidate.pack(arguments)
    length = len(sequence.items)
    has_changed = packing.seen_lengths.setdefault(name, length) != length
    # Tensors that differ in several dimensions may be the levels of a pyramid.
    is_uniform = not any(f"('{name}'," in packed[0] for name in ("pieces", "numbers", "lists", "groups"))
    if not packed[0] or (is_uniform and length < MIN_UNIFORM_ITEMS and not (beside_rows or has_changed)):
        return
    packing.lists[name] = candidate
    if HIDDEN in arguments:
        arguments[HIDDEN].done[len(packing.lists) - 1] = packed
    else:
        session.wants_packing = True
    session.restart(output)


def packed_variable(session: Session, tx: Any, source: Any) -> RowsVariable | None:
    """What stands for the list at `source`, if it is packed."""
    packing, arguments = session.packing, tx.output.root_tx.f_locals
    if HIDDEN not in arguments or not session.lifts or (found := packing.lists.get(source.name)) is None:
        return None
    if found.site in session.disabled:
        return None
    place = list(packing.lists).index(source.name)
    record = GetItemSource(LocalSource(HIDDEN, is_input=True), place)
    with values.outside_trace():
        packed = arguments[HIDDEN][place]
    parts = (VariableTracker.build(tx, part, GetItemSource(record, at)).realize() for at, part in enumerate(packed))
    if not (text := next(parts).as_python_constant()):
        return None
    is_list, layout = ast.literal_eval(text)
    session.packed_sites.add(found.site)
    return RowsVariable([_rows(layout, parts, found.site)], list if is_list else tuple, [found.site], source=source)


def _rows(layout: lists.Layout, tensors: Iterator[Any], site: Site) -> rows.RowSequence:
    name, *details = layout
    if name == "numbers":
        return rows.Stacked(next(tensors), True)
    if name == "lists":
        return rows.Pieces(next(tensors), 0, next(tensors), True)
    if name in ("stacked", "pieces"):
        return _rows_of_tensors(tensors, site, *details)
    if name == "shaped":
        return _shaped_rows(tensors, site, *details)
    if name == "groups":
        edges, kind = (next(tensors), next(tensors)), lists.KINDS[details[0]]
        return rows.Groups(_rows(details[1], tensors, site), *edges, kind, lambda item, own: wrap(item, [site], own))
    if name == "same":
        return rows.Repeated(details[0], None)
    if name == "other":
        return rows.Repeated(
            Opaque([site], "a field of a list's items is neither numbers nor tensors of one kind"), None
        )
    cls = next(tensors) if name == "object" else None
    fields = tuple(_rows(each, tensors, site) for each in details[1])
    return rows.Records(lists.KINDS[name], fields, lambda item: wrap(item, [site]), details[0], cls=cls)


def _shaped_rows(
    tensors: Iterator[Any], site: Site, marks: tuple[str, ...], shape: tuple[Any, ...]
) -> rows.RowSequence:
    flat = [next(tensors), next(tensors)]
    sizes = tuple(rows.Stacked(next(tensors), True) if size is None else size for size in shape)
    return rows.Shaped(_rows_of_tensors(itertools.chain(flat, tensors), site, marks, 0), sizes)  # type: ignore[arg-type]


def _rows_of_tensors(
    tensors: Iterator[Any], site: Site, marks: tuple[str, ...], dim: int | None = None
) -> rows.RowSequence:
    joined, book = next(tensors), ledger()
    flags = {Trait.LEARNS: UNKNOWN} if lists.UNEVEN in marks else {}
    content: rows.Held = (
        rows.Stacked(joined, apart=True, flags=flags)
        if dim is None
        else rows.Pieces(joined, dim, next(tensors), apart=True, flags=flags)
    )
    book.copies.watch([site], values.example(joined), repeats=True)
    if lists.STRIDED in marks:
        book.copies.note_other_strides(values.example(joined))
    if lists.LEARNS in marks:
        reached = values.call(torch.ops.aten.alias.default, next(tensors))  # Dynamo drops an input that has no user.
        book.reach.note_packed(site, values.example(joined), values.node_of(reached))
    return content


def leaves(output: Any) -> list[Any]:
    """All that has been packed for the call that is being traced."""
    hidden = output.root_tx.f_locals.get(HIDDEN)
    return [] if hidden is None else [leaf for packed in hidden.done.values() for leaf in packed]


def changes_a_container(output: Any, packing: Packing) -> bool:
    """Whether the frame changes a container of the caller's, which may be a packed list or one of its items."""
    kinds = {list, *(leaf for leaf in leaves(output) if isinstance(leaf, type))}
    kinds |= {dict for each in packing.lists.values() if "'dict'" in repr(each.layout)}
    changed = [each for each in output.side_effects._get_modified_vars() if each.source is not None]
    containers = ListVariable | ConstDictVariable | UserDefinedObjectVariable
    return any(isinstance(each, containers) and each.python_type() in kinds for each in changed)
