"""Trains sharded tables, with the dense layer under DDP, and keeps a checkpoint.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/sharded_training.py [--plan KIND]

Run it twice with `--checkpoint FOLDER`, under any plans and on any numbers of ranks, and the second run goes on from
the first. The data is synthetic: each id has a hidden score, and a sample's label says whether its ids' scores add
up to more than zero.
"""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from jagfuse import training
from jagfuse.distributed import make_plan, shard

ROWS, MODES, BATCH = 1001, ("sum", "mean", "sum", "mean"), 256


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, 16, mode=mode) for mode in MODES)
        self.top = nn.Linear(16 * len(MODES), 1)

    def forward(self, ids):
        return self.top(torch.cat([bag(each) for bag, each in zip(self.bags, ids, strict=True)], 1))[:, 0]


def main(steps, checkpoint, plan):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=5))
    torch.manual_seed(0)
    scores = torch.randn(ROWS, device=device)

    with torch.device("meta"):  # A rank makes only its own parts of the tables.
        model = Recommender()
    plan = make_plan(model, dist.get_world_size(), plan, ids_per_bag=3, batch=BATCH)
    shard(model, plan=plan)
    if dist.get_rank() == 0:
        print(plan, end="\n\n")
    optimizers = [
        training.RowWiseAdagrad(model.bags.parameters(), lr=0.3),
        torch.optim.Adam(model.top.parameters(), 0.01),
    ]
    if checkpoint and (checkpoint / ".metadata").exists():
        weights, state = get_state_dict(model, optimizers)
        dcp.load({"model": weights, "optimizers": state}, checkpoint_id=checkpoint)
        set_state_dict(model, optimizers, model_state_dict=weights, optim_state_dict=state)
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend="jagfuse")

    first = optimizers[0].state[model.bags[0].weight]["step"]
    for step in range(first, first + steps):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        ids = [torch.randint(0, ROWS, (BATCH, 3), device=device) for _ in MODES]
        labels = sum(scores[each].sum(1) for each in ids) > 0
        loss = F.binary_cross_entropy_with_logits(compiled(ids), labels.float())
        model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        if dist.get_rank() == 0 and step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    if checkpoint:
        weights, state = get_state_dict(model, optimizers)
        dcp.save({"model": weights, "optimizers": state}, checkpoint_id=checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--plan", default="auto")
    main(**vars(parser.parse_args()))
