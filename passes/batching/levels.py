"""Levels: the sets that a batched value can have one entry for.

The root has one element. A loop, a branch or a ragged dimension gives each element of a level some number
of children, and those form the next level down. A tensor on a level has its elements along dimension 0.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.jagged import ops
from jagfuse.ir.reductions import REDUCTIONS
from jagfuse.ir.symbols import expression


class Level:
    def __init__(self, device: torch.device, parent: "Level | None" = None, counts: Any = 1, size: Any = None) -> None:
        """`counts` is a number if every parent has as many children, and otherwise a tensor on `parent`."""
        self.device, self.parent, self.counts, self._size = device, parent, counts, size
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_uniform = not isinstance(counts, Tensor)
        self._children: dict[Any, Level] = {}

    def child(self, counts: Any, size: Any = None) -> "Level":
        """`size` is the sum of `counts`, where it is known without reading them."""
        if not isinstance(counts, Tensor) and not self.is_uniform:
            counts, size = torch.full((self.size,), counts, dtype=torch.long, device=self.device), self.size * counts
        key = id(counts) if isinstance(counts, Tensor) else expression(counts)
        if key not in self._children:
            self._children[key] = Level(self.device, self, counts, size)
        return self._children[key]

    @functools.cached_property
    def size(self) -> Any:
        if self._size is not None:
            return self._size
        if not self.is_uniform:
            return ops.total(self.counts)
        return self.parent.size * self.counts if self.parent else 1

    @property
    def lengths(self) -> Tensor:
        """On the parent: how many children each has."""
        assert self.parent is not None
        uniform = self.is_uniform
        return (
            torch.full((self.parent.size,), self.counts, dtype=torch.long, device=self.device)
            if uniform
            else self.counts
        )

    @property
    def starts(self) -> Tensor:
        """On the parent: the number of its first child."""
        assert self.parent is not None
        return self.parent.numbers * self.counts if self.is_uniform else ops.starts(self.counts)

    @property
    def numbers(self) -> Tensor:
        """Each element's place in the whole level."""
        if self.parent is None or self.is_uniform:
            numbers = torch.arange(self.size, device=self.device)
            return ops.rows(numbers) if self.parent else numbers
        return self.lift(self.starts, self.parent) + self.positions

    @property
    def positions(self) -> Tensor:
        """Each element's place among its parent's children."""
        if not self.is_uniform:
            return ops.positions(self.counts, self.size)
        if self.depth == 1:
            return self.numbers
        assert self.parent is not None
        return ops.rows(torch.arange(self.counts, device=self.device).expand(self.parent.size, -1).reshape(self.size))

    def below(self, ancestor: "Level") -> list["Level"]:
        """The levels after `ancestor`, down to this one."""
        if self is ancestor:
            return []
        assert self.parent is not None, "a value was used outside the loop or branch that made it"
        return [*self.parent.below(ancestor), self]

    def is_within(self, other: "Level") -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def lift(self, data: Tensor, source: "Level") -> Tensor:
        """From an ancestor: each element gets the value of the one that it descends from."""
        for level in self.below(source):
            if not level.is_uniform:
                data = ops.broadcast(data, level.counts, level.size)
            elif level.depth == 1:
                data = data.expand(level.size, *data.shape[1:])
            else:
                data = data.unsqueeze(1).expand(-1, level.counts, *data.shape[1:]).reshape(level.size, *data.shape[1:])
        return data

    def reduce(self, data: Tensor, target: "Level", kind: str) -> Tensor:
        """To an ancestor, by one of `REDUCTIONS`."""
        for level in reversed(self.below(target)):
            if level.is_uniform and REDUCTIONS[kind].operators:
                data = REDUCTIONS[kind].dense(level.grouped(data), [1], False).to(data.dtype)
            else:
                data = ops.reduce(data, level.lengths, kind)
        return data

    def scan(self, data: Tensor) -> Tensor:
        """Running sums among each parent's children."""
        if self.is_uniform:
            return self.grouped(data).cumsum(1).reshape(data.shape)
        return ops.scan(data, self.counts)

    def prefix(self, data: Tensor) -> Tensor:
        """For integers: the sum over each element's earlier siblings."""
        return ops.starts(data) if self.depth == 1 and data.dim() == 1 else self.scan(data) - data

    def grouped(self, data: Tensor) -> Tensor:
        """`[size, ...]` as `[parents, count, ...]`, for a uniform level."""
        assert self.parent is not None
        return data.unsqueeze(0) if self.depth == 1 else data.reshape(self.parent.size, self.counts, *data.shape[1:])


def deepest(levels: Iterable[Level]) -> Level:
    return max(levels, key=lambda level: level.depth)
