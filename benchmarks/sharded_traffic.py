"""Counts the bytes that a rank sends in a training step on 26 tables, under each plan and on up to 512 ranks.

python benchmarks/sharded_traffic.py [--ranks N ...] [--plans KIND ...] [--optimizer NAME]

One process plays one rank at a time, on torch's fake process group. Every other rank is taken to send it what it sends
itself, which is what ranks with equal batches do. Of the ranks with equal loads in the plan, the first is played.
"""

import argparse
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from jagfuse import training
from jagfuse.distributed import make_plan, shard

TABLES, ROWS, WIDTH, BATCH, IDS_PER_BAG = 26, 100_000, 64, 256, 10


class Features(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, WIDTH, mode="sum", device="meta") for _ in range(TABLES))

    def forward(self, ids: list[torch.Tensor]) -> list[torch.Tensor]:
        return [bag(each) for bag, each in zip(self.bags, ids, strict=True)]


class Wire:
    """Stands in for the collectives. `sent` is all that they are handed, and `kept` what of that stays on the rank."""

    def __init__(self) -> None:
        self.sent = self.kept = 0

    def all_to_all_single(self, arrived, flat, received, sent, group) -> None:
        own = flat.split(sent)[group.rank()]
        self.sent, self.kept = self.sent + flat.nbytes, self.kept + own.nbytes
        for piece in arrived.split(received):
            piece.copy_(own if len(piece) == len(own) else torch.zeros_like(piece))

    def all_reduce(self, tensor, *_, **__) -> None:
        self.sent += 2 * tensor.nbytes


def count(kind: str, ranks: int, rank: int, optimizer: str) -> Wire:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        torch._dynamo.reset()
        torch.manual_seed(0)
        model, wire = shard(Features(), plan=kind), Wire()
        step = getattr(training, optimizer)(model.parameters()).step
        ids = [torch.randint(ROWS, (BATCH, IDS_PER_BAG)) for _ in range(TABLES)]
        with mock.patch.multiple(dist, all_to_all_single=wire.all_to_all_single, all_reduce=wire.all_reduce):
            torch.stack(torch.compile(model, backend="jagfuse")(ids)).sum().backward()
            step()
        return wire
    finally:
        dist.destroy_process_group()


def measure(kind: str, ranks: int, optimizer: str = "SGD") -> dict[str, float]:
    """In bytes."""
    loads = make_plan(Features(), ranks, kind).loads
    wires = {load: count(kind, ranks, loads.index(load), optimizer) for load in dict.fromkeys(loads)}
    return {
        "busiest": max(wire.sent for wire in wires.values()),
        "planned": max(load.sent for load in loads),
        "to others": max(wire.sent - wire.kept for wire in wires.values()),
        "mean": sum(wires[load].sent for load in loads) / ranks,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--plans", nargs="+", default=["auto", "tables", "columns", "rows"])
    parser.add_argument("--optimizer", default="SGD")
    given = parser.parse_args()
    for plan in given.plans:
        for size in given.ranks:
            figures = ", ".join(
                f"{name} {sent / 1e6:.2f}" for name, sent in measure(plan, size, given.optimizer).items()
            )
            print(f"{plan:8} {size:4} ranks, MB: {figures}", flush=True)
