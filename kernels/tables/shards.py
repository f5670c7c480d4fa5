"""Reads where a table, or its optimizer state, lies among the ranks. Imports nothing distributed.

A sharded table is a DTensor, on the user's mesh if every rank holds some of it. Otherwise it has a mesh of its own,
whose dimensions' names say which groups it is a part of, and how it is spread there. So whatever copies or derives the
tensor keeps that. Such a mesh has no process groups, since all ranks of the world would have to make those together.
"""

import functools
import json
from typing import Any, NamedTuple

from torch import Tensor

from jagfuse.ir.compat.distributed import group_named, local_part, placing_of

_PART_OF = "jagfuse part of "


class Spread(NamedTuple):
    """A table is cut along `axis` into one block for each holder. With no axis, each holder has all of it."""

    axis: int | None
    holders: tuple[int, ...]
    """Rising ranks of the group that the tables are sharded over."""

    @property
    def is_replicated(self) -> bool:
        return self.axis is None and len(self.holders) > 1

    @property
    def splits_columns(self) -> bool:
        return self.axis == 1 and len(self.holders) > 1

    def part(self, shape: tuple[int, ...], place: int) -> tuple[slice, ...]:
        """What the holder at `place` among the holders has of a tensor of `shape`."""
        part = [slice(0, size) for size in shape]
        if self.axis is not None:
            block = block_size(size := shape[self.axis], len(self.holders))
            part[self.axis] = slice(min(size, place * block), min(size, (place + 1) * block))
        return tuple(part)


def block_size(size: int, count: int) -> int:
    """The rows or columns in each of `count` blocks. The last blocks may be short, or empty."""
    return -(-size // count)


def is_sharded(tensor: Tensor | None) -> bool:
    return hasattr(type(tensor), "device_mesh")


def name_for_part(group: Any, spread: Spread) -> str:
    """The name of a mesh dimension along which a table has that spread in `group`."""
    return _PART_OF + json.dumps([group.group_name, *spread])


@functools.cache
def _named(name: str) -> tuple[str, Spread]:
    group, axis, holders = json.loads(name.removeprefix(_PART_OF))
    return group, Spread(axis, tuple(holders))


def is_part(mesh: Any) -> bool:
    return bool(mesh.mesh_dim_names) and mesh.mesh_dim_names[0].startswith(_PART_OF)


def group_along(tensor: Any, dim: int = -1) -> Any:
    """The whole process group of a dimension of the tensor's mesh. Tables are sharded over the last."""
    if is_part(mesh := tensor.device_mesh):
        return group_named(_named(mesh.mesh_dim_names[dim])[0])
    return mesh.get_group(dim % mesh.ndim)


def spread_of(table: Any) -> Spread:
    return _spread(placing_of(table))


def own_part(tensor: Any) -> tuple[slice, ...] | None:
    """What this rank holds of a table or its state, or None if it is no holder."""
    return _part(placing_of(tensor), group_along(tensor).rank())


@functools.lru_cache(maxsize=4096)
def _spread(placing: Any) -> Spread:
    if is_part(mesh := placing.device_mesh):
        return _named(mesh.mesh_dim_names[-1])[1]
    return Spread(_axis(placing), tuple(range(mesh.size(mesh.ndim - 1))))


@functools.lru_cache(maxsize=4096)
def _part(placing: Any, rank: int) -> tuple[slice, ...] | None:
    holders = _spread(placing).holders
    return Spread(_axis(placing), holders).part(placing.shape, holders.index(rank)) if rank in holders else None


def _axis(placing: Any) -> int | None:
    """Along which a holder's tensor is cut. For a value a row, that need not be as its table is."""
    *others, last = placing.placements
    if last.is_partial() or not all(other.is_replicate() for other in others):
        raise ValueError(f"expected a table sharded over the last mesh dimension, but found {placing.placements}")
    return last.dim if last.is_shard() else None


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def spread_like(like: Any, tensor: Any) -> Tensor:
    """`tensor`, spread as `like` is. If that means moving a DTensor, every rank must call it."""
    if not is_sharded(like):
        return _whole(tensor)
    if is_sharded(tensor) and (tensor.device_mesh, tensor.placements) == (like.device_mesh, like.placements):
        return tensor
    whole, own = _whole(tensor), own_part(like)
    part = whole.new_empty(local_part(like).shape) if own is None else whole[own]
    return type(like).from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def shard_groups(tensor: Any) -> list[Any]:
    """The process groups that a tensor is split over; none if every rank has all of it."""
    if not is_sharded(tensor):
        return []
    if is_part(tensor.device_mesh):
        return [group_along(tensor)]
    return [group_along(tensor, dim) for dim, placement in enumerate(tensor.placements) if placement.is_shard()]
