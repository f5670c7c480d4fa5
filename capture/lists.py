"""Packs a Python list of rows into a few tensors, and back. This runs outside the graph, on every call.

A layout says what the tensors are:

    ("numbers",)                 one tensor, whose `tolist()` is the list
    ("lists",)                   the numbers of all rows, and each row's length
    ("stacked", copies)          one tensor, whose slices are the items
    ("pieces", copies, dim)      the items joined along `dim`, and each one's size there
    (kind, keys, layouts)        each item is a tuple, list or dict, and each field is packed by itself
    ("range", step), ("repeated",)   a start or a value, and a count
    ("other",)                   a field that cannot be packed, and so must not be used
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

Layout = tuple[Any, ...]
OTHER: Layout = ("other",)

MAX_DEPTH = 4
MAX_FIELDS = 32
_NUMBERS = {int: numpy.int64, float: numpy.float64, bool: numpy.bool_}
_KINDS = {kind.__name__: kind for kind in (list, tuple, dict)}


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
        layout, joined, lengths = _pack_tensors(items, before)
        tensors += joined
        if lengths:
            add_lengths(lengths)
        return layout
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


def _pack_tensors(items: Sequence[Tensor], before: Layout) -> tuple[Layout, list[Tensor], list[int]]:
    """`cat` and `stack` check the devices and the other sizes, faster than Python can."""
    if len({item.dtype for item in items}) > 1 or items[0].layout != torch.strided or items[0].is_quantized:
        return OTHER, [], []
    try:
        if before[0] == "stacked":
            with contextlib.suppress(RuntimeError):
                return before, [torch.stack(tuple(items))], []
        shapes = [item.shape for item in items]
        dims = [dim for dim, sizes in enumerate(zip(*set(shapes), strict=True)) if len(set(sizes)) > 1]
        dims = dims or [dim for dim in before[2:3] if before[0] == "pieces" and dim < len(shapes[0])]
        if not dims:
            return ("stacked", True), [torch.stack(tuple(items))], []
        return ("pieces", True, dims[0]), [torch.cat(tuple(items), dims[0])], [shape[dims[0]] for shape in shapes]
    except (RuntimeError, ValueError):
        return OTHER, [], []


@torch.compiler.disable
def unpack(kind: str, layout: Layout, *leaves: Any) -> Sequence[Any]:
    items = _unpack(layout, iter(leaves))
    return list(items) if kind == "list" else tuple(items) if kind == "tuple" else items


def _unpack(layout: Layout, leaves: Iterator[Any]) -> Sequence[Any]:
    name, *details = layout
    if name in _KINDS:
        records = zip(*[_unpack(field, leaves) for field in details[1]], strict=True)
        return [
            dict(zip(details[0], record, strict=True)) if name == "dict" else _KINDS[name](record) for record in records
        ]
    first = next(leaves)
    if name == "numbers":
        return first.tolist()
    if name == "stacked":
        if not (details[0] and first.dim() > 1 and len(first)):
            return first.unbind()
        return first.flatten(0, 1).unsafe_split_with_sizes([first.shape[1]] * len(first))
    second = next(leaves)
    if name == "range":
        return range(first, first + second * details[0], details[0])
    if name == "repeated":
        return [first] * second
    if name == "lists":
        numbers = iter(first.tolist())
        return [list(itertools.islice(numbers, length)) for length in second.tolist()]
    copies, dim = details
    if not copies:
        return first.split(second.tolist(), dim)
    # To autograd these pieces are not views, so each can be changed in place, as eager's separate results can.
    pieces = first.unsafe_split_with_sizes(second.tolist(), dim)
    return [piece.contiguous() for piece in pieces] if dim else pieces
