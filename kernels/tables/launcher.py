"""What the C++ and Triton launchers of a grouped lookup share: allocation, records, and reporting bad input."""

import abc
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.compat.dispatch import below_autograd
from jagfuse.ir.tables import Plan, TableInputError
from jagfuse.kernels.memory import empty
from jagfuse.kernels.tables.coalesced import remember
from jagfuse.kernels.tables.faults import find_fault
from jagfuse.kernels.tables.layout import Batch, Layout
from jagfuse.kernels.tables.leaves import store_gradients
from jagfuse.kernels.tables.operands import has_whole_rows
from jagfuse.kernels.tables.records import FORMATS, Feature, Operand, Place, Sink, Touched
from jagfuse.kernels.tables.scratch import Scratch

Wanted = Literal["none", "dense", "sparse"]


class SparseRows(NamedTuple):
    """A sparse gradient: `[1, touched]` strictly rising row numbers, and `[touched, width]` values."""

    numbers: Tensor
    values: Tensor


class Launcher(abc.ABC):
    """`operands` are always in the order of `Plan.slots`, and a result that had no gradient has None."""

    @abc.abstractmethod
    def pool(self, operands: Sequence[Tensor], find_winners: bool) -> tuple[list[Tensor], Tensor | None]:
        """The results and, on request, the winners of the max features: `[bags, width]` each, flat and end to end."""

    @abc.abstractmethod
    def table_gradients(
        self,
        operands: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        winners: Tensor | None,
        wanted: Sequence[Wanted],
        may_store: bool = False,
    ) -> list[Tensor | SparseRows | None]:
        """Reads the tables' shapes, but not their values.

        With `may_store`, the caller is the tables' backward, and a gradient that goes straight to `.grad` is None.
        """

    @abc.abstractmethod
    def factor_gradients(
        self, operands: Sequence[Tensor], gradients: Sequence[Tensor | None], wanted: Sequence[int]
    ) -> list[Tensor]:
        """The gradients of the sample weights of the features `wanted`."""


class KernelLauncher(Launcher):
    def __init__(self, plan: Plan) -> None:
        self.plan, self.layout = plan, Layout(plan)
        self.table_of = self.layout.features[:, Feature.table].copy()
        self.members = np.argsort(self.table_of, kind="stable")
        self._sinks = np.zeros((len(plan.tables), len(Sink)), np.int64)
        self._sinks[:, Sink.features] = np.bincount(self.table_of, minlength=len(plan.tables))
        self._sinks[:, Sink.first] = self._sinks[:, Sink.features].cumsum() - self._sinks[:, Sink.features]
        self._row_bytes = np.array([table.width * table.dtype.itemsize for table in plan.tables])
        self._touched = np.array([(t, each.width, FORMATS[each.dtype], 0, 0, 0) for t, each in enumerate(plan.tables)])
        self._scratch = Scratch()

    @abc.abstractmethod
    def _sum_rows(self, batch: Batch, places: np.ndarray, sinks: np.ndarray) -> None:
        """Adds the gradients into the sinks, and sets the count of each sparse one."""

    @abc.abstractmethod
    def _dot_rows(self, batch: Batch, places: np.ndarray) -> None: ...

    def table_gradients(
        self,
        operands: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        winners: Tensor | None,
        wanted: Sequence[Wanted],
        may_store: bool = False,
    ) -> list[Tensor | SparseRows | None]:
        batch, device, tables = self.layout.batch(operands), operands[0].device, self.plan.tables
        blocks = self._readable(batch, gradients)
        found: list[Tensor | SparseRows | None] = [None] * len(tables)
        sinks = self._sinks.copy()
        for t in [t for t, kind in enumerate(wanted) if kind == "dense"]:
            found[t] = dense = empty(operands[t].shape, tables[t].dtype, device).zero_()
            sinks[t, Sink.address] = dense.data_ptr()

        # Sparse gradients share one allocation, with room for every id to be a different row.
        sparse = np.array([t for t, kind in enumerate(wanted) if kind == "sparse"], np.int64)
        ids = np.bincount(self.table_of, self.layout.id_counts(batch), len(tables)).astype(np.int64)
        room = np.minimum(ids, batch.operands[: len(tables), Operand.size])[sparse]
        sizes = (np.stack([8 * room, room * self._row_bytes[sparse]]) + 63) // 64 * 64
        starts = sizes.cumsum().reshape(sizes.shape) - sizes
        memory = self._scratch.take(int(sizes.sum()) + 64, device)
        sinks[sparse, Sink.rows], sinks[sparse, Sink.address] = starts + memory.data_ptr()

        self._sum_rows(batch, self.layout.places(batch, blocks, winners, gradients=True), sinks)

        touched = self._touched[sparse]
        touched[:, Touched.count], touched[:, Touched.numbers :] = sinks[sparse, Sink.count], starts.T
        remember(memory, zip((starts[0] // 8).tolist(), touched[:, Touched.count].tolist(), strict=True))
        if may_store:
            touched = store_gradients(operands[: len(tables)], memory, touched)
        typed = functools.cache(memory.view)
        with below_autograd():  # Untracked, a view takes 1.0 us and not 1.4.
            for t, width, _, count, numbers_at, values_at in touched.tolist():
                dtype = tables[t].dtype
                found[t] = SparseRows(
                    typed(torch.int64).as_strided((1, count), (count, 1), numbers_at // 8),
                    typed(dtype).as_strided((count, width), (width, 1), values_at // dtype.itemsize),
                )
        return found

    def factor_gradients(
        self, operands: Sequence[Tensor], gradients: Sequence[Tensor | None], wanted: Sequence[int]
    ) -> list[Tensor]:
        batch = self.layout.batch(operands)
        blocks = self._readable(batch, gradients)
        places = self.layout.places(batch, blocks, None, gradients=True)
        factors = [operands[slot] for slot in self.layout.features[wanted, Feature.factors]]
        found = [factor.new_zeros(factor.shape, dtype=self.layout.real) for factor in factors]
        places[wanted, Place.items] = [gradient.data_ptr() for gradient in found]
        self._dot_rows(batch, places)
        return [gradient.to(factor.dtype) for gradient, factor in zip(found, factors, strict=True)]

    def _readable(self, batch: Batch, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        blocks: list[Tensor | None] = []
        for gradient, shape in zip(gradients, self.layout.result_shapes(batch), strict=True):
            if gradient is not None:
                if gradient.shape != shape:
                    raise TableInputError(f"a result of shape {shape} was given a gradient of {tuple(gradient.shape)}")
                gradient = gradient.to_dense().to(self.layout.real).resolve_neg()
                if gradient.dim() == 1 or not has_whole_rows(gradient):
                    gradient = gradient.contiguous()
            blocks.append(gradient)
        return blocks

    def _raise_fault(self, batch: Batch) -> NoReturn:
        raise find_fault(self.plan, batch.tensors)
