"""The graph nodes that talk to other ranks. They only describe their results: lowering gives them a body."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from jagfuse.ir.compat.dispatch import is_fake
from jagfuse.ir.tables import Feature, Plan


class Sharding(NamedTuple):
    """The process group that tables are sharded over. Each table says itself how it is spread there."""

    group: str
    average_gradients: bool


class Protocol(NamedTuple):
    """One merged exchange, and what the ranks must agree on before they run it."""

    group: str
    signature: str
    """Describes all the merged exchanges of the graph, in order, with nothing that depends on the batch."""


class ProtocolError(RuntimeError):
    """The ranks would not run the same collectives."""


class _Merges(threading.local):
    count = 0


merges = _Merges()
"""Counts the graphs whose exchanges this thread has merged, which tells capture what frames to watch."""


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
    """`F.embedding_bag` on a sharded table, as Dynamo records it. With 1-D ids and no offsets, it is `F.embedding`."""
    if not is_fake(input) or get_proxy_mode() is not None:
        raise RuntimeError(
            f"the sharded table {name!r} cannot be compiled inside a checkpointed region or other subgraph"
        )
    bags = input.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)
    learns = weight.requires_grad or (per_sample_weights is not None and per_sample_weights.requires_grad)
    return torch.empty(bags, weight.shape[1], dtype=weight.dtype, device=input.device, requires_grad=learns).clone()


def sharded_feature(
    ids: Tensor, offsets: object, factors: object, mode: str, include_last_offset: bool, padding: int | None
) -> Feature:
    """What those arguments of `sharded_bag` ask for."""
    feature = Feature.of_bag(mode, offsets, include_last_offset, factors, padding)
    return feature._replace(reads_padding=offsets is None and ids.dim() == 1)


def lookup_shards(plain: tuple[Any, ...], sharding: Sharding, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`lookup_tables` for sharded tables."""
    plan = Plan.of(plain)
    pooled = [
        sharded_bag(weight, ids, offsets, factors, feature.mode, feature.bags == "bounds", None, table.name, *sharding)
        for table, feature, weight, ids, offsets, factors in plan.calls(operands)
    ]
    return plan.join(pooled)


def exchange_all(protocol: Protocol, tensors: Sequence[Tensor], received: Sequence[Any], sent: Sequence[Any]) -> Any:
    """An all-to-all of each tensor, with the splits `received[k]` and `sent[k]`, in one collective."""
    collectives = torch.ops._c10d_functional
    return tuple(
        collectives.wait_tensor(collectives.all_to_all_single(tensor.contiguous(), wanted, given, protocol.group))
        for tensor, wanted, given in zip(tensors, received, sent, strict=True)
    )
