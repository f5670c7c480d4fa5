"""Makes a real list of rows that leave the compiled code. This runs outside the graph, on every call.

Beside the layouts of `lists.py` there are ("range", step), with a start and a count, and ("repeated",), with a value
and a count. Here ("shaped", layout, rank) has the flat items in that layout, and then their sizes in each dimension.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.capture.entry import objects
from jagfuse.capture.entry.lists import KINDS, Layout

APART = "apart"
"""Each item is a tensor of its own, and not a view."""
NO_HISTORY = "no history"
"""The items are views that were made under `no_grad`."""
FLAGGED = "flagged"
"""One more tensor says which items require a gradient, or for numbers, which are floats and not integers."""


@torch.compiler.disable
def unpack(kind: str, layout: Layout, *leaves: Any) -> Sequence[Any]:
    _refuse_in_export("list with an item for each row")
    items = _unpack(layout, iter(leaves))
    return list(items) if kind == "list" else tuple(items) if kind == "tuple" else items


@torch.compiler.disable
def nest(items: Tensor, lengths: Tensor) -> Tensor:
    """What `torch.nested.as_nested_tensor` makes of the pieces of `items`."""
    _refuse_in_export("nested tensor")
    offsets = torch.nn.functional.pad(lengths.to(items.device).cumsum(0), (1, 0))
    shortest, longest = map(int, lengths.aminmax())
    with torch.enable_grad():
        return torch.nested.nested_tensor_from_jagged(items, offsets, min_seqlen=shortest, max_seqlen=longest)


def _refuse_in_export(result: str) -> None:
    if torch.compiler.is_exporting():
        raise TypeError(f"an export cannot return a {result}; return the items joined, and their lengths")


def _unpack(layout: Layout, leaves: Iterator[Any]) -> Sequence[Any]:
    name, *details = layout
    if name in KINDS:
        cls = next(leaves) if name == "object" else None
        records = zip(*[_unpack(field, leaves) for field in details[1]], strict=True)
        if cls is not None:
            return [objects.build(cls, details[0], record) for record in records]
        kind: Any = KINDS[name]
        return [dict(zip(details[0], record, strict=True)) if kind is dict else kind(record) for record in records]
    if name in ("stacked", "pieces"):
        return _tensors(leaves, *details)
    if name == "reversed":
        return _unpack(details[0], leaves)[::-1]
    if name == "shaped":
        flat, sizes = _unpack(details[0], leaves), itertools.islice(leaves, details[1])
        shapes = zip(*(n.tolist() if isinstance(n, Tensor) else [n] * len(flat) for n in sizes), strict=True)
        with torch.enable_grad():
            return [*map(Tensor.view, flat, shapes)]
    first = next(leaves)
    if name == "numbers" and not details:
        return first.tolist()
    second = next(leaves)
    if name == "numbers":
        return [
            number if is_float else int(number)
            for number, is_float in zip(first.tolist(), second.tolist(), strict=True)
        ]
    if name == "range":
        return range(first, first + second * details[0], details[0])
    if name == "repeated":
        return [first] * second
    numbers = iter(first.tolist())
    return [list(itertools.islice(numbers, length)) for length in second.tolist()]


def _tensors(leaves: Iterator[Tensor], marks: tuple[str, ...], dim: int | None = None) -> Sequence[Tensor]:
    """One call makes all the copies, which is faster than a `clone` for each."""
    whole = next(leaves)
    with torch.set_grad_enabled(NO_HISTORY not in marks):
        if dim is None:
            items = torch.ops.aten.unbind_copy.int(whole) if APART in marks else whole.unbind()
        else:
            split: Any = torch.split_with_sizes_copy if APART in marks else torch.split_with_sizes
            items = split(whole, lengths, dim) if (lengths := next(leaves).tolist()) else ()
    if FLAGGED not in marks:
        return items
    return [item if learns else item.detach() for item, learns in zip(items, next(leaves).tolist(), strict=True)]
