"""Packs a Python list of rows into a few tensors. This runs outside the graph, on every call.

A layout says what the tensors are:

    ("numbers",)                 one tensor, whose `tolist()` is the list
    ("lists",)                   the numbers of all rows, and each row's length
    ("stacked", marks)           one tensor, whose slices are the items
    ("pieces", marks, dim)       the items joined along `dim`, and each one's size there
    ("shaped", marks, shape)     all elements, each item's number of them, and its sizes where `shape` has None
    (kind, keys, layouts)        each item is a tuple, list, dict or object, and each field is packed by itself
    ("groups", kind, layout)     each item is a list or tuple of any length: their starts, lengths and members
    ("same", constant)           nothing: each item is None, or one string
    ("other",)                   a field that cannot be packed, and so must not be used
"""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from jagfuse.capture.entry import objects
from jagfuse.capture.entry.unreached import drop_gradients

Layout = tuple[Any, ...]
OTHER: Layout = ("other",)
NEW: Layout = ("new",)
"""Stands for the layout of the call before, where there was none."""

LEARNS = "learns"
"""The items require gradients. One more tensor follows, in which the graph may mark some as not reached."""
UNEVEN = "uneven"
"""Only some of them do."""
WHO_LEARNS = "jagfuse_who_learns"
"""If so, the attribute of their marks that says which."""
STRIDED = "strided"
"""Some item is not contiguous."""

HIDDEN = "jagfuse_packed"
"""The parameter that a frame gains for its packed lists."""
ITEMS = "jagfuse_items"
"""The attribute of a packed tensor that holds what it is a copy of."""

MAX_DEPTH = 5
MAX_FIELDS = 32
_NUMBERS = {int: numpy.int64, float: numpy.float64, bool: numpy.bool_}
_dtype, _shape = operator.attrgetter("dtype"), operator.attrgetter("shape")
KINDS = {kind.__name__: kind for kind in (list, tuple, torch.Size, dict, object)}


def pack(items: Sequence[Any], before: Layout = NEW) -> tuple[Layout, list[Any]]:
    """Keeps to the layout of the call `before` where it can, so that one graph serves both."""
    packer = _Packer()
    return packer.pack(items, before, MAX_DEPTH), packer.leaves


class _Packer:
    def __init__(self) -> None:
        self.leaves: list[Any] = []
        """The tensors, and the class of each field that holds objects."""
        self._known: dict[tuple[int, ...], Tensor] = {}

    def pack(self, items: Sequence[Any], before: Layout, depth: int) -> Layout:
        count = len(self.leaves)
        if (layout := self._any(items, before, depth)) == OTHER:
            del self.leaves[count:]
        return layout

    def _any(self, items: Sequence[Any], before: Layout, depth: int) -> Layout:
        kind, *others = set(map(type, items)) or [None]
        if others or kind is None or not depth:
            return OTHER
        if kind in _NUMBERS:
            return ("numbers",) if self._add_numbers(items, kind) else OTHER
        if kind is Tensor:
            return self._tensors(tuple(items), before)
        if kind in (str, type(None)):  # One that has changed before would compile again each time.
            is_setting = depth < MAX_DEPTH and len(set(items)) == 1 and before in (NEW, ("same", items[0]))
            return ("same", items[0]) if is_setting else OTHER
        if kind in (list, tuple):
            return self._sequences(items, kind, before, depth)
        if kind is dict:
            return self._records("dict", items, before, depth)
        if len(items) > 1 and items[0] is items[-1]:  # One object for all rows is a setting, and may be vast.
            return OTHER
        self.leaves.append(kind)
        if objects.is_named_tuple(kind):
            layout = self._records("object", [dict(enumerate(item)) for item in items], before, depth)
        elif objects.is_plain_class(kind) and not hasattr(kind, "__slots__") and not callable(items[0]):
            layout = self._records("object", [*map(vars, items)], before, depth)
        else:
            return OTHER
        return layout if holds_tensors(layout) else OTHER  # Objects that hold none are settings.

    def _sequences(self, items: Sequence[Any], kind: type, before: Layout, depth: int) -> Layout:
        members, lengths = [*itertools.chain.from_iterable(items)], list(map(len, items))
        kinds = set(map(type, members))
        if kind is list and kinds <= _NUMBERS.keys():
            if len(kinds) > 1 or not self._add_numbers(members, kinds.pop() if kinds else int):
                return OTHER
            self._add_lengths(lengths)
            return ("lists",)
        is_matrix = kinds == {list} and all(type(number) in _NUMBERS for number in members[0][:1])
        if len(set(lengths)) == 1 and lengths[0] <= MAX_FIELDS and before[0] != "groups" and not is_matrix:
            return self._fields(kind.__name__, tuple(range(lengths[0])), items, before, depth)
        self._add_lengths([*itertools.accumulate(lengths[:-1], initial=0)])
        self._add_lengths(lengths)
        earlier = before[2] if before[0] == "groups" else NEW
        layout = self.pack(members, earlier, depth - 1)
        if layout == ("lists",) != earlier and len(set(map(len, members))) == 1 and members[0]:
            layout, self.leaves[-2:] = ("numbers",), [self.leaves[-2].view(len(members), -1)]
        return OTHER if layout == OTHER else ("groups", kind.__name__, layout)

    def _records(self, name: str, items: Sequence[Any], before: Layout, depth: int) -> Layout:
        keys, *different = set(map(tuple, items))
        if different or any(type(key) not in (str, int) for key in keys):
            return OTHER
        return self._fields(name, keys, [*map(dict.values, items)], before, depth)

    def _fields(self, name: str, keys: tuple[Any, ...], items: Sequence[Any], before: Layout, depth: int) -> Layout:
        if not 0 < len(keys) <= MAX_FIELDS:
            return OTHER
        earlier = before[2] if before[:2] == (name, keys) else [NEW] * len(keys)
        columns = zip(zip(*items, strict=True), earlier, strict=True)
        fields = tuple(self.pack(column, old, depth - 1) for column, old in columns)
        return OTHER if all(field[0] in ("other", "same") for field in fields) else (name, keys, fields)

    def _add_lengths(self, lengths: Sequence[int]) -> None:
        """Fields with equal lengths share one tensor, which proves that they match."""
        if (key := tuple(lengths)) not in self._known:
            self._known[key] = torch.from_numpy(numpy.array(lengths, dtype=numpy.int64))
        self.leaves.append(self._known[key])

    def _add_numbers(self, numbers: Sequence[Any], kind: type) -> bool:
        try:
            self.leaves.append(torch.from_numpy(numpy.array(numbers, dtype=_NUMBERS[kind])))
        except OverflowError:
            return False
        return True

    def _tensors(self, items: tuple[Tensor, ...], before: Layout) -> Layout:
        if len(set(map(_dtype, items))) > 1 or items[0].layout != torch.strided or items[0].is_quantized:
            return OTHER
        try:
            if items[0].is_floating_point() or items[0].is_complex():
                with torch.enable_grad():  # The function may turn gradients on, or ask who requires them.
                    joined, (name, *details), sizes = _join(items, before)
            else:
                joined, (name, *details), sizes = _join(items, before)
        except (RuntimeError, ValueError):
            return OTHER
        setattr(joined, ITEMS, items)
        self.leaves.append(joined)
        for lengths in sizes:
            self._add_lengths(lengths)
        marks: tuple[str, ...] = () if all(map(Tensor.is_contiguous, items)) else (STRIDED,)
        if joined.requires_grad:
            marks += (LEARNS,) if all(item.requires_grad for item in items) else (LEARNS, UNEVEN)
            self.leaves.append(_marks_of_reach(joined, len(items)))
            if UNEVEN in marks:
                setattr(self.leaves[-1], WHO_LEARNS, [item.requires_grad for item in items])
        return (name, marks, *details)


