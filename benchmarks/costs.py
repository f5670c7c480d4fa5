"""Measures what jagfuse costs, beside the limits: compile time, recompiles, memory, and the toll on dense models.

python benchmarks/costs.py [--only TEXT] [--seconds N]

A cold figure comes from a new process with an empty cache, and includes Inductor's probe of the machine.
"""

import argparse
import functools
import os
import re
import runpy
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import contest
import targets
import torch
from padded import PADDED
from table_steps import Call, take_turns
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor import aoti_load_package
from torch._inductor.utils import run_and_get_code
from workloads import WORKLOADS, Workload

import jagfuse

IDIOMS = Path(__file__).parent.parent / "tests/cases/idioms.py"
PROCESS_LIMIT = 600
BACKENDS = ("jagfuse", "inductor")


class Cost(NamedTuple):
    name: str
    value: float
    limit: float
    detail: str = ""

    def __str__(self) -> str:
        verdict = "met" if self.value <= self.limit else "MISSED"
        return f"{self.name:62} {self.value:6.3g}  at most {self.limit:<5g} {verdict:7} {self.detail}"


def ratio(name: str, measured: float, base: float, limit: float, unit: str) -> Cost:
    return Cost(name, measured / base, limit, f"{measured:.4g} / {base:.4g} {unit}")


def checked(work: Workload) -> Call:
    calls = contest.forward(work)
    contest.assert_close(calls.ours(), calls.eager())
    return calls.ours


def peak_mib(call: Call) -> float:
    return contest.peak_bytes(call) / 2**20


@torch.no_grad()
def first_call_seconds(rows: int) -> float:
    torch.manual_seed(0)
    return contest.timed(contest.forward(WORKLOADS["attention_pool"](rows)).ours)[1]


def libraries(cache: str) -> set[tuple[Path, int]]:
    """A library that is built again is a new file. Its time tells nothing, since each use renews that."""
    return {(path, path.stat().st_ino) for path in Path(cache).rglob("*.so")}


def cold_start(seconds: float) -> Iterator[Cost]:
    first_call = functools.partial(contest.in_new_process, first_call_seconds, limit=PROCESS_LIMIT)
    with tempfile.TemporaryDirectory() as small_cache, tempfile.TemporaryDirectory() as cache:
        small, large = first_call(8, cache=small_cache), first_call(4096, cache=cache)
        yield ratio("attention_pool: cold first call, 4,096 rows over 8", large, small, 1.3, "s")
        if not (built := libraries(cache)):
            raise RuntimeError("the first process left no kernel in its cache")
        again = first_call(4096, cache=cache)
        detail = f"the first compiled {len(built)}; the second's first call took {again:.1f} s"
        yield Cost("attention_pool: libraries compiled by a second process", len(libraries(cache) - built), 0, detail)


def first_step_seconds(contender: str) -> float:
    torch.manual_seed(0)
    calls = targets.with_backward(contest.BUILDERS["target_attention"]())
    with torch.enable_grad():
        return contest.timed(calls.peers.get(contender, calls.ours))[1]


def warm_start(seconds: float) -> Iterator[Cost]:
    """Each figure is the median of five processes, after one that fills the cache."""
    with tempfile.TemporaryDirectory() as cache:
        first_step = functools.partial(contest.in_new_process, first_step_seconds, limit=PROCESS_LIMIT, cache=cache)
        rounds = [[first_step(each) for each in (contest.OURS, "by hand + Inductor")] for _ in range(6)]
    ours, stock = map(statistics.median, zip(*rounds[1:], strict=True))
    yield ratio("target_attention: warm first step over its rewrite's", ours, stock, 1.2, "s")


