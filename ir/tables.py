"""A group of independent table lookups: its description, and its meaning in plain PyTorch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir.table_rows import quantized_bag, quantized_embedding

Mode = Literal["sum", "mean", "max"]

Bags = Literal["starts", "bounds", "rows"]
"""Offsets hold each bag's start, or those and a last stop. With `rows`, bag `b` is `ids[b]`: one id or a row."""

Weighting = Literal["none", "scale", "mask", "order"]
"""What comes with each id: a factor, whether it counts, or its place in a bag that is spread over shards."""


class Table(NamedTuple):
    name: str
    width: int
    dtype: torch.dtype
    """The type of its values. For a quantized table, the type that they are restored to."""
    bits: int = 0
    """8 or 4 for quantized rows."""
    sparse: bool = False


class Feature(NamedTuple):
    table: int
    mode: Mode = "sum"
    bags: Bags = "rows"
    weighting: Weighting = "none"
    padding: int = -1
    reads_padding: bool = False
    """As in `nn.Embedding`, the padding row is read like any other, and only lacks a gradient."""
    key: int = -1
    """If it is not negative, the offsets are a matrix. Its bounds are that row, and its ids lie among others."""
    follows: bool = False
    """Whether it has the ids, offsets and factors of the feature before it."""

    @classmethod
    def of_bag(
        cls, mode: Any, offsets: object, include_last_offset: bool, factors: object, padding: int | None
    ) -> "Feature":
        """From the arguments of `F.embedding_bag`, for table 0."""
        bags: Bags = "rows" if offsets is None else "bounds" if include_last_offset else "starts"
        return cls(0, mode, bags, "none" if factors is None else "scale", -1 if padding is None else padding)


class Result(NamedTuple):
    """The next `features` features side by side, as `[bags, widths]`, or flat and end to end if `stacked`."""

    features: int
    dtype: torch.dtype
    stacked: bool = False
    rounded: bool = True
    """Each feature is rounded to its table's type first, as a lookup followed by a cast is."""


class Plan(NamedTuple):
    tables: tuple[Table, ...]
    features: tuple[Feature, ...]
    results: tuple[Result, ...]

    def plain(self) -> tuple[Any, ...]:
        """The plan as plain tuples, for a graph. FX cannot write the code for one named tuple inside another."""
        return tuple(tuple(map(tuple, part)) for part in self)

    @classmethod
    def of(cls, plain: Any) -> "Plan":
        tables, features, results = plain
        return cls(
            tuple(map(Table._make, tables)), tuple(map(Feature._make, features)), tuple(map(Result._make, results))
        )

    @property
    def table_names(self) -> frozenset[str]:
        return frozenset(table.name for table in self.tables)

    def slots(self) -> list[tuple[int, int, int]]:
        """Where each feature's ids, offsets and factors lie among the operands, after the tables; -1 for none."""
        place, slots = itertools.count(len(self.tables)), list[Any]()
        for each in self.features:
            needs = True, each.bags != "rows", each.weighting != "none"
            slots.append(slots[-1] if each.follows else tuple(next(place) if need else -1 for need in needs))
        return slots

    def apart(self) -> "Plan":
        """The plan in which no feature is keyed. `operands_apart` gives its operands."""
        return self._replace(features=tuple(each._replace(key=-1, follows=False) for each in self.features))

    def operands_apart(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Each keyed feature gets views of its own. This reads each matrix of bounds once."""
        apart, matrices = [*operands[: len(self.tables)]], dict[int, Any]()
        for _, feature, _, ids, offsets, factors in self.calls(operands):
            if feature.key >= 0 and offsets is not None:
                if id(offsets) not in matrices:
                    matrices[id(offsets)] = offsets[:, [0, -1]].tolist(), (offsets - offsets[:, :1]).unbind()
                (start, stop), offsets = (each[feature.key] for each in matrices[id(offsets)])
                ids, factors = ids[start:stop], None if factors is None else factors[start:stop]
            apart += (each for each in (ids, offsets, factors) if each is not None)
        return apart

    def calls_apart(self, operands: Sequence[Tensor]) -> Iterator["Call"]:
        """As `calls`, but each has ids and offsets of its own."""
        return self.apart().calls(self.operands_apart(operands))

    def members(self) -> list[range]:
        """The features of each result."""
        stops = itertools.accumulate(result.features for result in self.results)
        return [range(stop - result.features, stop) for result, stop in zip(self.results, stops, strict=True)]

    def calls(self, operands: Sequence[Any]) -> Iterator["Call"]:
        for feature, slots in zip(self.features, self.slots(), strict=True):
            given: list[Any] = [operands[slot] if slot >= 0 else None for slot in slots]
            yield Call(self.tables[feature.table], feature, operands[feature.table], *given)

    def join(self, pooled: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The results, from each feature's `[bags, width]`."""
        return tuple(
            torch.cat([pooled[k].flatten() if result.stacked else pooled[k] for k in members], -1).to(result.dtype)
            for result, members in zip(self.results, self.members(), strict=True)
        )


class Call(NamedTuple):
    """One feature with its tensors."""

    table: Table
    feature: Feature
    weight: Tensor
    ids: Tensor
    offsets: Tensor | None
    factors: Tensor | None

    @property
    def bag_count(self) -> int:
        if self.offsets is None:
            return self.ids.shape[0]
        return self.offsets.shape[-1] - int(self.feature.bags == "bounds")


WANTS_SPARSE_GRADIENT = "jagfuse_wants_sparse_gradient"
"""In the `meta` of a graph's input: whether it is a table of an optimizer that takes only the rows that were used."""

IDS_ARE_CHECKED = "jagfuse_ids_are_checked"
"""In the `meta` of a lookup whose ids a pass has checked, so that Inductor may fuse it with its users."""


class TableInputError(IndexError, RuntimeError):
    """Bad ids or offsets. Eager raises `IndexError` for an embedding and `RuntimeError` for a bag, so this is both."""


def lookup_tables(plain: tuple[Any, ...], operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The graph node of a group. Lowering replaces it by a kernel; this body is what that kernel must equal."""
    plan = Plan.of(plain)
    return plan.join([_pooled(call) for call in plan.calls_apart(operands)])


def _pooled(call: Call) -> Tensor:
    table, feature, weight, ids, offsets, factors = call
    padding = feature.padding if feature.padding >= 0 else None
    closed = feature.bags == "bounds"
    if offsets is None and ids.dim() == 1:
        ids, factors = ids[:, None], None if factors is None else factors[:, None]
    if table.bits and not feature.reads_padding:
        return quantized_bag(weight, ids, offsets, factors, table.bits, table.width, feature.mode, closed, padding)
    if not feature.reads_padding:
        settings = (feature.mode, table.sparse, factors, closed, padding)
        return F.embedding_bag(ids, weight, offsets, None, 2.0, False, *settings)
    if table.bits:
        rows = quantized_embedding(weight, ids, table.bits, table.width)
    else:
        rows = F.embedding(ids, weight, padding, sparse=table.sparse)
    if factors is not None:
        rows = rows.where(factors[..., None], 0) if feature.weighting == "mask" else rows * factors[..., None]
    return rows.mean(1) if feature.mode == "mean" else rows.sum(1)
