"""Reads a table, or its optimizer state, that may be a DTensor sharded by rows. Imports nothing distributed."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor | None) -> bool:
    return hasattr(type(tensor), "device_mesh")


def block_rows(rows: int, ranks: int) -> int:
    """The rows in each rank's block. The last blocks may be short, or empty."""
    return -(-rows // ranks)


def first_row(tensor: Any) -> int:
    """The number, in the whole table, of the first row that this rank holds."""
    if not is_sharded(tensor):
        return 0
    *others, last = tensor.placements
    if not last.is_shard(0) or not all(other.is_replicate() for other in others):
        raise ValueError(
            f"expected a table sharded by rows over the last mesh dimension, but found {tensor.placements}"
        )
    rows, mesh = tensor.shape[0], tensor.device_mesh
    return min(rows, mesh.get_local_rank(len(others)) * block_rows(rows, mesh.shape[-1]))


def shard_groups(tensor: Any) -> list[Any]:
    """The process groups that a tensor is split over; none if this rank has all of it."""
    placements = tensor.placements if is_sharded(tensor) else ()
    return [tensor.device_mesh.get_group(dim) for dim, placement in enumerate(placements) if placement.is_shard()]
