"""The collectives under sharded lookups and merged exchanges, and how ranks make sure that they run the same ones."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from jagfuse.ir.compat.distributed import timeout_of
from jagfuse.ir.exchange import ProtocolError
from jagfuse.ir.tables import TableInputError

_ERROR_BYTES = 512
_CAUSES = "a graph break or the recompile limit on one rank does this, as does compiling on only some ranks"


@dataclass
class _Agreements:
    attempts: int = 0
    signatures: set[str] = field(default_factory=set)


_agreements: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Agreements]" = weakref.WeakKeyDictionary()


def all_to_all(flat: Tensor, received: Sequence[int], sent: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    arrived = flat.new_empty(sum(received))
    dist.all_to_all_single(arrived, flat.contiguous(), list(received), list(sent), group)
    return arrived


def to_all(flat: Tensor, sizes: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """An all-gather of unequal sizes, which gloo lacks."""
    return all_to_all(flat.repeat(group.size()), sizes, [len(flat)] * group.size(), group)


def send_pieces(pieces: Sequence[Sequence[Tensor]], received: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """An all-to-all that sends each rank its flat `pieces`."""
    flat = torch.cat([*itertools.chain(*pieces)])
    return all_to_all(flat, received, [sum(map(Tensor.numel, own)) for own in pieces], group)


def receive_pieces(
    flat: Tensor, received: Sequence[Sequence[int]], sent: Sequence[int], group: dist.ProcessGroup
) -> Sequence[Tensor]:
    """An all-to-all that cuts what each rank sends into pieces of the sizes `received[rank]`."""
    return all_to_all(flat, [*map(sum, received)], sent, group).split_with_sizes([*itertools.chain(*received)])


def exchange_headers(
    group: dist.ProcessGroup, outline: bytes, sizes: Tensor, fault: Callable[[], Exception]
) -> tuple[list[int], list[int]]:
    """Tells each rank the size of its message, from the first of `sizes`. One wait reads all, and those to expect.

    A rank whose sizes are -1 has bad input, and every rank raises what its `fault` says.
    A header is the same size whatever the lookup, so ranks that are at different lookups find out safely.
    """
    ranks, mark = group.size(), int.from_bytes(outline[:7])
    headers = torch.stack([sizes.new_full((ranks,), mark), sizes[:ranks]], 1).flatten()
    read = torch.cat([all_to_all(headers, [2] * ranks, [2] * ranks, group), sizes]).tolist()
    marks, expected, told = read[: 2 * ranks : 2], read[1 : 2 * ranks : 2], read[2 * ranks :]
    if others := [rank for rank, other in enumerate(marks) if other != mark]:
        raise ProtocolError(f"rank {group.rank()} is not at the same group of sharded lookups as {others}; {_CAUSES}")
    if -1 in expected:
        text = (str(fault()) if -1 in told else "").encode()[:_ERROR_BYTES].ljust(_ERROR_BYTES)
        lengths, culprit = [_ERROR_BYTES] * ranks, expected.index(-1)
        texts = all_to_all(sizes.new_tensor([*text] * ranks, dtype=torch.uint8), lengths, lengths, group)
        reason = bytes(texts.view(ranks, -1)[culprit].tolist()).decode(errors="replace").rstrip()
        raise TableInputError(f"on rank {culprit}, {reason}")
    return told, expected


def agree(group: dist.ProcessGroup, signature: str, device: torch.device) -> None:
    """Before a rank first runs a set of merged exchanges, waits until every rank is about to run the same set.

    This goes through the group's store and not a collective, which a rank that did not merge would mistake for data.
    """
    known = _agreements.setdefault(group, _Agreements())
    if signature in known.signatures or group.size() == 1:
        return
    known.attempts += 1
    store, keys = group.get_group_store(), [f"jagfuse/{known.attempts}/{rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], signature)
    try:
        store.wait(keys, timeout_of(group, device))
    except RuntimeError as error:
        raise ProtocolError(f"rank {group.rank()} merged exchanges that some rank did not; {_CAUSES}") from error
    for rank, other in enumerate(store.multi_get(keys)):
        if other.decode() != signature:
            raise ProtocolError(f"rank {group.rank()} merged {signature}, but rank {rank} {other.decode()}; {_CAUSES}")
    known.signatures.add(signature)
