"""Runs several all-to-alls as one.

What goes from one rank to another is the exchanges' rows side by side, if each has as many rows for that pair, and
otherwise one exchange after another. Both ends know those counts, so the layout never depends on how a rank was
compiled. The pass lays the tensors side by side beforehand where it can, which leaves nothing to pack here.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.dispatch import FakeTensor
from jagfuse.ir.compat.distributed import group_named
from jagfuse.ir.exchange import Protocol, exchange_all
from jagfuse.kernels.distributed.wire import agree, all_to_all

Splits = Sequence[Sequence[int]]


class MergedExchange:
    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol

    def run(self, tensors: Sequence[Tensor], received: Splits, sent: Splits) -> Sequence[Tensor]:
        if isinstance(tensors[0], FakeTensor):  # DDP runs each compiled part of a graph to learn its shapes.
            return exchange_all(self.protocol, tensors, received, sent)
        group = group_named(self.protocol.group)
        agree(group, self.protocol.signature, tensors[0].device)
        for tensor, wanted, given in zip(tensors, received, sent, strict=True):
            if len(wanted) != group.size() or len(given) != group.size() or sum(given) != len(tensor):
                raise RuntimeError(f"{len(tensor)} rows cannot be split as {given} among {group.size()} ranks")
        outgoing, incoming = _shapes(tensors, sent), _shapes(tensors, received)
        sizes = [[sum(map(math.prod, shapes)) for shapes in each] for each in (incoming, outgoing)]
        if len(tensors) == 1:
            arrived = _AllToAll.apply(tensors[0].flatten(), *sizes, group)
            return (arrived.view(sum(received[0]), *tensors[0].shape[1:]),)

        by_rank = zip(*(tensor.split(list(given)) for tensor, given in zip(tensors, sent, strict=True)), strict=True)
        packed = [part for pieces, shapes in zip(by_rank, outgoing, strict=True) for part in _pack(pieces, shapes)]
        arrived = _AllToAll.apply(torch.cat(packed), *sizes, group).split(sizes[0])
        by_exchange = zip(*(_unpack(*pair) for pair in zip(arrived, incoming, strict=True)), strict=True)
        return [torch.cat(pieces) for pieces in by_exchange]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
        ctx.reverse = sent, received, group
        return all_to_all(flat, received, sent, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None


def _shapes(tensors: Sequence[Tensor], splits: Splits) -> list[list[tuple[int, ...]]]:
    """For each rank, the shape of its piece of each tensor."""
    return [
        [(count, *tensor.shape[1:]) for count, tensor in zip(counts, tensors, strict=True)]
        for counts in zip(*splits, strict=True)
    ]


def _lie_side_by_side(shapes: Sequence[tuple[int, ...]]) -> bool:
    return all(len(shape) > 1 and shape[:-1] == shapes[0][:-1] for shape in shapes)


def _pack(pieces: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    return [torch.cat(list(pieces), -1).flatten()] if _lie_side_by_side(shapes) else [p.flatten() for p in pieces]


def _unpack(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> Sequence[Tensor]:
    if _lie_side_by_side(shapes):
        widths = [shape[-1] for shape in shapes]
        return flat.view(*shapes[0][:-1], sum(widths)).split(widths, -1)
    return [piece.view(shape) for piece, shape in zip(flat.split([*map(math.prod, shapes)]), shapes, strict=True)]
