"""Times table lookups, training steps and 8-bit lookups beside their peers.

python benchmarks/table_steps.py [--only TEXT] [--seconds N]
"""

import argparse
import gc
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import table_peers
import torch
from workloads import WORKLOADS, Tables, offsets_of, skewed_lengths

from jagfuse import inference, training

SETTLING_SECONDS = 0.005
OPTIONS = {"target": "auto"}
"""For all that the benchmarks compile with jagfuse."""

Call = Callable[[], object]
SIZES = ("tables_26", "tables_300")


class Measurement(NamedTuple):
    name: str
    milliseconds: dict[str, float]
    """The median of each contender. The first is the one being judged."""

    @property
    def speedup(self) -> float:
        ours, *others = self.milliseconds.values()
        return min(others) / ours

    def __str__(self) -> str:
        times = ", ".join(f"{name} {value:.2f}" for name, value in self.milliseconds.items())
        return f"{self.name:42} {self.speedup:5.2f}x   ms: {times}"


def take_turns(calls: dict[str, Call], seconds: float) -> dict[str, float]:
    """Each turn refills the caches with calls that are not counted, and then times a few.

    After eager's turn, a short call needs about five runs to settle. The order changes in each round too.
    """
    shuffler = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, times.values())) < 9:
        for name, call in shuffler.sample(list(calls.items()), len(calls)):
            settled = time.perf_counter() + SETTLING_SECONDS
            call()
            while time.perf_counter() < settled:
                call()
            for _ in range(3):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


def _compiled(model: torch.nn.Module) -> Callable[..., torch.Tensor]:
    return torch.compile(model, backend="jagfuse", options=OPTIONS)


def _assert_close(actual: object, expected: object) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def lookup(name: str, seconds: float, fresh_counts: bool = False) -> Measurement:
    work = WORKLOADS[name]()
    compiled, batches = _compiled(work.eager), [work.args]
    for _ in range(7 * fresh_counts):
        offsets = [offsets_of(skewed_lengths(len(each) - 1, 4, 64)) for each in work.args[1]]
        batches.append(([torch.randint(0, len(work.eager.bags[0].weight), (int(o[-1]),)) for o in offsets], offsets))
    for args in batches * 2:
        _assert_close(compiled(*args), work.eager(*args))
    turn = itertools.cycle(batches)
    calls = {"jagfuse": lambda: compiled(*next(turn)), **work.peers, "eager": lambda: work.eager(*work.args)}
    return Measurement(f"{name} lookup" + ", fresh id counts" * fresh_counts, take_turns(calls, seconds))


def _stepper(model: torch.nn.Module, optimizer_name: str, args: tuple, gradient: torch.Tensor) -> Call:
    compiled, optimizer = _compiled(model), getattr(training, optimizer_name)(model.parameters(), 0.01, **OPTIONS)

    def step() -> None:
        optimizer.zero_grad()
        compiled(*args).backward(gradient)
        optimizer.step()

    return step


def training_step(name: str, optimizer: str, seconds: float) -> Measurement:
    work = table_peers.summed(name)
    gradient = torch.randn_like(work.eager(*work.args))
    peer, trained = table_peers.fbgemm_step(work, optimizer, 0.01)
    calls = {"jagfuse": _stepper(work.eager, optimizer, work.args, gradient), "FBGEMM": lambda: peer(gradient)}
    for call in calls.values():
        call()
    _assert_close([weight.detach() for weight in work.eager.parameters()], list(trained))
    return Measurement(f"{name} step, {optimizer}", take_turns(calls, seconds))


@torch.no_grad()
def int8_lookup(name: str, seconds: float) -> Measurement:
    work = table_peers.summed(name)
    peers, compiled = table_peers.int8_peers(work), _compiled(inference.quantize(work.eager))
    _assert_close(compiled(*work.args), peers["torch"]())
    return Measurement(f"{name} 8-bit lookup", take_turns({"jagfuse": lambda: compiled(*work.args), **peers}, seconds))


def _batch(tables: int, rows: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    offsets = [torch.arange(0, 20_481, 10) for _ in range(tables)]
    return [torch.randint(0, rows, (20_480,)) for _ in offsets], offsets


def hot_index(tables: int, seconds: float) -> Measurement:
    """Backward when every id is the same, beside uniform ids."""
    model, (ids, offsets) = Tables(tables, 100_000, 64), _batch(tables, 100_000)
    compiled, weights, calls = _compiled(model), list(model.parameters()), {}
    optimizer = training.SGD(weights)
    for name, chosen in (("one index", [torch.full_like(each, 7) for each in ids]), ("uniform", ids)):
        result = compiled(chosen, offsets)
        seed = torch.randint(-2, 3, result.shape) * 10.0
        calls[name] = lambda r=result, s=seed: torch.autograd.grad(r, weights, s, retain_graph=True)
        _assert_close(calls[name]()[0].to_dense(), torch.autograd.grad(model(chosen, offsets), weights[0], seed)[0])
    measurement = Measurement(f"backward, {tables} tables, hot index", take_turns(calls, seconds))
    del optimizer  # Until here, it keeps the gradients sparse.
    return measurement


def growing_rows(seconds: float) -> Measurement:
    """A step on tables that are both far larger than the caches, one 8 times the other. Also its extra memory."""
    calls = {}
    for rows in (4_000_000, 500_000):
        model = Tables(2, rows, 64)
        step = _stepper(model, "RowWiseAdagrad", _batch(2, rows), torch.randn(2048, 128))
        step()
        held = model.bags[0].weight.grad._values().untyped_storage().nbytes()
        calls[f"{rows} rows ({held / 2**20:.1f} MiB of gradients)"] = step
    return Measurement("step, 8 times the rows", take_turns(calls, seconds))


def measure(only: str = "", seconds: float = 3.0) -> Iterator[Measurement]:
    cases: dict[str, Callable[[], Measurement]] = {}
    for name in SIZES:
        cases[f"{name} lookup"] = lambda n=name: lookup(n, seconds)
        for optimizer in table_peers.OPTIMIZERS:
            cases[f"{name} step {optimizer}"] = lambda n=name, o=optimizer: training_step(n, o, seconds)
        cases[f"{name} 8-bit"] = lambda n=name: int8_lookup(n, seconds)
    cases["tables_300 fresh"] = lambda: lookup("tables_300", seconds, fresh_counts=True)
    cases |= {f"hot {count}": lambda c=count: hot_index(c, seconds) for count in (1, 8)}
    cases["rows"] = lambda: growing_rows(seconds)
    for name, case in cases.items():
        if only in name:
            torch._dynamo.reset()
            gc.collect()
            torch.manual_seed(0)
            yield case()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    parser.add_argument("--seconds", type=float, default=3.0, help="time spent on each case")
    for measurement in measure(**vars(parser.parse_args())):
        print(measurement, flush=True)
