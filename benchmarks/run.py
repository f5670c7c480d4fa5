"""Prints the speed table, and draws the README's chart.

python benchmarks/run.py [--only PATTERN] [--seconds N] [--device cuda] [--markdown]

Every result is checked against eager before it is timed. Times are medians in milliseconds, taken in turns.
speed      the fastest rival's time (eager and stock torch.compile included) over jagfuse's
bandwidth  the bytes that a call must move, as a share of a large copy's rate; caches can lift it past 100%
peak       the most memory that one call of jagfuse allocates
compile    the first call, with caches that were empty when the run began, or that --jobs has filled
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import contest
import torch
from contest import EAGER, OURS, STOCK, Result
from table_steps import OPTIONS, take_turns
from targets import TARGETS, Target
from workloads import HAS_FBGEMM

CHART = Path(__file__).parent.parent / "docs/images/speed.png"
GPU_SCALE, GPU_SPEED = 16, 1.5
COMPILE_SECONDS = 120
COLUMNS = {
    "workload": 32,
    "eager": 7,
    "stock compile": 13,
    "jagfuse": 7,
    "speed": 6,
    "target": 20,
    "bandwidth": 9,
    "peak MiB": 8,
    "compile s": 9,
    "peers": 0,
}


def copy_bandwidth(device: str) -> float:
    """Bytes read and written in a second, on buffers far larger than the caches."""
    source = torch.ones(2**27, device=device)
    copy = torch.empty_like(source)
    milliseconds = take_turns({"copy": contest.finished(lambda: copy.copy_(source))}, 0.2)["copy"]
    return 2 * source.nbytes / milliseconds * 1000


@torch.no_grad()
def time_stock(workload: str, batch: int, device: str) -> float:
    torch.manual_seed(0)
    with torch.device(device):
        work = contest.BUILDERS[workload](batch)
    compiled = torch.compile(work.eager)
    contest.assert_close(compiled(*work.args), work.eager(*work.args))
    return take_turns({STOCK: contest.finished(lambda: compiled(*work.args))}, 0)[STOCK]


def try_stock(workload: str, batch: int, device: str, limit: float) -> float | str:
    """Its time, or why it has none. In a process of its own, since it may compile for minutes."""
    if not limit:
        return "not tried"
    try:
        return contest.in_new_process(time_stock, workload, batch, device, limit=limit)
    except subprocess.TimeoutExpired:
        return f"ran out of its {limit:g} s"
    except RuntimeError as error:
        return contest.summary(error)


def batch_of(target: Target, scale: float) -> int:
    return max(2, round(contest.usual_batch(target.workload) * scale))


def fill_caches(name: str, scale: float, device: str, compile_for: str) -> None:
    OPTIONS["target"], target = compile_for, next(each for each in TARGETS if each.name == name)
    contest.start_afresh()
    with torch.set_grad_enabled(target.gradients):
        calls = target.contest(target.build(batch_of(target, scale), device))
        for call in (calls.ours, *(peer for name, peer in calls.peers.items() if name != EAGER)):
            with contextlib.suppress(Exception):  # The row itself will report it.
                call()


def compile_at_once(chosen: list[Target], options: argparse.Namespace) -> None:
    """What the processes have learned by timing is dropped, since they have slowed each other down."""
    settings = options.scale, options.device, options.target
    with ThreadPoolExecutor(options.jobs) as pool:
        for target in chosen:
            pool.submit(contest.in_new_process, fill_caches, target.name, *settings, limit=COMPILE_SECONDS)
    for path in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*"):
        if path.suffix in (".choice", ".best_config"):
            path.unlink()


def measure(target: Target, options: argparse.Namespace) -> tuple[Result, int]:
    """The result, and jagfuse's peak memory."""
    contest.start_afresh()
    batch = batch_of(target, options.scale)
    stock = None if target.variant else try_stock(target.workload, batch, options.device, options.stock_limit)
    with torch.set_grad_enabled(target.gradients):
        calls = target.contest(target.build(batch, options.device))
        if isinstance(stock, str):
            calls.peers.pop(STOCK, None)
            calls.absent[STOCK] = stock
        result = contest.hold(calls, options.seconds)
        if isinstance(stock, float):  # where it is a peer, it has taken turns too, and that time stands
            result.milliseconds.setdefault(STOCK, stock)
        return result, contest.peak_bytes(calls.ours, options.device)