def packages(seconds: float) -> Iterator[Cost]:
    for name in ("attention_pool", "segment_mean", "target_attention", "padded_attention", "tables_26", "tables_300"):
        contest.start_afresh()
        work = contest.BUILDERS[name]()
        with tempfile.TemporaryDirectory() as folder:
            served = aoti_load_package(jagfuse.package(work.eager, work.args, Path(folder, "model.pt2")))
        calls = {"package": functools.partial(served, *work.args), "compiled": checked(work)}
        contest.assert_close(calls["package"](), calls["compiled"]())
        times = take_turns(calls, seconds)
        yield ratio(
            f"{name}: packaged over compiled, with 5% for noise", times["package"], times["compiled"], 1.05, "ms"
        )


def graphs(seconds: float) -> Iterator[Cost]:
    for name in ("mask_loop", "jagged_broadcast", "segment_mean", "attention_pool"):
        contest.start_afresh()
        before = counters["stats"]["unique_graphs"]
        for rows in (8, 2, 3, 17, 64, 100, 257, 512, 1000, 2048):
            checked(WORKLOADS[name](rows))
        yield Cost(f"{name}: graphs for ten batch sizes", counters["stats"]["unique_graphs"] - before, 2)


def attention_memory(seconds: float) -> Iterator[Cost]:
    work = WORKLOADS["attention_pool"]()
    table, ids, *_ = work.args
    for mode, gradients in (("inference", False), ("training", True)):
        table.requires_grad_(gradients)
        with torch.set_grad_enabled(gradients):
            sizes = contest.allocations(checked(work))
        full = len(ids) * table[0].nbytes
        detail = f"the largest is {max(sizes) / 2**20:.2f} MiB, and [total, D] is {full / 2**20:.2f} MiB"
        count = sum(size >= full for size in sizes)
        yield Cost(f"attention_pool: [total, D] allocations in forward, {mode}", count, 0, detail)


def pad_mask_mean(seconds: float) -> Iterator[Cost]:
    function, _ = runpy.run_path(str(IDIOMS))["case_pad_mask_mean"](2, 0)
    length, width, calls, inputs = 8, 16, {}, {}
    for name, rows in (("few", 500), ("many", 5000)):
        lengths = torch.full((rows,), length)
        lengths[rows // 3] *= 100
        inputs[name] = torch.randn(int(lengths.sum()), width)
        calls[name] = checked(Workload(function, (inputs[name], lengths), {}))
    times, peaks = take_turns(calls, seconds), {name: peak_mib(call) for name, call in calls.items()}
    # The padded grid alone would be nearly 100 times the items.
    items = inputs["many"].nbytes / 2**20
    yield ratio("pad_mask_mean: peak memory over the items, one row 100x", peaks["many"], items, 2, "MiB")
    yield ratio("pad_mask_mean: time at 10x the rows", times["many"], times["few"], 12, "ms")
    yield ratio("pad_mask_mean: peak memory at 10x the rows", peaks["many"], peaks["few"], 12, "MiB")


def padded_reply(seconds: float) -> Iterator[Cost]:
    calls = {}
    for name, padding in (("padded", 16), ("exact", 1)):
        torch.manual_seed(0)
        calls[name] = checked(WORKLOADS["remote_pool"](padding=padding))
    times = take_turns(calls, seconds)
    kib = {name: sum(max(size, 0) for size in contest.allocations(call)) / 1024 for name, call in calls.items()}
    yield ratio("remote_pool: time, padded 16x over unpadded", times["padded"], times["exact"], 1.15, "ms")
    yield ratio("remote_pool: allocation, padded 16x over unpadded", kib["padded"], kib["exact"], 1, "KiB")


@torch.no_grad()
def first_padded_call(name: str, backend: str) -> float:
    torch.manual_seed(0)
    work = PADDED[name]()
    return contest.timed(functools.partial(torch.compile(work.eager, backend=backend), *work.args))[1]


def padded_model(name: str, seconds: float) -> Iterator[Cost]:
    cold = {}
    for backend in BACKENDS:
        with tempfile.TemporaryDirectory() as cache:
            cold[backend] = contest.in_new_process(first_padded_call, name, backend, limit=PROCESS_LIMIT, cache=cache)
    yield ratio(f"{name}: cold first call over Inductor's", cold["jagfuse"], cold["inductor"], 1.5, "s")
    work = PADDED[name]()
    work.args[1].fill_(1)
    calls = {each: functools.partial(torch.compile(work.eager, backend=each), *work.args) for each in BACKENDS}
    contest.assert_close(calls["jagfuse"](), calls["inductor"]())
    times = take_turns(calls, seconds)
    yield ratio(f"{name}: time with no padding, over Inductor's", times["jagfuse"], times["inductor"], 1.05, "ms")


class LayerLoop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(8))

    def forward(self, x: Tensor) -> Tensor:
        for i in range(len(self.layers)):
            x = x + self.layers[i](x).tanh()
        return x


