"""Launches the Triton kernels of a grouped lookup."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.ir.tables import Plan
from jagfuse.kernels import cache, on_device, triton_loader
from jagfuse.kernels.memory import empty
from jagfuse.kernels.tables.launcher import KernelLauncher
from jagfuse.kernels.tables.layout import Batch
from jagfuse.kernels.tables.operands import upload
from jagfuse.kernels.tables.records import Feature, Operand, Place, Sink
from jagfuse.kernels.tables.sources import alignment_of, triton_kernel, triton_source
from jagfuse.kernels.tuning import LONG_ROW_ELEMENTS, Tuner


class Schedule(NamedTuple):
    lanes: int
    """How many rows a program reads at once."""
    split: int
    """How many of those belong to one bag."""
    is_even: bool = False
    """Whether the lanes take the items of all the program's bags in turn, so that none waits for a long bag."""


# Not yet tuned on a GPU: 16 rows of up to 64 columns give each of a program's 128 threads 8 sums.
SCHEDULES = USUAL, *_ = Schedule(16, 1), Schedule(32, 1), Schedule(16, 1, True), Schedule(16, 4), Schedule(32, 32)
WIDEST_TILE = 64
CHUNK = 128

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
        self._check, self._features = check, dict[torch.device, Tensor]()
        widest = max(table.width for table in plan.tables)
        self._tile = tile_for(widest)
        self._tiles = -(-widest // self._tile)
        self.kernel = functools.cache(self._kernel)
        self._schedules = [
            each for each in SCHEDULES if (each.split == 1 and not each.is_even) or not self.layout.takes_max
        ]
        identity = cache.digest(self.kernel("lookup_tables").source, repr(self._schedules))
        self._tuner = Tuner(identity, len(self._schedules))
        # A thread reads four 8-bit values at once, and 4-bit rows need no alignment.
        self._scales = np.array([{8: 4, 4: 16}.get(table.bits, 1) for table in plan.tables])
        self._element_sizes = np.array([{8: 4, 4: 16}.get(table.bits, table.dtype.itemsize) for table in plan.tables])
        dtypes = [table.dtype for table in plan.tables] + [result.dtype for result in plan.results]
        self.best_alignment = alignment_of(self.layout.widths * min(4, *(dtype.itemsize for dtype in dtypes)))

    def _kernel(self, name: str, alignment: int = 0, schedule: Schedule = USUAL) -> Kernel:
        formats = set(self.layout.features[:, [Feature.format, Feature.result_format]].flatten().tolist())
        settings = {"LANES": schedule.lanes, "SPLIT": schedule.split, "TILE": self._tile, "TILES": self._tiles}
        settings |= {"IS_EVEN": schedule.is_even, "LANES_BITS": schedule.lanes.bit_length() - 1}
        settings |= {"TAKES_MAX": self.layout.takes_max, "CHUNK": CHUNK, "ROW_BITS": _ROW_BITS, "NO_KEY": _NO_KEY}
        source = triton_source(
            _MODULES[name], formats, **settings, ALIGNMENT=alignment, LONG_ROW_ELEMENTS=LONG_ROW_ELEMENTS
        )
        return triton_kernel(source, name, self.plan.table_names)

    def _alignment(self, batch: Batch, places: np.ndarray) -> int:
        tables = batch.operands[: len(self.plan.tables)]
        rows = tables[:, Operand.address] * self._scales, tables[:, Operand.stride] * self._element_sizes
        return self.best_alignment and alignment_of(*rows, places[:, [Place.address, Place.stride]])

    def _over_bags(
        self, kernel: Kernel, tiles: int, batch: Batch, places: np.ndarray, *more: Tensor, way: Schedule = USUAL
    ) -> None:
        device, blocks = batch.tensors[0].device, -(-int(batch.bags.max()) * way.split // way.lanes)
        if device not in self._features:
            self._features[device] = upload(self.layout.features, device)
        records = self._features[device], upload(batch.operands, device), upload(places, device)
        status = on_device.new_status(device)
        on_device.launch(kernel, (len(places) * blocks * tiles,), [*records, status, blocks, *more])
        if on_device.status_of(
            status, self._check, "jagfuse: a table got a bad id or offset; options={'check': True} names it"
        ):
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

        def run(number: int) -> None:
            way = self._schedules[number]
            kernel = self.kernel("lookup_tables", alignment, way)
            self._over_bags(kernel, self._tiles, batch, places, self._tuner.flag(device), way=way)

        elements = int(self.layout.id_counts(batch) @ self.layout.widths)
        with triton_loader.on_device(device):
            run(self._tuner.choose(device, int(batch.bags.sum()), elements, run))

    def _dot_rows(self, batch: Batch, places: np.ndarray) -> None:
        self._over_bags(self.kernel("factor_gradients", self._alignment(batch, places)), 1, batch, places)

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
        self._over_bags(self.kernel("list_shares", alignment), 1, batch, places, keys, shares, scales)

        keys, order = keys.sort(stable=True)
        # runs[k] counts the runs that start before place k.
        runs = torch.nn.functional.pad((keys.diff(prepend=keys.new_full((1,), -1)) != 0).cumsum(0), (1, 0))
        first_runs = runs[torch.searchsorted(keys, torch.arange(len(sinks) + 1, device=device) << _ROW_BITS)]
        chunks = -(-count // CHUNK)
        carries = keys.new_empty((chunks, self._tiles * self._tile), dtype=real)
        arguments = keys, order, shares, scales, runs, first_runs, upload(sinks, device), carries, count
        for lanes, carrying in ((chunks, 1), (count, 0)):
            programs = -(-lanes // USUAL.lanes) * self._tiles
            on_device.launch(self.kernel("sum_shares", alignment), (programs,), [*arguments, carrying])
        if sinks[:, Sink.rows].any():  # The size of a sparse gradient depends on the data.
            sinks[:, Sink.count] = first_runs.diff().cpu().numpy()
