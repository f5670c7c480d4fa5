"""Makes `full_tensor()` of a table that lies on some ranks give the whole table on all, as it does for the rest.

torch knows nothing of the other ranks, and a full state dict that rank 0 saves must not lack the table.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from jagfuse.kernels.tables.shards import group_along, is_part, spread_of


@functools.cache
def gather_for_all_ranks() -> None:
    """Wraps `DTensor.redistribute`, once. It changes nothing for a tensor on a mesh that `shard` did not make."""
    stock = DTensor.redistribute

    @functools.wraps(stock)
    def redistribute(
        self: DTensor, device_mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None, **how: Any
    ) -> DTensor:
        stays = device_mesh is None or device_mesh == self.device_mesh
        if stays and is_part(self.device_mesh) and placements and all(each.is_replicate() for each in placements):
            return _gathered(self)
        return stock(self, device_mesh, placements, **how)

    DTensor.redistribute = redistribute  # type: ignore[method-assign]


def _gathered(tensor: DTensor) -> DTensor:
    """The tensor may be derived from a table, and only the holders know how that is cut."""
    group, own, device = group_along(tensor), tensor.to_local(), tensor.device_mesh.device_type
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, (tensor.placements[-1], own.shape), group)
    holders = spread_of(tensor).holders
    if (placement := everyone[holders[0]][0]).is_partial():
        raise NotImplementedError(
            "a reduction of a table that lies on only some ranks cannot be gathered; reduce its full_tensor()"
        )
    parts = []
    for rank in holders if placement.is_shard() else holders[:1]:
        is_own = rank == group.rank()
        part = own.detach().to(device).contiguous() if is_own else own.new_empty(everyone[rank][1], device=device)
        dist.broadcast(part, group=group, group_src=rank)
        parts.append(own.to(device) if is_own else part)  # This rank's own part keeps its history.
    whole = torch.cat(parts, placement.dim) if placement.is_shard() else parts[0]
    return DTensor.from_local(whole, DeviceMesh.from_group(group, device), [Replicate()])
