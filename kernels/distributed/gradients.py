"""The form in which a rank's part of a table's gradient is handed to autograd."""

from collections.abc import Container, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir.compat.distributed import local_part, placed_like
from jagfuse.kernels.tables.claims import are_claimed
from jagfuse.kernels.tables.launcher import SparseRows, Wanted
from jagfuse.kernels.tables.lookup import sparse_gradient
from jagfuse.kernels.tables.shards import own_part

Part = Tensor | SparseRows


def wanted_for(tables: Sequence[Any], needs: Sequence[bool], used: Container[int]) -> list[Wanted]:
    """On a 2-D mesh, another replica's loss may have used a table that is not among `used`."""
    wanted: list[Wanted] = ["none"] * len(tables)
    for t, (table, is_claimed) in enumerate(zip(tables, are_claimed(tables), strict=True)):
        if needs[t] and (t in used or table.device_mesh.ndim == 2):
            wanted[t] = "sparse" if is_claimed else "dense"
    return wanted


def untouched(table: Tensor, wanted: Wanted) -> Part:
    if wanted == "dense":
        return torch.zeros_like(table, requires_grad=False)
    return SparseRows(table.new_empty(1, 0, dtype=torch.int64), table.new_empty(0, table.shape[1]))


def placed(table: Tensor, part: Part | None, wanted: Wanted) -> Tensor | None:
    """Spread like the table, or for a table optimizer a plain sparse tensor with zeros where other ranks hold it.

    A rank that holds nothing gets an empty gradient, so that its optimizer counts the step like the others.
    """
    if wanted == "none":
        return None
    part, width = untouched(local_part(table), wanted) if part is None else part, table.shape[1]
    if not isinstance(part, SparseRows):
        return placed_like(table, part)
    rows, columns = own_part(table) or (slice(0, 0), slice(0, 0))
    values = part.values if part.values.shape[1] == width else F.pad(part.values, (columns.start, width - columns.stop))
    return sparse_gradient(SparseRows(part.numbers.add_(rows.start), values), table.shape)
