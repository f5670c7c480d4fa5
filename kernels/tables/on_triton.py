"""Launches the Triton kernels of a grouped lookup."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.ir.tables import Plan
from jagfuse.kernels import cache, on_device
from jagfuse.kernels.memory import empty
from jagfuse.kernels.tables.launcher import KernelLauncher
from jagfuse.kernels.tables.layout import Batch
from jagfuse.kernels.tables.operands import upload, upload_records
from jagfuse.kernels.tables.records import Feature, Format, Operand, Place, Sink
from jagfuse.kernels.tables.sources import alignment_of, shared_fields, triton_kernel, triton_source
from jagfuse.kernels.tuning import LONG_ROW_ELEMENTS, NARROWEST, Tuner


class Schedule(NamedTuple):
    lanes: int
    """How many rows a program reads at once."""
    split: int
    """How many of those belong to one bag."""
    warps: int


def schedules_for(tile: int) -> list[Schedule]:
    """The usual one first, then those for short, long and very long bags. A warp reads 256 elements at once."""
    lanes = min(256 // tile, 16)
    return [Schedule(lanes, 2, 1), Schedule(lanes, 1, 1), Schedule(8, 8, 1), Schedule(32, 32, 4)]


OVER_IDS = Schedule(8, 1, 1)
"""For the kernels that read no rows."""
WIDEST_TILE = 64
CHUNK = 128

_BAD_INPUT = "jagfuse: a table got a bad id or offset; options={'check': True} names it"
_ROW_BITS = 44
_NO_KEY = 1 << 62
_MODULES = {
    "lookup_tables": "lookup",
    "factor_gradients": "lookup",
    "list_shares": "gradients",
    "sum_shares": "gradients",
}


def tile_for(width: int) -> int:
    return min(WIDEST_TILE, max(8, 1 << (width - 1).bit_length()))


class TritonLauncher(KernelLauncher):
    def __init__(self, plan: Plan, check: bool) -> None:
        super().__init__(plan)
        self._check = check
        widest = max(table.width for table in plan.tables)
        self._tile = tile_for(widest)
        self._tiles = -(-widest // self._tile)
        self.kernel = functools.cache(self._kernel)
        self._schedules = [each for each in schedules_for(self._tile) if each.split == 1 or not self.layout.takes_max]
        self._usual = dict.fromkeys(["factor_gradients", "sum_shares"], schedules_for(self._tile)[1])
        self._usual |= {"lookup_tables": self._schedules[0], "list_shares": OVER_IDS}
        identity = cache.digest(self.kernel("lookup_tables").source, repr(self._schedules))
        self._tuner = Tuner(identity, len(self._schedules))
        # A thread reads four 8-bit values at once, and 4-bit rows need no alignment.
        self._scales = np.array([{8: 4, 4: 16}.get(table.bits, 1) for table in plan.tables])
        self._element_sizes = np.array([{8: 4, 4: 16}.get(table.bits, table.dtype.itemsize) for table in plan.tables])
        dtypes = [table.dtype for table in plan.tables] + [result.dtype for result in plan.results]
        self.best_alignment = alignment_of(self.layout.widths * min(4, *(dtype.itemsize for dtype in dtypes)))

    def _kernel(
        self, name: str, alignment: int = 0, schedule: Schedule | None = None, has_int32: bool = True
    ) -> Kernel:
        schedule = schedule or self._usual[name]
        formats = set(self.layout.features[:, [Feature.format, Feature.result_format]].flatten().tolist())
        formats |= {Format.int32} if has_int32 else set()
        settings = shared_fields(self.layout.features) | {"LONG_ROW_ELEMENTS": LONG_ROW_ELEMENTS}
        settings |= {"LANES": schedule.lanes, "SPLIT": schedule.split, "TILE": self._tile, "TILES": self._tiles}
        settings |= {"TAKES_MAX": self.layout.takes_max, "CHUNK": CHUNK, "ROW_BITS": _ROW_BITS, "NO_KEY": _NO_KEY}
        source = triton_source(_MODULES[name], formats, **settings, ALIGNMENT=alignment)
        return triton_kernel(source, name, schedule.warps, self.plan.table_names)

    def _alignment(self, batch: Batch, places: np.ndarray) -> int:
        tables = batch.operands[: len(self.plan.tables)]
        rows = tables[:, Operand.address] * self._scales, tables[:, Operand.stride] * self._element_sizes
        return self.best_alignment and alignment_of(*rows, places[:, [Place.address, Place.stride]])

    def _over_bags(
        self, name: str, alignment: int, batch: Batch, places: np.ndarray, *more: Tensor, way: Schedule | None = None
    ) -> None:
        device, way = batch.tensors[0].device, way or self._usual[name]
        blocks = -(-int(batch.bags.max()) * way.split // way.lanes)
        programs = len(places) * blocks * (self._tiles if name == "lookup_tables" else 1)
        records = upload_records([self.layout.features, batch.operands, places], device)
        word = on_device.soundness(device, waits=self._check)
        kernel = self.kernel(name, alignment, way, bool((batch.operands[:, Operand.dtype] == Format.int32).any()))
        on_device.launch(kernel, device, (programs, 1), [*records, word, blocks, *more])
        if not on_device.proved_sound(word, device, _BAD_INPUT):
            self._raise_fault(batch)

    def pool(self, operands: Sequence[Tensor], find_winners: bool) -> tuple[list[Tensor], Tensor | None]:
        batch, device = self.layout.batch(operands), operands[0].device
        results = [
            empty(shape, result.dtype, device)
            for shape, result in zip(self.layout.result_shapes(batch), self.plan.results, strict=True)
        ]
        winners = None
        if find_winners and self.layout.takes_max:
            winners = torch.empty(int(batch.bags @ self.layout.max_widths), dtype=torch.int32, device=device)
        self._pool(batch, self.layout.places(batch, results, winners))
        return results, winners

    def _pool(self, batch: Batch, places: np.ndarray) -> None:
        device, alignment = batch.tensors[0].device, self._alignment(batch, places)
        flag = self._tuner.flag(device)

        def run(number: int) -> None:
            self._over_bags("lookup_tables", alignment, batch, places, flag, way=self._schedules[number])

        elements = int(self.layout.id_counts(batch) @ self.layout.widths.clip(min=NARROWEST))
        run(self._tuner.choose(device, int(batch.bags.sum()), elements, run))

    def _dot_rows(self, batch: Batch, places: np.ndarray) -> None:
        self._over_bags("factor_gradients", self._alignment(batch, places), batch, places)

    def _sum_rows(self, batch: Batch, places: np.ndarray, sinks: np.ndarray) -> None:
        device, real = batch.tensors[0].device, self.layout.real
        places[:, Place.address] *= sinks[self.table_of, Sink.address] != 0
        counts = self.layout.id_counts(batch) * (places[:, Place.address] != 0)
        places[:, Place.items] = counts.cumsum() - counts
        if not (count := int(counts.sum())):
            return
        keys = torch.full((count,), _NO_KEY, device=device)
        shares, scales = keys.new_empty(count, 5), keys.new_empty(count, dtype=real)
        written = places[:, [Place.address, Place.stride]], sinks[:, Sink.address]
        alignment = self.best_alignment and alignment_of(*written)
        self._over_bags("list_shares", alignment, batch, places, keys, shares, scales)

        keys, order = keys.sort(stable=True)
        lanes, chunks = self._usual["sum_shares"].lanes, -(-count // CHUNK)
        most_runs = min(count, int(batch.operands[: len(sinks), Operand.size].sum()) + 1)
        starts_a_run = keys.diff(prepend=keys.new_full((1,), -1)) != 0
        runs = starts_a_run.nonzero_static(size=most_runs + lanes, fill_value=count)[:, 0]
        first_keys = torch.searchsorted(keys, torch.arange(len(sinks) + 1, device=device) << _ROW_BITS)
        first_runs = torch.searchsorted(runs, first_keys)
        carries = keys.new_empty((chunks, self._tiles * self._tile), dtype=real)
        arguments = keys, order, shares, scales, runs, first_runs, upload(sinks, device), carries, count
        for pieces, carrying in ((chunks, 1), (most_runs, 0)):
            programs = -(-pieces // lanes) * self._tiles
            on_device.launch(self.kernel("sum_shares", alignment), device, (programs, 1), [*arguments, carrying])
        if sinks[:, Sink.rows].any():  # The size of a sparse gradient depends on the data.
            sinks[:, Sink.count] = first_runs.diff().cpu().numpy()
