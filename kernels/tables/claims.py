"""Which tables get only the touched rows of a gradient: those of a table optimizer, unless DDP replicates them.

Backward asks each time it runs, so the model and the optimizer can be built and compiled in any order.
"""

import weakref
from collections import Counter
from collections.abc import Sequence

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from jagfuse.ir.compat.distributed import replicated_by, running_ddp
from jagfuse.kernels.tables.shards import is_sharded

_claims: Counter[int] = Counter()
_replicas: Counter[int] = Counter()
_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def claim(owner: object, tables: Sequence[Tensor]) -> None:
    """Until `owner` is collected, compiled lookups give `tables` sparse gradients."""
    _hold(_claims, owner, tables)


def notice_ddp() -> None:
    """Notes the tables that the running DDP replicates. Its buckets are dense, unless a table says `sparse=True`."""
    wrapper = running_ddp()
    if wrapper is not None and wrapper not in _wrappers:
        _wrappers.add(wrapper)
        _hold(_replicas, wrapper, [each for each in replicated_by(wrapper) if not is_sharded(each)])


def is_claimed(table: Tensor) -> bool:
    return are_claimed([table])[0]


def are_claimed(tables: Sequence[Tensor]) -> list[bool]:
    return [key in _claims and key not in _replicas for key in map(id, tables)]


def _hold(counts: Counter[int], owner: object, tables: Sequence[Tensor]) -> None:
    counts.update(map(id, tables))
    weakref.finalize(owner, _release, counts, tuple(tables))


def _release(counts: Counter[int], tables: Sequence[Tensor]) -> None:
    for key in map(id, tables):
        counts[key] -= 1
        if not counts[key]:
            del counts[key]
