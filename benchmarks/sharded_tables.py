"""Times 26 sharded tables on 2 ranks with 256 samples each, compiled and not, and shows what each rank holds.

python benchmarks/sharded_tables.py [--turns N] [--plan KIND]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from workloads import Tables, offsets_of, skewed_lengths

from jagfuse import training
from jagfuse.distributed import shard

RANKS, TABLES, ROWS, WIDTH, BATCH = 2, 26, 100_000, 64, 256


def _peak_bytes(call) -> int:
    """The most that torch's allocator holds during `call`, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([0, *(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))])
    return int(changes.cumsum(0).max())


def _rank(rank: int, folder: str, turns: int, plan: str) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", RANKS), rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    with torch.device("meta"):
        model = Tables(TABLES, ROWS, WIDTH)
    held = _peak_bytes(lambda: shard(model, plan=plan))
    offsets = [offsets_of(skewed_lengths(BATCH, 10, 64)) for _ in range(TABLES)]
    ids = [torch.randint(0, ROWS, (int(each[-1]),)) for each in offsets]
    compiled, optimizer = torch.compile(model, backend="jagfuse"), training.SGD(model.parameters(), lr=0.01)
    gradient = torch.randn(BATCH, TABLES * WIDTH)

    def forward(call):
        with torch.no_grad():
            return call(ids, offsets)

    def step(call):
        optimizer.zero_grad()
        call(ids, offsets).backward(gradient)
        optimizer.step()

    unsharded = [
        torch.nn.functional.embedding_bag(
            i, bag.weight.detach().full_tensor(), o, mode=bag.mode, include_last_offset=True
        )
        for bag, i, o in zip(model.bags, ids, offsets, strict=True)
    ]
    for call in (compiled, model):
        torch.testing.assert_close(forward(call), torch.cat(unsharded, 1), rtol=1e-4, atol=1e-4)

    found = {}
    for work in (forward, step):
        times = {"compiled": [], "uncompiled": []}
        for _ in range(turns + 1):
            for name, call in zip(times, (compiled, model), strict=True):
                dist.barrier()
                start = time.perf_counter()
                work(call)
                times[name].append(time.perf_counter() - start)
        found[work.__name__] = {name: 1000 * statistics.median(each[1:]) for name, each in times.items()}
    optimizer.zero_grad()
    buffers = _peak_bytes(lambda: step(compiled)) + max(
        each.grad._values().untyped_storage().nbytes() for each in model.parameters()
    )
    found["MiB"] = {"all tables": TABLES * ROWS * WIDTH * 4 / 2**20, "shards": held / 2**20, "buffers": buffers / 2**20}
    torch.save(found, Path(folder, str(rank)))
    dist.destroy_process_group()


def measure(turns: int = 40, plan: str = "rows") -> dict[str, dict[str, float]]:
    """The largest figure over the ranks: milliseconds for `forward` and `step`, and memory under `MiB`."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (folder, turns, plan), RANKS)
        ranks = [torch.load(Path(folder, str(rank))) for rank in range(RANKS)]
    return {row: {name: max(each[row][name] for each in ranks) for name in ranks[0][row]} for row in ranks[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--plan", default="rows")
    for row, figures in measure(**vars(parser.parse_args())).items():
        ratio = f"{figures['uncompiled'] / figures['compiled']:.2f}x   ms: " if "compiled" in figures else ""
        print(f"{row:8} {ratio}" + ", ".join(f"{name} {value:.1f}" for name, value in figures.items()))