def holds_tensors(layout: Layout) -> bool:
    inner = layout[2] if layout[0] in KINDS else layout[2:] if layout[0] == "groups" else ()
    return layout[0] in ("stacked", "pieces", "shaped") or any(map(holds_tensors, inner))


def _join(items: tuple[Tensor, ...], before: Layout) -> tuple[Tensor, Layout, list[Sequence[int]]]:
    """The items in one tensor, its layout but for the marks, and the lists of sizes that this has.

    `cat` and `stack` check the devices and the other sizes, faster than Python can.
    """
    if before[0] == "stacked":
        with contextlib.suppress(RuntimeError):
            return torch.stack(items), ("stacked",), []
    if before[0] == "pieces":
        with contextlib.suppress(IndexError, RuntimeError, ZeroDivisionError):
            joined, counts = torch.cat(items, dim := before[2]), list(map(Tensor.numel, items))
            if joined.dim() == 1:
                return joined, ("pieces", 0), [counts]
            width = joined.numel() // joined.shape[dim]
            # `cat` takes an empty vector beside tensors of any rank.
            if 0 not in counts or len(set(map(Tensor.dim, items))) == 1:
                return joined, ("pieces", dim), [[count // width for count in counts]]
    columns = [*zip(*map(_shape, items), strict=True)]
    dims = [dim for dim, sizes in enumerate(columns) if len(set(sizes)) > 1]
    if before[0] == "shaped" and len(before[2]) == len(columns):
        dims = [dim for dim, size in enumerate(before[2]) if dim in dims or size != columns[dim][0]]
    dims = dims or [dim for dim in before[2:3] if before[0] == "pieces" and dim < len(columns)]
    if len(dims) > 1:
        shape = tuple(None if dim in dims else sizes[0] for dim, sizes in enumerate(columns))
        flat = torch.ops.aten.flatten_dense_tensors(items) if items[1:] else torch.cat([items[0].flatten()])
        return flat, ("shaped", shape), [list(map(Tensor.numel, items)), *(columns[dim] for dim in dims)]
    if not dims:
        return torch.stack(items), ("stacked",), []
    return torch.cat(items, dims[0]), ("pieces", dims[0]), [columns[dims[0]]]


def _marks_of_reach(joined: Tensor, count: int) -> Tensor:
    """An item whose mark the graph clears gets None for a gradient, as in eager, and not zeros."""
    marks = torch.ones(count, dtype=torch.bool, device="cpu")
    drop_gradients(joined.grad_fn, lambda: (~marks).tolist())
    return marks
