"""Two processes on gloo: one serves padded sequence embeddings, the other ranks requests with them.

python examples/remote.py

A request is feature-major `ids` with `[FEATURES, batch]` lengths. The server has fixed shapes, so it
always replies with `[CAPACITY, WIDTH]`, of which only the first `lengths.sum()` rows mean anything.
"""

import os
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn

import jagfuse

FEATURES, WIDTH, VOCABULARY, CAPACITY = 8, 32, 10_000, 4096
CLIENT, SERVER = 0, 1
NO_ID = -1
LIMIT = timedelta(minutes=5)
ROUNDS = ((3, 1, 4), (8, 0, 2, 5), (6, 7))
"""The batch size of each request of each round."""


class Ranker(nn.Module):
    """Trims the reply, splits it by feature, pools each row, and scores each sample."""

    def __init__(self) -> None:
        super().__init__()
        self.score = nn.Linear(FEATURES * WIDTH, 1)

    def forward(self, reply: Tensor, lengths: Tensor) -> Tensor:
        per_feature = reply[: lengths.sum().item()].split(lengths.sum(1).tolist())
        pooled = [
            torch.stack([row.sum(0) for row in values.split(counts.tolist())])
            for values, counts in zip(per_feature, lengths.unbind(0), strict=True)
        ]
        return self.score(torch.cat(pooled, 1)).squeeze(1)


def embedding_table() -> Tensor:
    return torch.randn(VOCABULARY, WIDTH, generator=torch.Generator().manual_seed(0))


def serve() -> None:
    table, ids = embedding_table(), torch.empty(CAPACITY, dtype=torch.int64)
    for _ in ROUNDS:
        dist.recv(ids, CLIENT)
        # NaN in the padding would show in any score that read it.
        dist.send(table[ids].masked_fill((ids == NO_ID)[:, None], torch.nan), CLIENT)


def remote_lookup(ids: Tensor) -> Tensor:
    dist.send(torch.cat([ids, ids.new_full((CAPACITY - len(ids),), NO_ID)]), SERVER)
    reply = torch.empty(CAPACITY, WIDTH)
    dist.recv(reply, SERVER)
    return reply


def random_request(batch: int) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(0, 12, (FEATURES, batch))
    return torch.randint(0, VOCABULARY, (int(lengths.sum()),)), lengths


@torch.no_grad()
def rank() -> None:
    torch.manual_seed(0)
    model, local_table = Ranker(), embedding_table()
    compiled = torch.compile(model, backend="jagfuse")
    for sizes in ROUNDS:
        requests = [random_request(size) for size in sizes]
        ids, lengths = jagfuse.ops.rebatch(requests)
        reply = remote_lookup(ids)
        scores = compiled(reply, lengths)

        # The check takes each request alone: no rebatching, no server, no padding and no compiler.
        expected = torch.cat([model(local_table[own], counts) for own, counts in requests if counts.numel()])
        torch.testing.assert_close(scores, expected)
        difference = (scores - expected).abs().max()
        print(f"requests of {sizes} samples: {len(ids)} of {CAPACITY} rows used, {difference:.1e} from eager")
    print(jagfuse.explain(compiled, reply, lengths))


def take_part(role: int, rendezvous: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=rendezvous, rank=role, world_size=2, timeout=LIMIT)
    (serve if role == SERVER else rank)()
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Daemons, so that they end with this process.
        group = mp.spawn(take_part, (Path(folder, "store").as_uri(),), nprocs=2, join=False, daemon=True)
        deadline = time.monotonic() + LIMIT.total_seconds()
        while not group.join(timeout=1):
            if time.monotonic() > deadline:
                sys.exit(f"the two processes did not finish within {LIMIT}")


if __name__ == "__main__":
    main()
