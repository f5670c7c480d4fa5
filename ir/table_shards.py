"""Reads a table, or its optimizer state, that may be a DTensor sharded by rows. Imports nothing distributed."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor | None) -> bool:
    return hasattr(type(tensor), "device_mesh")


def block_rows(rows: int, ranks: int) -> int:
    """The rows in each rank's block. The last blocks may be short, or empty."""
    return -(-rows // ranks)


def local_part(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def first_row(tensor: Any) -> int:
    """The number, in the whole table, of the first row that this rank holds."""
    if not is_sharded(tensor):
        return 0
    if len(tensor.placements) != 1 or not tensor.placements[0].is_shard(0):
        raise ValueError(f"expected a table sharded by rows over a 1-D mesh, but found {tensor.placements}")
    mesh, rows = tensor.device_mesh, tensor.shape[0]
    return min(rows, mesh.get_local_rank() * block_rows(rows, mesh.size()))
