"""Turns a plan and its tensors into the records that the C++ and Triton kernels read, checking them on the way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.table_rows import row_bytes
from jagfuse.ir.tables import Call, Plan, Table, TableInputError
from jagfuse.kernels.tables.operands import describe, has_whole_rows
from jagfuse.kernels.tables.records import FORMATS, Feature, Format, Mode, Operand, Place, Weighting

_INTEGERS = (torch.int32, torch.int64)


class Batch(NamedTuple):
    """The operands of one call. It holds `tensors` so that the addresses in `operands` stay valid."""

    tensors: Sequence[Tensor]
    operands: np.ndarray
    bags: np.ndarray


def format_of(table: Table) -> Format:
    return {8: Format.uint8, 4: Format.uint4}.get(table.bits, FORMATS[table.dtype])


def sum_type(plan: Plan) -> torch.dtype:
    """The type that sums are kept in."""
    types = [table.dtype for table in plan.tables] + [result.dtype for result in plan.results]
    return torch.float64 if torch.float64 in types else torch.float32


class Layout:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.real = plan, sum_type(plan)
        self.result_of = np.repeat(np.arange(len(plan.results)), [result.features for result in plan.results])
        self.features, self.variants = self._records()
        self.widths = self.features[:, Feature.width].copy()
        self.max_widths = self.widths * (self.features[:, Feature.mode] == Mode.max)
        self.takes_max = bool(self.max_widths.any())

        ids, offsets, factors = (self.features[:, field] for field in (Feature.ids, Feature.offsets, Feature.factors))
        self._bag_slots = np.where(offsets < 0, ids, offsets)
        self._is_keyed = self.features[:, Feature.key] >= 0
        self._bag_fields = np.where(self._is_keyed, Operand.inner, Operand.size)
        self._closed = self.features[:, Feature.closed].copy()
        self._weighted = ids[factors >= 0], factors[factors >= 0]
        self._in_rows = [int(slot) for slot in (*ids[offsets < 0], *factors[offsets < 0]) if slot >= 0]
        self._scales = factors[self.features[:, Feature.weighting] == Weighting.scale].tolist()

        self._firsts = np.array([members.start for members in plan.members()])
        self._leader = self._firsts[self.result_of]
        self._stacked = self.features[:, Feature.stacked] != 0
        self._any_stacked = bool(self._stacked.any())
        self._peer = np.where(self._stacked, np.arange(len(ids)), self._leader)
        self._columns = self._starts_in_result(self.widths)
        self._result_widths = np.add.reduceat(self.widths, self._firsts).tolist()
        self._element_sizes = np.array([result.dtype.itemsize for result in plan.results])[self.result_of]
        self._checked = b""

    def _records(self) -> tuple[np.ndarray, list[tuple[int, ...]]]:
        """The features, and each distinct (format, width, result format, rounded, takes max, weighted) among them."""
        records, variants = [], dict[tuple[int, ...], int]()
        for feature, slots, k in zip(self.plan.features, self.plan.slots(), self.result_of, strict=True):
            table, result = self.plan.tables[feature.table], self.plan.results[k]
            formats = (int(format_of(table)), int(FORMATS[result.dtype]), result.rounded)
            traits = (feature.mode == "max", feature.weighting in ("scale", "mask"))
            variant = variants.setdefault((formats[0], table.width, *formats[1:], *traits), len(variants))
            pooling = (Mode[feature.mode], Weighting[feature.weighting], feature.padding, feature.reads_padding)
            placing = (feature.bags == "bounds", k, result.stacked, feature.key)
            records.append((feature.table, *slots, *pooling, table.width, *formats, variant, *placing))
        return np.array(records, np.int64), list(variants)

    def _starts_in_result(self, sizes: np.ndarray) -> np.ndarray:
        starts = sizes.cumsum() - sizes
        return starts - starts[self._leader]

    def batch(self, given: Sequence[Tensor]) -> Batch:
        tensors = list(given)
        for slot in self._scales:
            if tensors[slot].dtype != self.real:
                tensors[slot] = tensors[slot].to(self.real)
        for slot in self._in_rows:
            if tensors[slot].dim() == 2:
                tensors[slot] = tensors[slot].contiguous()
        operands = describe(tensors)

        # Types, devices and widths seldom change, so they are looked at one by one only when they do.
        seen = operands[:, Operand.dtype :].tobytes() + operands[: len(self.plan.tables), Operand.inner].tobytes()
        bags = operands[self._bag_slots, self._bag_fields] - self._closed
        if seen != self._checked or not self._sizes_agree(operands, bags):
            check_operands(self.plan, tensors)
            if (operands[:, Operand.form] < 0).any():
                raise ValueError("a lookup was given a tensor that has no data")
            self._checked = seen
        return Batch(tensors, operands, bags)

    def _sizes_agree(self, operands: np.ndarray, bags: np.ndarray) -> bool:
        ids, factors = self._weighted
        shapes = operands[:, Operand.size : Operand.inner + 1]
        if len(ids) and shapes[ids].tobytes() != shapes[factors].tobytes():
            return False
        return bags.tobytes() == bags[self._peer].tobytes() and bags.min() >= 0

    def id_counts(self, batch: Batch) -> np.ndarray:
        """For a keyed feature, which only inference has, it is the average."""
        ids = batch.operands[self.features[:, Feature.ids]]
        keys = np.where(self._is_keyed, batch.operands[self._bag_slots, Operand.size], 1)
        return ids[:, Operand.size] * ids[:, Operand.inner] // keys

    def result_shapes(self, batch: Batch) -> list[tuple[int, ...]]:
        shapes: list[tuple[int, ...]] = list(zip(batch.bags[self._firsts].tolist(), self._result_widths, strict=True))
        if self._any_stacked:
            sizes = np.add.reduceat(batch.bags * self.widths, self._firsts).tolist()
            shapes = [(sizes[k],) if result.stacked else shapes[k] for k, result in enumerate(self.plan.results)]
        return shapes

    def places(
        self, batch: Batch, blocks: Sequence[Tensor | None], winners: Tensor | None, gradients: bool = False
    ) -> np.ndarray:
        """Where each feature lies in `blocks`, which are the results or their gradients."""
        located = [(0, 0) if block is None else (block.data_ptr(), block.stride(0)) for block in blocks]
        addresses, strides = np.array(located, np.int64)[self.result_of].T
        starts = self._columns
        if self._any_stacked:
            starts = np.where(self._stacked, self._starts_in_result(batch.bags * self.widths), starts)
            strides = np.where(self._stacked, self.widths, strides)
        element = self.real.itemsize if gradients else self._element_sizes
        places = np.zeros((len(starts), len(Place)), np.int64)
        places[:, Place.bags] = batch.bags
        places[:, Place.address] = (addresses + starts * element) * (addresses != 0)
        places[:, Place.stride] = strides * element
        if winners is not None:
            sizes = batch.bags * self.max_widths
            places[:, Place.winners] = (winners.data_ptr() + 4 * (sizes.cumsum() - sizes)) * (sizes > 0)
        return places


def check_operands(plan: Plan, tensors: Sequence[Tensor]) -> None:
    """Raises unless the shapes, types and devices are those that the plan describes."""
    calls = list(plan.calls(tensors))
    for call in calls:
        if problem := _problem(call, tensors[0].device):
            raise TableInputError(f"table {call.table.name!r}: {problem}")
    for result, members in zip(plan.results, plan.members(), strict=True):
        counts = {calls[k].bag_count for k in members}
        if len(counts) > 1 and not result.stacked:
            raise TableInputError(f"lookups that are joined side by side have {sorted(counts)} bags")


def _problem(call: Call, device: torch.device) -> str:
    table, feature, weight, ids, offsets, factors = call
    stored = (row_bytes(table.width, table.bits), torch.uint8) if table.bits else (table.width, table.dtype)
    if any(tensor is not None and tensor.device != device for tensor in (weight, ids, offsets, factors)):
        return f"expected all of its tensors on {device}"
    if weight.dim() != 2 or (weight.shape[1], weight.dtype) != stored or not has_whole_rows(weight):
        return f"expected contiguous rows of {stored[0]} {stored[1]}, but found {tuple(weight.shape)} {weight.dtype}"
    if ids.dtype not in _INTEGERS or ids.dim() not in ((1, 2) if offsets is None else (1,)):
        return f"expected int32 or int64 ids, 1-D if there are offsets, but found {ids.dim()}-D {ids.dtype}"
    if offsets is not None and feature.key >= 0:
        if offsets.dtype != torch.int64 or offsets.dim() != 2 or len(offsets) <= feature.key or call.bag_count < 0:
            return f"expected a row of int64 offsets for each key, but found {tuple(offsets.shape)} {offsets.dtype}"
    elif offsets is not None and (offsets.dtype not in _INTEGERS or offsets.dim() != 1 or call.bag_count < 0):
        return f"expected 1-D int32 or int64 offsets, but found {tuple(offsets.shape)} {offsets.dtype}"
    if factors is not None:
        allowed = {"mask": (torch.bool,), "order": _INTEGERS}.get(feature.weighting, (factors.dtype,))
        if factors.shape != ids.shape or factors.dtype not in allowed:
            return f"the ids are {tuple(ids.shape)}, but their weights are {tuple(factors.shape)} {factors.dtype}"
    return ""
