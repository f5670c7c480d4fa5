"""Packs a Python list of rows into a few tensors. This runs outside the graph, on every call.

A layout says what the tensors are:

    ("numbers",)                 one tensor, whose `tolist()` is the list
    ("lists",)                   the numbers of all rows, and each row's length
    ("stacked", marks)           one tensor, whose slices are the items
    ("pieces", marks, dim)       the items joined along `dim`, and each one's size there
    (kind, keys, layouts)        each item is a tuple, list or dict, and each field is packed by itself
    ("other",)                   a field that cannot be packed, and so must not be used
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from jagfuse.capture.entry.unreached import drop_gradients

Layout = tuple[Any, ...]
OTHER: Layout = ("other",)

LEARNS = "learns"
"""The items require gradients. One more tensor follows, in which the graph may mark some as not reached."""
UNEVEN = "uneven"
"""Only some of them do."""
STRIDED = "strided"
"""Some item is not contiguous."""

HIDDEN = "jagfuse_packed"
"""The parameter that a frame gains for its packed lists."""
ITEMS = "jagfuse_items"
"""The attribute of a packed tensor that holds what it is a copy of."""

MAX_DEPTH = 4
MAX_FIELDS = 32
_NUMBERS = {int: numpy.int64, float: numpy.float64, bool: numpy.bool_}
_dtype = operator.attrgetter("dtype")
KINDS = {kind.__name__: kind for kind in (list, tuple, dict)}


def pack(items: Sequence[Any], before: Layout = OTHER) -> tuple[Layout, list[Tensor]]:
    """Keeps to the layout of the call `before` where it can, so that one graph serves both."""
    tensors: list[Tensor] = []
    return _pack(items, before, tensors, {}, MAX_DEPTH), tensors


def _pack(items: Sequence[Any], before: Layout, tensors: list[Tensor], known: dict[Any, Tensor], depth: int) -> Layout:
    def add_lengths(lengths: list[int]) -> None:
        # Fields with equal lengths share one tensor, which proves that they match.
        if (key := tuple(lengths)) not in known:
            known[key] = torch.from_numpy(numpy.array(lengths, dtype=numpy.int64))
        tensors.append(known[key])

    kind, *others = set(map(type, items)) or [None]
    if others or not depth:
        return OTHER
    if kind in _NUMBERS:
        return ("numbers",) if _add_numbers(items, kind, tensors) else OTHER
    if kind is Tensor:
        return _pack_tensors(tuple(items), before, tensors, add_lengths)
    if kind is list and (numbers := set(map(type, itertools.chain.from_iterable(items)))) <= _NUMBERS.keys():
        if len(numbers) > 1 or not _add_numbers([*itertools.chain(*items)], numbers.pop() if numbers else int, tensors):
            return OTHER
        add_lengths(list(map(len, items)))
        return ("lists",)
    if kind not in (list, tuple, dict):
        return OTHER
    keys, *different = set(map(tuple, items)) if kind is dict else (tuple(range(n)) for n in set(map(len, items)))
    if different or not 0 < len(keys) <= MAX_FIELDS or any(type(key) not in (str, int) for key in keys):
        return OTHER
    earlier = before[2] if before[:2] == (kind.__name__, keys) else [OTHER] * len(keys)
    columns = zip(*(map(dict.values, items) if kind is dict else items), strict=True)
    fields = tuple(_pack(column, old, tensors, known, depth - 1) for column, old in zip(columns, earlier, strict=True))
    return OTHER if set(fields) == {OTHER} else (kind.__name__, keys, fields)


def _add_numbers(numbers: Sequence[Any], kind: type, tensors: list[Tensor]) -> bool:
    try:
        tensors.append(torch.from_numpy(numpy.array(numbers, dtype=_NUMBERS[kind])))
    except OverflowError:
        return False
    return True


def _pack_tensors(
    items: tuple[Tensor, ...], before: Layout, tensors: list[Tensor], add_lengths: Callable[[list[int]], None]
) -> Layout:
    if len(set(map(_dtype, items))) > 1 or items[0].layout != torch.strided or items[0].is_quantized:
        return OTHER
    try:
        if items[0].is_floating_point() or items[0].is_complex():
            with torch.enable_grad():  # The function may turn gradients on, or ask who requires them.
                joined, dim, lengths = _join(items, before)
        else:
            joined, dim, lengths = _join(items, before)
    except (RuntimeError, ValueError):
        return OTHER
    setattr(joined, ITEMS, items)
    tensors.append(joined)
    if lengths:
        add_lengths(lengths)
    marks: tuple[str, ...] = () if all(map(Tensor.is_contiguous, items)) else (STRIDED,)
    if joined.requires_grad:
        marks += (LEARNS,) if all(item.requires_grad for item in items) else (LEARNS, UNEVEN)
        tensors.append(_marks_of_reach(joined, len(items)))
    return ("stacked", marks) if dim is None else ("pieces", marks, dim)


def _join(items: tuple[Tensor, ...], before: Layout) -> tuple[Tensor, int | None, list[int]]:
    """The items stacked, or joined along a dimension, with their sizes there.

    `cat` and `stack` check the devices and the other sizes, faster than Python can.
    """
    if before[0] == "stacked":
        with contextlib.suppress(RuntimeError):
            return torch.stack(items), None, []
    if before[0] == "pieces":
        with contextlib.suppress(IndexError, RuntimeError, ZeroDivisionError):
            joined, counts = torch.cat(items, dim := before[2]), list(map(Tensor.numel, items))
            if joined.dim() == 1:
                return joined, 0, counts
            width = joined.numel() // joined.shape[dim]
            # `cat` takes an empty vector beside tensors of any rank.
            if 0 not in counts or len(set(map(Tensor.dim, items))) == 1:
                return joined, dim, [count // width for count in counts]
    shapes = [item.shape for item in items]
    dims = [dim for dim, sizes in enumerate(zip(*set(shapes), strict=True)) if len(set(sizes)) > 1]
    dims = dims or [dim for dim in before[2:3] if before[0] == "pieces" and dim < len(shapes[0])]
    if not dims:
        return torch.stack(items), None, []
    return torch.cat(items, dims[0]), dims[0], [shape[dims[0]] for shape in shapes]


def _marks_of_reach(joined: Tensor, count: int) -> Tensor:
    """An item whose mark the graph clears gets None for a gradient, as in eager, and not zeros."""
    marks = torch.ones(count, dtype=torch.bool, device="cpu")
    drop_gradients(joined.grad_fn, lambda: (~marks).tolist())
    return marks
