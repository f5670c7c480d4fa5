"""Makes all ranks' `GradScaler`s see an overflow in any shard, so that they skip the step and back off together.

torch does this only for DTensor gradients that are all spread alike, and a sparse one is a plain tensor. An optimizer
cannot do it either: it is shown only a copy of the flag that the scaler's `update` reads.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jagfuse.ir.compat.distributed import local_part, wrap_overflow_check
from jagfuse.kernels.tables.shards import is_part, is_sharded, shard_groups


@functools.cache
def share_overflows() -> None:
    """Wraps the scaler's check, once. It changes nothing for an optimizer whose gradients torch can check."""
    wrap_overflow_check(_on_all_ranks)


def _on_all_ranks(check: Any) -> Any:
    @functools.wraps(check)
    def check_on_all_ranks(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> dict[torch.device, Tensor]:
        learning = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        tables = list(filter(is_sharded, learning))
        is_mixed = len({table.placements for table in tables}) > 1
        if not is_mixed and not any(table.grad.is_sparse or is_part(table.device_mesh) for table in tables):
            return check(scaler, optimizer, *args, **kwargs)
        held = [_own_part(each) if is_sharded(each.grad) else each for each in learning]
        found = check(scaler, SimpleNamespace(param_groups=[{"params": held}]), *args, **kwargs)
        for ranks, device in dict.fromkeys((ranks, table.device) for table in tables for ranks in shard_groups(table)):
            dist.all_reduce(found[device], dist.ReduceOp.MAX, ranks)
        return found

    return check_on_all_ranks


def _own_part(table: Any) -> Tensor:
    """A plain tensor whose gradient is this rank's part of the table's."""
    part = local_part(table).detach()
    part.grad = local_part(table.grad)
    return part