def cells(target: Target, result: Result, peak: int, bandwidth: float) -> list[str]:
    times, rival = result.milliseconds, target.against or result.fastest_rival()
    speed, goal = "-", f"{target.speed:g}x {target.against or ''}".strip()
    if rival in times:
        speed = f"{result.speed_over(rival):.2f}x"
        goal += ", MISSED" if result.speed_over(rival) < target.speed else ", met" * HAS_FBGEMM
    shown = {name: f"{value:.3f}" if value < 1 else f"{value:.2f}" for name, value in times.items()}
    peers = [f"{name} {value}" for name, value in shown.items() if name not in (EAGER, STOCK, OURS)]
    return [
        target.name,
        *(shown.get(name, "see below" if name in result.absent else "-") for name in (EAGER, STOCK, OURS)),
        speed,
        goal,
        f"{result.bytes_moved / (times[OURS] / 1000) / bandwidth:.0%}",
        f"{peak / 2**20:.1f}",
        f"{result.first_call_seconds:.1f}",
        "; ".join(peers),
    ]


def print_row(row: list[str], markdown: bool) -> None:
    padded = [cell.ljust(width) for cell, width in zip(row, COLUMNS.values(), strict=True)]
    print(f"| {' | '.join(row)} |" if markdown else "  ".join(padded), flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="run the rows whose name this regular expression is found in")
    parser.add_argument("--seconds", type=float, default=1.5, help="time spent on each row's turns")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--target", choices=("auto", "cpp", "triton"), default="auto", help="jagfuse's option")
    parser.add_argument("--scale", type=float, help=f"multiplies each batch size (1, or {GPU_SCALE} on a GPU)")
    parser.add_argument("--stock-limit", type=float, default=20, help="seconds for stock torch.compile; 0 skips it")
    parser.add_argument("--jobs", type=int, default=1, help="first compile the rows in this many processes at once")
    parser.add_argument("--markdown", action="store_true")
    parser.add_argument("--chart", type=Path, help="where to draw; a whole run on the CPU redraws the README's")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if not any(re.search(options.only, target.name) for target in TARGETS):
        parser.error(f"no row holds {options.only!r}; the rows: {'; '.join(target.name for target in TARGETS)}")
    if options.device == "cpu" and not (options.only or options.scale or options.chart or options.target == "triton"):
        options.chart = CHART
    options.scale = options.scale or (GPU_SCALE if options.device == "cuda" else 1)
    return options


def main(options: argparse.Namespace) -> int:
    """Exits with 1 if a row fails, differs from eager or runs no kernel. A missed target is only printed."""
    OPTIONS["target"] = options.target
    on_triton = options.target == "triton" or options.device == "cuda"
    machine, bandwidth = contest.describe_machine(options.device), copy_bandwidth(options.device)
    print(f"{machine}. Copy bandwidth {bandwidth / 1e9:.1f} GB/s. Times in ms.\n", flush=True)
    # Inductor's first compile probes the machine, which no row should be charged for.
    torch.compile(lambda x: x + 1)(torch.ones(8, device=options.device))
    print_row(list(COLUMNS), options.markdown)
    print_row(["---"] * len(COLUMNS), options.markdown)
    chosen = [
        target for target in TARGETS if re.search(options.only, target.name) and (target.has_triton or not on_triton)
    ]
    if options.jobs > 1:
        compile_at_once(chosen, options)
    results, notes = {}, []
    for target in chosen:
        try:
            result, peak = measure(target, options)
        except Exception as error:
            traceback.print_exc()
            notes.append(f"{target.name} FAILED: {contest.summary(error)}")
            continue
        results[target] = result
        goal = target._replace(speed=GPU_SPEED, against=None) if options.device == "cuda" else target
        print_row(cells(goal, result, peak, bandwidth), options.markdown)
        notes += [f"{target.name} has no time for {name}: {reason}" for name, reason in result.absent.items()]
    print(*(f"\n- {note}" for note in notes), sep="")
    plain = {target.name: result for target, result in results.items() if not target.variant}
    if options.chart and plain:
        from chart import draw  # a GPU machine may have no matplotlib

        draw(plain, machine, options.chart)
    return int(len(results) < len(chosen))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="jagfuse-bench-") as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, JAGFUSE_CACHE_DIR="")
        sys.exit(main(parse_options()))
