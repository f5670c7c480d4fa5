"""Sorts the ids of a group's features into one message for each rank, and reads such messages.

With F features, a message is int64 words:

    bags      F                   each feature's number of bags
    starts    F                   where each feature's ids start
    offsets   sum(bags) + F       each feature's bounds, from 0
    ids       n                   rows of the receiver's block
    extras    n, or none          if any feature has sample weights or takes a maximum: for each id, its weight as
                                  a float64, or its place in its bag
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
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
from jagfuse.kernels.tables.shards import block_rows
from jagfuse.kernels.tables.sources import cpp_source, shared_fields, triton_kernel, triton_source


class Census(NamedTuple):
    """How many ids of each bag go to each rank. All of it stays on the device."""

    batch: Batch
    places: np.ndarray
    counts: Tensor
    sizes: Tensor
    """The size of the message for each rank; all -1 if an id or offset is bad."""


class Messages(NamedTuple):
    words: Tensor
    lengths: list[Tensor]
    """For each feature, how many ids of each bag are not padding."""


class Bucketer:
    """Its operands are those of `plan`, with tables of the whole shape, whose values it never reads."""

    def __init__(self, plan: Plan, ranks: int, target: str) -> None:
        self.plan, self.ranks, self.layout = plan, ranks, Layout(plan)
        self.has_extras = any(feature.mode == "max" or feature.weighting == "scale" for feature in plan.features)
        sweeps: dict[str, Any] = {"cpp": self._on_cpp, "triton": self._on_triton, "aten": self._on_aten}
        self._sweep: Callable[..., Tensor | None] = sweeps[target]

    def count(self, operands: Sequence[Tensor]) -> Census:
        batch, device = self.layout.batch(operands), operands[0].device
        spans = batch.bags + 1
        places = np.zeros((len(spans), len(Place)), np.int64)
        places[:, Place.bags], places[:, Place.address], places[:, Place.items] = (
            batch.bags,
            1,
            spans.cumsum() - spans + 1,
        )
        counts = torch.zeros(self.ranks, int(spans.sum()), dtype=torch.int64, device=device)
        is_sound = self._sweep(batch, places, counts, counts.new_empty(0), counts.new_empty(0))
        sizes = 2 * len(spans) + counts.shape[1] + counts.sum(1) * (1 + self.has_extras)
        return Census(batch, places, counts, sizes if is_sound is None else sizes.masked_fill(is_sound == 0, -1))

    def write(self, census: Census, listed: list[int]) -> Messages:
        """`listed` is `census.sizes`, which the caller has read and found sound."""
        batch, places, counts, sizes = census
        firsts, device = places[:, Place.items] - 1, counts.device
        ends = counts.cumsum(1)
        starts = ends[:, upload(firsts, device)]
        offsets = ends - ends[:, upload(firsts.repeat(batch.bags + 1), device)]
        heads = torch.cat([upload(batch.bags, device).expand_as(starts), starts, offsets], 1)
        words = counts.new_empty(sum(listed))
        for message, head in zip(words.split(listed), heads, strict=True):
            message[: len(head)] = head
        cursors = ends - counts + (sizes.cumsum(0) - sizes + heads.shape[1])[:, None]
        self._sweep(batch, places, cursors, words, ends[:, -1] * self.has_extras)
        pieces = counts.sum(0).split([size for bags in batch.bags.tolist() for size in (1, bags)])
        return Messages(words, list(pieces[1::2]))

    def read(self, words: Tensor, sizes: Sequence[int]) -> tuple[list[Tensor], list[list[int]]]:
        """The ids, offsets and factors of each sender's features, in that order, and each sender's bag counts."""
        features, operands, bags = self.plan.features, [], []
        count = len(features)
        messages = words.split(list(sizes))
        for message, head in zip(messages, torch.stack([m[: 2 * count] for m in messages]).tolist(), strict=True):
            spans = [size + 1 for size in head[:count]]
            total = (len(message) - 2 * count - sum(spans)) // (1 + self.has_extras)
            ids = [stop - start for start, stop in itertools.pairwise([*head[count:], total])]
            parts = message[2 * count :].split(spans + ids * (1 + self.has_extras))
            for k, feature in enumerate(features):
                operands += [parts[count + k], parts[k]]
                if feature.mode == "max":
                    operands.append(parts[2 * count + k])
                elif feature.weighting == "scale":
                    operands.append(parts[2 * count + k].view(torch.float64))
            bags.append(head[:count])
        return operands, bags

    @functools.cached_property
    def _cpp_kernel(self) -> NativeKernel:
        real = "double" if self.layout.real == torch.float64 else "float"
        source, twins = cpp_source("bucket.cpp", f"using Real = {real};"), (self.triton_kernel,)
        return NativeKernel(Kernel("bucket_ids", "cpp", source, on_cuda=twins, tables=self.plan.table_names))

    @functools.cached_property
    def triton_kernel(self) -> Kernel:
        settings = {"LANES": OVER_IDS.lanes, "SPLIT": 1} | shared_fields(self.layout.features)
        source = triton_source("bucket", {FORMATS[self.layout.real], Format.int32}, **settings)
        return triton_kernel(source, "bucket_ids", OVER_IDS.warps, self.plan.table_names)

    def _on_cpp(self, batch: Batch, places: np.ndarray, cells: Tensor, words: Tensor, gaps: Tensor) -> None:
        records = *map(address, (self.layout.features, batch.operands, places)), len(places)
        outputs = cells.data_ptr(), cells.shape[1], self.ranks, words.data_ptr(), gaps.data_ptr(), len(words)
        if self._cpp_kernel.fails(*records, *outputs):
            raise find_fault(self.plan, batch.tensors)

    def _on_triton(self, batch: Batch, places: np.ndarray, cells: Tensor, words: Tensor, gaps: Tensor) -> Tensor:
        """The other targets raise for bad input. That would take a wait here, so this returns a word that is then 0."""
        records = upload_records([self.layout.features, batch.operands, places], device := cells.device)
        is_sound, blocks = cells.new_ones(1, dtype=torch.int32), -(-int(batch.bags.max()) // OVER_IDS.lanes)
        outputs = cells, cells.shape[1], self.ranks, words, gaps, len(words)
        on_device.launch(self.triton_kernel, device, (len(places) * blocks, 1), [*records, is_sound, blocks, *outputs])
        return is_sound

    def _on_aten(self, batch: Batch, places: np.ndarray, cells: Tensor, words: Tensor, gaps: Tensor) -> None:
        for call, first in zip(self.plan.calls(batch.tensors), places[:, Place.items].tolist(), strict=True):
            items, block = Items.of(call, len(call.weight)), max(1, block_rows(len(call.weight), self.ranks))
            ranks = items.ids // block
            keys, order = (ranks * cells.shape[1] + first + items.bags).sort(stable=True)
            if not len(words):
                cells.view(-1).index_add_(0, keys, torch.ones_like(keys))
                continue
            at = cells.view(-1)[keys] + torch.arange(len(keys), device=keys.device) - torch.searchsorted(keys, keys)
            extras = items.factors.double().view(torch.int64) if call.feature.weighting == "scale" else items.factors
            words[at + gaps[ranks[order]]] = extras[order]
            words[at] = (items.ids % block)[order]
