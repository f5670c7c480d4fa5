"""The form in which a rank's part of a table's gradient is handed to autograd."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir.compat.distributed import local_part, placed_like
from jagfuse.kernels.tables.claims import is_claimed
from jagfuse.kernels.tables.launcher import SparseRows, Wanted
from jagfuse.kernels.tables.lookup import sparse_gradient
from jagfuse.kernels.tables.shards import own_part


def wanted_for(tables: Sequence[Tensor], needs: Sequence[bool]) -> list[Wanted]:
    pairs = zip(tables, needs, strict=False)
    return ["none" if not need else "sparse" if is_claimed(table) else "dense" for table, need in pairs]


def placed(table: Tensor, part: Tensor | SparseRows | None, wanted: Wanted) -> Tensor | None:
    """Spread like the table, or for a table optimizer a plain sparse tensor with zeros where other ranks hold it.

    A rank that holds nothing gets an empty gradient, so that its optimizer counts the step like the others.
    """
    held, width = local_part(table), table.shape[1]
    if wanted == "none":
        return None
    if wanted == "dense":
        return placed_like(table, part if isinstance(part, Tensor) else torch.zeros_like(held))
    if not isinstance(part, SparseRows) or (own := own_part(table)) is None:
        return sparse_gradient(
            SparseRows(held.new_empty(1, 0, dtype=torch.int64), held.new_empty(0, width)), table.shape
        )
    rows, columns = own
    values = part.values if held.shape[1] == width else F.pad(part.values, (columns.start, width - columns.stop))
    return sparse_gradient(SparseRows(part.numbers.add_(rows.start), values), table.shape)