DENSE: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "MLP": (lambda: nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 10)), (256, 256)),
    "transformer": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2),
        (8, 64, 128),
    ),
    "convnet": (
        lambda: nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 8, 3)),
        (16, 3, 64, 64),
    ),
    "loop over layers": (LayerLoop, (128, 256)),
}


def dense_call(name: str, backend: str) -> Call:
    torch.manual_seed(0)
    build, shape = DENSE[name]
    model, x = build().eval(), torch.randn(shape)
    # Through a function, since Dynamo does not start tracing inside torch's own modules.
    return functools.partial(torch.compile(lambda x: model(x), backend=backend), x)


@torch.no_grad()
def compile_dense(name: str, backend: str) -> tuple[float, list[str]]:
    """The seconds to the first result, and the code that Inductor wrote, without its comments."""
    (_, code), seconds = contest.timed(lambda: run_and_get_code(dense_call(name, backend)))
    if not code:
        raise RuntimeError(f"{backend} compiled nothing of the {name}")
    return seconds, [re.sub(r"(?m)^\s*# .*\n", "", source) for source in code]


def dense_model(name: str, seconds: float) -> Iterator[Cost]:
    cold, code = {}, {}
    for backend in BACKENDS:
        with tempfile.TemporaryDirectory() as cache:
            cold[backend], sources = contest.in_new_process(
                compile_dense, name, backend, limit=PROCESS_LIMIT, cache=cache
            )
            code[backend] = {source.replace(cache + os.sep, "") for source in sources}
    yield Cost(f"{name}: generated graphs that differ from Inductor's", len(code["jagfuse"] ^ code["inductor"]), 0)
    yield ratio(f"{name}: cold compile over Inductor's", cold["jagfuse"], cold["inductor"], 1.15, "s")
    calls = {backend: dense_call(name, backend) for backend in cold}
    contest.assert_close(calls["jagfuse"](), calls["inductor"]())
    times = take_turns(calls, seconds)
    yield ratio(f"{name}: run time over Inductor's, with 5% for noise", times["jagfuse"], times["inductor"], 1.05, "ms")


GROUPS: dict[str, Callable[[float], Iterator[Cost]]] = {
    **{
        group.__name__: group
        for group in (cold_start, warm_start, packages, graphs, attention_memory, pad_mask_mean, padded_reply)
    },
    **{f"masked {name}": functools.partial(padded_model, name) for name in PADDED},
    **{f"dense {name}": functools.partial(dense_model, name) for name in DENSE},
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help=f"run the groups whose name holds this text: {', '.join(GROUPS)}")
    parser.add_argument("--seconds", type=float, default=2.0, help="time spent on each timing")
    options = parser.parse_args()
    if not (chosen := [group for name, group in GROUPS.items() if options.only in name]):
        parser.error(f"no group holds {options.only!r}; the groups: {', '.join(GROUPS)}")
    print(contest.describe_machine())
    for group in chosen:
        contest.start_afresh()
        for cost in group(options.seconds):
            print(cost, flush=True)


if __name__ == "__main__":
    main()
