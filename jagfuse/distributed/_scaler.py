"""Makes all ranks' `GradScaler`s see an overflow in any shard, so that they skip the step and back off together.

torch does this for a DTensor gradient, but a sparse one is a plain tensor. An optimizer cannot do it either: it is
shown only a copy of the flag that the scaler's `update` reads.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jagfuse.ir.compat.distributed import wrap_overflow_check
from jagfuse.kernels.tables.shards import shard_groups


@functools.cache
def share_overflows() -> None:
    """Wraps the scaler's check, once. It changes nothing for an optimizer that has no sparse gradient of a shard."""
    wrap_overflow_check(_on_all_ranks)


def _on_all_ranks(check: Any) -> Any:
    @functools.wraps(check)
    def check_on_all_ranks(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> dict[torch.device, Tensor]:
        found = check(scaler, optimizer, *args, **kwargs)
        tables = [table for group in optimizer.param_groups for table in group["params"] if table.grad is not None]
        sharing = [(ranks, table.device) for table in tables if table.grad.is_sparse for ranks in shard_groups(table)]
        for ranks, device in dict.fromkeys(sharing):
            dist.all_reduce(found[device], dist.ReduceOp.MAX, ranks)
        return found

    return check_on_all_ranks
