"""Launches the Triton kernels of a grouped lookup."""

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.tables import Plan
from jagfuse.kernels.tables.launcher import KernelLauncher
from jagfuse.kernels.tables.layout import Batch
from jagfuse.kernels.tables.operands import upload
from jagfuse.kernels.tables.records import Feature, Place, Sink
from jagfuse.kernels.tables.sources import failed, launch_triton, triton_source

# Not yet tuned on a GPU: 16 bags of up to 64 columns give each of a program's 128 threads 8 sums.
BAGS = 16
WIDEST_TILE = 64
CHUNK = 128

_ROW_BITS = 44
_NO_KEY = 1 << 62


def tile_for(width: int) -> int:
    return min(WIDEST_TILE, max(8, 1 << (width - 1).bit_length()))


class TritonLauncher(KernelLauncher):
    def __init__(self, plan: Plan, check: bool) -> None:
        super().__init__(plan)
        self._check, self._features = check, dict[torch.device, Tensor]()
        widest = max(table.width for table in plan.tables)
        self._tile = tile_for(widest)
        self._tiles = -(-widest // self._tile)
        formats = set(self.layout.features[:, [Feature.format, Feature.result_format]].flatten().tolist())
        settings = {"BAGS": BAGS, "TILE": self._tile, "TILES": self._tiles, "TAKES_MAX": self.layout.takes_max}
        self.forward_source = triton_source("lookup", formats, **settings)
        self.backward_source = triton_source(
            "gradients", formats, **settings, CHUNK=CHUNK, ROW_BITS=_ROW_BITS, NO_KEY=_NO_KEY
        )

    def _over_bags(self, source: str, name: str, tiles: int, batch: Batch, places: np.ndarray, *more: Tensor) -> None:
        device, blocks = batch.tensors[0].device, -(-int(batch.bags.max()) // BAGS)
        if device not in self._features:
            self._features[device] = torch.from_numpy(self.layout.features).to(device)
        records = self._features[device], upload(batch.operands, device), upload(places, device)
        status = torch.zeros(1, dtype=torch.int32, device=device)
        launch_triton(source, name, len(places) * blocks * tiles, *records, status, blocks, *more)
        if failed(status, self._check, "jagfuse: a table got a bad id or offset; options={'check': True} names it"):
            self._raise_fault(batch)

    def _pool(self, batch: Batch, places: np.ndarray) -> None:
        self._over_bags(self.forward_source, "lookup_tables", self._tiles, batch, places)

    def _dot_rows(self, batch: Batch, places: np.ndarray) -> None:
        self._over_bags(self.forward_source, "factor_gradients", 1, batch, places)

    def _sum_rows(self, batch: Batch, places: np.ndarray, sinks: np.ndarray) -> None:
        device, real = batch.tensors[0].device, self.layout.real
        places[:, Place.address] *= sinks[self.table_of, Sink.address] != 0
        counts = self.layout.id_counts(batch) * (places[:, Place.address] != 0)
        places[:, Place.items] = counts.cumsum() - counts
        if not (count := int(counts.sum())):
            return
        keys = torch.full((count,), _NO_KEY, device=device)
        shares, scales = keys.new_empty(count, 5), keys.new_empty(count, dtype=real)
        self._over_bags(self.backward_source, "list_shares", 1, batch, places, keys, shares, scales)

        keys, order = keys.sort(stable=True)
        # runs[k] counts the runs that start before place k.
        runs = torch.nn.functional.pad((keys.diff(prepend=keys.new_full((1,), -1)) != 0).cumsum(0), (1, 0))
        first_runs = runs[torch.searchsorted(keys, torch.arange(len(sinks) + 1, device=device) << _ROW_BITS)]
        chunks = -(-count // CHUNK)
        carries = keys.new_empty((chunks, self._tiles * self._tile), dtype=real)
        arguments = keys, order, shares, scales, runs, first_runs, upload(sinks, device), carries, count
        for lanes, carrying in ((chunks, 1), (count, 0)):
            launch_triton(self.backward_source, "sum_shares", -(-lanes // BAGS) * self._tiles, *arguments, carrying)
        if sinks[:, Sink.rows].any():  # The size of a sparse gradient depends on the data.
            sinks[:, Sink.count] = first_runs.diff().cpu().numpy()
