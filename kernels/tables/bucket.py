"""Sorts the ids of a group's features by the block of rows that they fall in. Padding is dropped.

A parcel is what one feature asks of one block. A cell is one bag of one parcel. Both are in the order of the features,
then of the blocks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.ir.tables import Plan
from jagfuse.kernels import on_device
from jagfuse.kernels.native import NativeKernel
from jagfuse.kernels.tables.faults import find_fault
from jagfuse.kernels.tables.layout import Batch, Layout
from jagfuse.kernels.tables.on_aten import Items
from jagfuse.kernels.tables.on_triton import OVER_IDS
from jagfuse.kernels.tables.operands import address, upload, upload_records
from jagfuse.kernels.tables.records import FORMATS, Format, Place
from jagfuse.kernels.tables.sources import cpp_source, shared_fields, triton_kernel, triton_source


class Blocks(NamedTuple):
    """How a feature's table is cut by rows. A feature with no blocks is passed over."""

    rows: int
    number: int


class Buckets(NamedTuple):
    bags: list[int]
    """Of each feature."""
    ids: Tensor
    """Cell after cell, as rows of their blocks. Room that padding would have taken is left at the end."""
    extras: Tensor
    """For each id, its sample weight as a float64, or else its place in its bag. Empty if no feature needs either."""
    sizes: Tensor
    """How many ids each parcel has."""
    lengths: Tensor
    """How many ids each cell has."""
    starts: Tensor
    """Where each cell starts in its parcel."""
    is_sound: Tensor | None
    """0 for a bad id or offset, if the target could not raise without waiting for its device."""


class Bucketer:
    """Its operands are those of `plan`, with tables of the whole shape, whose values it never reads."""

    def __init__(self, plan: Plan, blocks: Sequence[Blocks], target: str) -> None:
        self.plan, self.layout = plan, Layout(plan)
        self._rows, self._blocks = np.array(blocks, np.int64).T
        self._has_extras = any(feature.mode == "max" or feature.weighting == "scale" for feature in plan.features)
        sweeps: dict[str, Any] = {"cpp": self._on_cpp, "triton": self._on_triton, "aten": self._on_aten}
        self._sweep: Callable[..., Tensor | None] = sweeps[target]

    def sort(self, operands: Sequence[Tensor]) -> Buckets:
        """One sweep counts the ids of each cell, and the next writes them."""
        batch, device = self.layout.batch(operands), operands[0].device
        cells, is_sorted = batch.bags * self._blocks, self._blocks > 0
        places = np.zeros((len(cells), len(Place)), np.int64)
        places[:, Place.bags], places[:, Place.address] = batch.bags * is_sorted, is_sorted
        places[:, Place.stride], places[:, Place.items] = self._rows, cells.cumsum() - cells
        lengths = torch.zeros(int(cells.sum()), dtype=torch.int64, device=device)
        is_sound = self._sweep(batch, places, lengths, lengths[:0], lengths[:0])

        bounds, bags = F.pad(lengths.cumsum(0), (1, 0)), batch.bags.repeat(self._blocks)
        edges = bounds[upload(np.append(0, bags.cumsum()), device)]
        starts = bounds[:-1] - edges[:-1].repeat_interleave(upload(bags, device), output_size=len(lengths))
        ids = lengths.new_empty(int(self.layout.id_counts(batch)[is_sorted].sum()))
        extras = ids.new_empty(len(ids) * self._has_extras)
        self._sweep(batch, places, bounds, ids, extras)
        return Buckets(batch.bags.tolist(), ids, extras, edges.diff(), lengths, starts, is_sound)

    @functools.cached_property
    def _cpp_kernel(self) -> NativeKernel:
        real = "double" if self.layout.real == torch.float64 else "float"
        source, twins = cpp_source("bucket.cpp", f"using Real = {real};"), (self.triton_kernel,)
        return NativeKernel(Kernel("bucket_ids", "cpp", source, on_cuda=twins, tables=self.plan.table_names))

    @functools.cached_property
    def triton_kernel(self) -> Kernel:
        settings = {"LANES": OVER_IDS.lanes, "SPLIT": 1, "HAS_EXTRAS": self._has_extras}
        formats = {FORMATS[self.layout.real], Format.int32}
        source = triton_source("bucket", formats, **settings, **shared_fields(self.layout.features))
        return triton_kernel(source, "bucket_ids", OVER_IDS.warps, self.plan.table_names)

    def _on_cpp(self, batch: Batch, places: np.ndarray, cells: Tensor, ids: Tensor, extras: Tensor) -> None:
        records = *map(address, (self.layout.features, batch.operands, places)), len(places)
        outputs = cells.data_ptr(), ids.data_ptr(), extras.data_ptr() * self._has_extras, len(ids)
        if self._cpp_kernel.fails(*records, *outputs):
            raise find_fault(self.plan, batch.tensors)

    def _on_triton(self, batch: Batch, places: np.ndarray, cells: Tensor, ids: Tensor, extras: Tensor) -> Tensor:
        records = upload_records([self.layout.features, batch.operands, places], device := cells.device)
        is_sound, blocks = cells.new_ones(1, dtype=torch.int32), -(-int(places[:, Place.bags].max()) // OVER_IDS.lanes)
        arguments = [*records, is_sound, blocks, cells, ids, extras, len(ids)]
        on_device.launch(self.triton_kernel, device, (len(places) * blocks, 1), arguments)
        return is_sound

    def _on_aten(self, batch: Batch, places: np.ndarray, cells: Tensor, ids: Tensor, extras: Tensor) -> None:
        for call, place in zip(self.plan.calls(batch.tensors), places.tolist(), strict=True):
            if not place[Place.address]:
                continue
            items, block = Items.of(call, len(call.weight)), place[Place.stride]
            keys, order = (place[Place.items] + items.ids // block * place[Place.bags] + items.bags).sort(stable=True)
            if not len(ids):
                cells.index_add_(0, keys, torch.ones_like(keys))
                continue
            at = cells[keys] + torch.arange(len(keys), device=keys.device) - torch.searchsorted(keys, keys)
            ids[at] = (items.ids % block)[order]
            if self._has_extras:
                is_weighted = call.feature.weighting == "scale"
                extras[at] = (items.factors.double().view(torch.int64) if is_weighted else items.factors)[order]
