"""The graph nodes that talk to other ranks. They only describe their results: lowering gives them a body."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from jagfuse.ir.tables import Plan


class Sharding(NamedTuple):
    """How the tables of a group are spread: in blocks of `ceil(rows / ranks)` rows."""

    group: str
    average_gradients: bool


class Protocol(NamedTuple):
    """One merged exchange, and what the ranks must agree on before they run it."""

    group: str
    widths: tuple[int, ...]
    """The widths of the exchanges that lie side by side in the only tensor, or () if each has its own tensor."""
    signature: str
    """Describes all the merged exchanges of the graph, in order, with nothing that depends on the batch."""


def sharded_bag(
    weight: Tensor,
    input: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
    name: str,
    group: str,
    average_gradients: bool,
) -> Tensor:
    """`F.embedding_bag` on a table that is sharded by rows, as Dynamo records it."""
    if not is_fake(input):
        raise RuntimeError(f"the sharded table {name!r} reached a part of the graph that jagfuse does not lower")
    bags = input.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)
    learns = weight.requires_grad or (per_sample_weights is not None and per_sample_weights.requires_grad)
    return torch.empty(bags, weight.shape[1], dtype=weight.dtype, device=input.device, requires_grad=learns).clone()


def lookup_shards(plan: Plan, sharding: Sharding, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`lookup_tables` for tables that are sharded by rows."""
    calls = list(plan.calls(operands))
    pooled = [
        sharded_bag(weight, ids, offsets, factors, feature.mode, feature.bags == "bounds", None, table.name, *sharding)
        for table, feature, weight, ids, offsets, factors in calls
    ]
    return plan.join(pooled)


def exchange_all(protocol: Protocol, tensors: Sequence[Tensor], received: Sequence[Any], sent: Sequence[Any]) -> Any:
    """An all-to-all of each tensor, with the splits `received[k]` and `sent[k]`, in one collective."""
    collectives = torch.ops._c10d_functional
    return tuple(
        collectives.wait_tensor(collectives.all_to_all_single(tensor.contiguous(), wanted, given, protocol.group))
        for tensor, wanted, given in zip(tensors, received, sent, strict=True)
    )
