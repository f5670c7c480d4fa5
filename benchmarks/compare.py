"""Times other commits of jagfuse beside the working tree, in one run.

    python benchmarks/compare.py HEAD~10 HEAD~50 [--only PATTERN]

Each is a process of its own that runs this tree's workloads. They take turns, and only one works at a time.
A figure is the working tree's median time over that commit's.
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TURN_SECONDS, WARM_UP_SECONDS = 0.05, 0.015


def serve() -> None:
    """Reads a row's name to build it, and an empty line to take a turn. Answers each with one line."""
    import contest
    import torch
    from targets import TARGETS

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print too.
    for line in sys.stdin:
        if name := line.strip():
            call: Any = None  # The last row's tables take gigabytes.
            contest.start_afresh()
            target = next(each for each in TARGETS if each.name == name)
            torch.set_grad_enabled(target.gradients)
            call = target.contest(target.build(contest.usual_batch(target.workload), "cpu")).ours
            call()
        times, start = list[float](), time.perf_counter()
        while time.perf_counter() - start < WARM_UP_SECONDS:
            call()
        while sum(times) < TURN_SECONDS:
            times.append(contest.timed(call)[1])
        print(statistics.median(times), file=answers)


def start(package: Path, folder: Path) -> subprocess.Popen[str]:
    """Only the package goes on the path: a tree's top level has folders with the names of other packages."""
    (folder / "path").mkdir(parents=True)
    (folder / "path/jagfuse").symlink_to(package)
    settings = {"PYTHONPATH": str(folder / "path"), "TORCHINDUCTOR_CACHE_DIR": str(folder), "JAGFUSE_CACHE_DIR": ""}
    command, pipe = [sys.executable, "-c", "import compare; compare.serve()"], subprocess.PIPE
    return subprocess.Popen(
        command, cwd=ROOT / "benchmarks", env=os.environ | settings, stdin=pipe, stdout=pipe, text=True
    )


def checked_out(commit: str, folder: Path) -> Path:
    folder.mkdir(parents=True)
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "jagfuse"


def ask(workers: Sequence[subprocess.Popen], line: str) -> list[float]:
    for worker in workers:
        print(line, file=worker.stdin, flush=True)
    return [float(worker.stdout.readline()) for worker in workers]  # type: ignore[union-attr]


def main() -> None:
    from targets import TARGETS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commits", nargs="+")
    parser.add_argument("--only", default="", help="run the rows whose name this regular expression is found in")
    parser.add_argument("--turns", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="jagfuse-compare-") as scratch:
        others = [checked_out(commit, Path(scratch, f"tree{k}")) for k, commit in enumerate(options.commits)]
        workers = [start(package, Path(scratch, str(k))) for k, package in enumerate([ROOT / "jagfuse", *others])]
        print(f"{'':34}{'ms':>8}", *(f"{commit:>10}" for commit in options.commits))
        for target in (each for each in TARGETS if re.search(options.only, each.name)):
            ask(workers, target.name)
            turns: dict[subprocess.Popen, list[float]] = {worker: [] for worker in workers}
            for _ in range(options.turns):
                for worker in random.sample(workers, len(workers)):
                    turns[worker] += ask([worker], "")
            own, *theirs = map(statistics.median, turns.values())
            print(f"{target.name:34}{1000 * own:8.3f}", *(f"{own / each:10.2f}" for each in theirs), flush=True)
        for worker in workers:
            worker.communicate()


if __name__ == "__main__":
    main()
