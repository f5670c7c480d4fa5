"""Lists among a frame's arguments, packed into tensors before the frame runs.

Dynamo guards on the length of a list, so each new length would compile again. Instead the frame gets one
more, hidden, argument that holds the packed lists, and the trace reads that where it would read a list.
The real arguments stay as they are, so the frame is still right if it runs uncompiled.
"""

import ast
import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.source import GetItemSource, LocalSource
from torch._dynamo.variables import VariableTracker

from jagfuse.capture import lists, rows, values
from jagfuse.capture.session import Session
from jagfuse.capture.variables import Opaque, RowsVariable, Site, wrap

HIDDEN = "jagfuse_packed"
# A shorter list of tensors of one shape is more likely features or layers than rows, unless its length changes.
MIN_UNIFORM_ITEMS = 16

Path = tuple[str, tuple[Any, ...]]
"""An argument's name, and the getters that lead from it to a list."""


@dataclass
class PackedList:
    path: Path
    site: Site
    layout: lists.Layout = lists.OTHER
    is_wanted: bool = True

    def pack(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """The layout as text, for Dynamo to guard on, and then the tensors."""
        items: Any = _follow(self.path, arguments) if self.is_wanted else None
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
    code: Any = None
    """The function's code with the hidden argument, once something is packed."""

    def pack(self, arguments: Mapping[str, Any]) -> list[tuple[Any, ...]]:
        return [each.pack(arguments) for each in self.lists.values()]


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
    is_uniform = "pieces" not in packed[0] and "numbers" not in packed[0] and "lists" not in packed[0]
    if not packed[0] or (is_uniform and length < MIN_UNIFORM_ITEMS and not (beside_rows or has_changed)):
        return
    packing.lists[name] = candidate
    if HIDDEN in arguments:
        arguments[HIDDEN].append(packed)
    else:
        session.wants_packing = True
    session.restart(output)


def packed_variable(session: Session, tx: Any, source: Any, copies: Any) -> RowsVariable | None:
    """What stands for the list at `source`, if it is packed."""
    packing, arguments = session.packing, tx.output.root_tx.f_locals
    if HIDDEN not in arguments or not session.lifts or (found := packing.lists.get(source.name)) is None:
        return None
    if found.site in session.disabled:
        return None
    place = list(packing.lists).index(source.name)
    record = GetItemSource(LocalSource(HIDDEN, is_input=True), place)
    parts = (
        VariableTracker.build(tx, part, GetItemSource(record, at)).realize()
        for at, part in enumerate(arguments[HIDDEN][place])
    )
    if not (text := next(parts).as_python_constant()):
        return None
    is_list, layout = ast.literal_eval(text)
    session.packed_sites.add(found.site)

    def watched(tensors: Iterator[Any]) -> Iterator[Any]:
        for tensor in tensors:
            copies.note_packed(found.site, values.example(tensor))
            yield tensor

    return RowsVariable(
        [_rows(layout, watched(parts), found.site)], list if is_list else tuple, [found.site], source=source
    )


def _rows(layout: lists.Layout, tensors: Iterator[Any], site: Site) -> rows.Rows:
    name, *details = layout
    if name in ("numbers", "stacked"):
        return rows.Stacked(next(tensors), name == "numbers")
    if name in ("lists", "pieces"):
        return rows.Pieces(next(tensors), details[-1] if details else 0, next(tensors), name == "lists")
    if name == "other":
        return rows.Repeated(
            Opaque([site], "a field of a list's items is neither numbers nor tensors of one kind"), None
        )
    fields = tuple(_rows(each, tensors, site) for each in details[1])
    return rows.Records(
        {"list": list, "tuple": tuple, "dict": dict}[name], fields, lambda item: wrap(item, [site]), details[0]
    )
