"""Launches the C++ kernels of a grouped lookup. Each is compiled on first use, for the widths in the plan."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels.tables.launcher import KernelLauncher
from jagfuse.kernels.tables.layout import Batch
from jagfuse.kernels.tables.on_triton import TritonLauncher
from jagfuse.kernels.tables.operands import address
from jagfuse.kernels.tables.records import Format
from jagfuse.kernels.tables.sources import cpp_function, cpp_source


class CppLauncher(KernelLauncher):
    def _build(self, file: str, name: str, arguments: int, variants: list[str], *on_cuda: str) -> Callable[..., int]:
        real = "double" if self.layout.real == torch.float64 else "float"
        listed = f"const Variant variants[] = {{{', '.join(variants)}}};"
        source, twin = cpp_source(file, f"using Real = {real};", listed), TritonLauncher(self.plan, False)
        twins = tuple(twin.kernel(each, twin.best_alignment) for each in on_cuda or [name])
        kernel = Kernel(name, "cpp", source, on_cuda=twins, tables=self.plan.table_names)
        return functools.partial(cpp_function(kernel, arguments), address(self.layout.features))

    @functools.cached_property
    def _lookup(self) -> Callable[..., int]:
        variants = [f"pool<{', '.join(str(int(trait)) for trait in variant)}>" for variant in self.layout.variants]
        return self._build("lookup.cpp", "lookup_tables", 5, variants)

    @functools.cached_property
    def _gradients(self) -> Callable[..., int]:
        variants = [
            "nullptr" if format in (Format.uint8, Format.uint4) else f"sum_runs<{format}, {width}>"
            for format, width, *_ in self.layout.variants
        ]
        return self._build("gradients.cpp", "table_gradients", 7, variants, "list_shares", "sum_shares")

    @functools.cached_property
    def _factors(self) -> Callable[..., int]:
        variants = [f"dot_rows<{format}, {width}>" for format, width, *_ in self.layout.variants]
        return self._build("factors.cpp", "factor_gradients", 5, variants)

    def _pool(self, batch: Batch, places: np.ndarray) -> None:
        if self._lookup(address(batch.operands), address(places), len(places), torch.get_num_threads()):
            self._raise_fault(batch)

    def _sum_rows(self, batch: Batch, places: np.ndarray, sinks: np.ndarray) -> None:
        records = map(address, (batch.operands, places, self.members, sinks))
        status = self._gradients(*records, len(sinks), torch.get_num_threads())
        if status == 1:
            self._raise_fault(batch)
        if status:
            raise MemoryError("there is not enough memory to sort the ids of a table for its gradient")

    def _dot_rows(self, batch: Batch, places: np.ndarray) -> None:
        if self._factors(address(batch.operands), address(places), len(places), torch.get_num_threads()):
            self._raise_fault(batch)
