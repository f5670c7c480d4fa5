"""The messages that carry gradients back to the holders. Every rank gets one, in the type that sums are kept in.

    reaches    for each request, whether the loss used none, some or all of the sender's results
    gradients  for each leg, that of its answer
    flags      for each leg of a maximum on column shards, whether each id won any column

A gradient of 0 still touches its row, which Adam and weight decay would then move. So where only some of an answer
counts, true zeros are positive, and -0 stands for a maximum that another block won, or a row that was not used.
"""

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagfuse.kernels.distributed.messages import Asked
from jagfuse.kernels.distributed.routes import Request
from jagfuse.kernels.tables.operands import upload

# Keeps the gradients that follow the reaches aligned for vector loads.
_GRAIN = 4


class Reach(enum.IntEnum):
    none = 0
    some = 1
    all = 2


class Returned(NamedTuple):
    """What came back for one leg."""

    asked: Asked
    reach: int
    """A `Reach`."""
    gradient: Tensor
    flags: Tensor | None


def reach_of(request: Request, gradients: Sequence[Tensor | None]) -> Reach:
    used = [gradients[k] is not None for k in request.members]
    return Reach(any(used) + all(used))


def head_of(reaches: Sequence[Reach], dtype: torch.dtype, device: torch.device) -> Tensor:
    return upload(np.array([*reaches, *[0] * (-len(reaches) % _GRAIN)], np.float32), device).to(dtype)


def is_left_out(gradient: Tensor) -> Tensor:
    return (gradient == 0) & gradient.signbit()


def piece_sizes(requests: Sequence[Request], asked: Sequence[Sequence[Asked]]) -> list[list[int]]:
    """For each rank that asked, the elements of its message's reaches, gradients and flags."""
    head, flagged = len(requests) + -len(requests) % _GRAIN, _flagged(requests)
    return [
        [
            head,
            *[each.elements for each in legs],
            *[len(each.operands[0]) for each in legs if each.leg.request in flagged],
        ]
        for legs in asked
    ]


def read(
    pieces: Sequence[Tensor], requests: Sequence[Request], asked: Sequence[Sequence[Asked]]
) -> tuple[list[Returned], set[int]]:
    """From the pieces of all messages: what came back for each leg, and the tables that any rank's loss used."""
    remaining, flagged, messages = iter(pieces), _flagged(requests), []
    for legs in asked:
        head, *gradients = itertools.islice(remaining, 1 + len(legs))
        messages.append((head, gradients, [next(remaining) if each.leg.request in flagged else None for each in legs]))
    reaches, returned = torch.stack([head for head, _, _ in messages]).int().tolist(), list[Returned]()
    for legs, own, (_, gradients, flags) in zip(asked, reaches, messages, strict=True):
        returned += map(Returned, legs, [own[each.leg.request] for each in legs], gradients, flags)
    by_request = zip(requests, zip(*reaches, strict=True), strict=False)
    return returned, {request.feature.table for request, everyone in by_request if any(everyone)}


def _flagged(requests: Sequence[Request]) -> set[int]:
    return {number for number, request in enumerate(requests) if request.shares_rows}
