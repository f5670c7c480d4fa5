"""Launches the C++ kernels of a grouped lookup. Each is compiled on first use, for the widths in the plan."""

import functools
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels.native import BAD_ARGUMENT, NativeKernel
from jagfuse.kernels.tables.faults import find_fault
from jagfuse.kernels.tables.launcher import KernelLauncher
from jagfuse.kernels.tables.layout import Batch, check_operands
from jagfuse.kernels.tables.on_triton import TritonLauncher
from jagfuse.kernels.tables.operands import address
from jagfuse.kernels.tables.records import Format
from jagfuse.kernels.tables.sources import cpp_source


class CppLauncher(KernelLauncher):
    def _kernel(self, file: str, name: str, variants: list[str], *on_cuda: str) -> Kernel:
        real = "double" if self.layout.real == torch.float64 else "float"
        listed = f"const Variant variants[] = {{{', '.join(variants)}}};"
        source, twin = cpp_source(file, f"using Real = {real};", listed), TritonLauncher(self.plan, False)
        twins = tuple(twin.kernel(each, twin.best_alignment) for each in on_cuda or [name])
        return Kernel(name, "cpp", source, on_cuda=twins, tables=self.plan.table_names)

    @functools.cached_property
    def lookup_kernel(self) -> Kernel:
        variants = [f"pool<{', '.join(str(int(trait)) for trait in variant)}>" for variant in self.layout.variants]
        return self._kernel("lookup.cpp", "lookup_tables", variants)

    @functools.cached_property
    def words(self) -> array:
        """All that the lookup's kernel needs beside its tensors."""
        return array("q", self.layout.features.tobytes())

    @functools.cached_property
    def _lookups(self) -> list[NativeKernel]:
        """The lookup's kernel, without and with a result for the winners."""
        return [NativeKernel(self.lookup_kernel, len(self.plan.results) + more) for more in (0, 1)]

    @functools.cached_property
    def _gradients(self) -> NativeKernel:
        variants = [
            "nullptr" if format in (Format.uint8, Format.uint4) else f"sum_runs<{format}, {width}>"
            for format, width, *_ in self.layout.variants
        ]
        return NativeKernel(self._kernel("gradients.cpp", "table_gradients", variants, "list_shares", "sum_shares"))

    @functools.cached_property
    def _factors(self) -> NativeKernel:
        variants = [f"dot_rows<{format}, {width}>" for format, width, *_ in self.layout.variants]
        return NativeKernel(self._kernel("factors.cpp", "factor_gradients", variants))

    def pool(self, operands: Sequence[Tensor], find_winners: bool) -> tuple[list[Tensor], Tensor | None]:
        has_winners = find_winners and self.layout.takes_max
        status, results = self._lookups[has_winners](operands, self.words)
        if status == BAD_ARGUMENT:
            check_operands(self.plan, operands)
            raise ValueError("a lookup was given a tensor that has no data on the CPU")
        if status:
            raise find_fault(self.plan, operands)
        return (results[:-1], results[-1]) if has_winners else (results, None)

    def _sum_rows(self, batch: Batch, places: np.ndarray, sinks: np.ndarray) -> None:
        records = map(address, (self.layout.features, batch.operands, places, self.members, sinks))
        if self._gradients.fails(*records, len(sinks)):
            self._raise_fault(batch)

    def _dot_rows(self, batch: Batch, places: np.ndarray) -> None:
        if self._factors.fails(*map(address, (self.layout.features, batch.operands, places)), len(places)):
            self._raise_fault(batch)
