"""Tests and times jagfuse on a GPU, in stages that each end within 10 minutes. `make gpu-check` runs this.

smoke     the README's loop, the demo's model and a training step on tables
tests     every test that is marked `gpu`
sanitize  the tests of the kernels, under compute-sanitizer's memcheck and racecheck
bench     the speed table

Each stage writes its log to the folder given, and prints a summary. It uses this Python's own torch, Triton, pytest
and pytest-xdist, and installs nothing.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
STAGES = ("smoke", "tests", "sanitize", "bench")
STAGE_SECONDS = 560
SUMMARY_LINES = 100

_SMOKE = ["tests/gpu/test_smoke.py"]
_KERNELS = [*_SMOKE, "tests/lowering", "tests/kernels/tables", "tests/training"]
_WORTH_SHOWING = re.compile(
    r"^(FAILED|ERROR) |\] (FAILED|ERROR) |^Timeout \(|^worker '.*' crashed|^=+ .* in [\d.]+s|^=+ no tests ran"  # pytest
    r"|^========= (Invalid|Race|Error|Warning|.*SUMMARY)"  # compute-sanitizer
    r"|^\| |^- .* FAILED|Copy bandwidth"  # the benchmark
)


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str]


def steps_of(stage: str, options: argparse.Namespace) -> list[Step]:
    if stage == "bench":
        size = ["--scale", "0.004"] if options.device == "cpu" else ["--jobs", str(options.workers)]
        settings = [
            "--device",
            options.device,
            "--target",
            "triton",
            "--seconds",
            "0.5",
            "--stock-limit",
            "0",
            "--markdown",
            *size,
        ]
        rows = options.only or "^(?!sentence_encoder)"  # That one downloads its model.
        return [Step(stage, [sys.executable, "benchmarks/run.py", *settings, "--only", rows], {})]
    if stage != "sanitize":
        return [Step(stage, _pytest(_SMOKE if stage == "smoke" else ["tests"], options), {})]
    # Without torch's allocator, each tensor is an allocation of its own, and the sanitizer sees where it ends.
    settings = ["--target-processes", "all", "--error-exitcode", "1", "--print-limit", "20"]
    tests = _pytest(_KERNELS, options)
    return [
        Step(tool, ["compute-sanitizer", "--tool", tool, *settings, *tests], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
        for tool in ("memcheck", "racecheck")
    ]


def _pytest(paths: list[str], options: argparse.Namespace) -> list[str]:
    """Tests run in workers, so that one that hangs or loses the device takes only its worker with it."""
    return [
        *(
            sys.executable,
            "-P",
            "-m",
            "pytest",
            *(options.tests or paths),
            "-m",
            "gpu and not exhaustive",
            "-k",
            options.only,
        ),
        *("--verbose", "--tb=short", "-p", "lost_device", "-p", "no:cacheprovider"),
        *(f"--numprocesses={options.workers}", "--max-worker-restart=100"),
        *("-o", f"faulthandler_timeout={options.test_seconds}", "-o", "faulthandler_exit_on_timeout=true"),
    ]


def run(step: Step, log: Path, seconds: float, environment: dict[str, str]) -> str:
    """What went wrong, or "" if nothing did."""
    with log.open("w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        try:
            child = subprocess.Popen(
                step.command, cwd=ROOT, env=environment | step.environment, process_group=0, **streams
            )
        except FileNotFoundError:
            return f"{step.command[0]} is not on the PATH"
        try:
            return f"exit status {child.returncode}" if child.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def summary(log: Path, has_failed: bool, limit: int) -> list[str]:
    """The lines that matter, with the end of the log if a failure left none. The last ones are kept."""
    lines = log.read_text(errors="replace").splitlines()
    shown = list(dict.fromkeys(filter(_WORTH_SHOWING.search, lines)))
    return [line[:300] for line in (shown or (lines if has_failed else []))[-limit:]]


def run_stage(stage: str, options: argparse.Namespace, environment: dict[str, str]) -> bool:
    steps, has_passed = steps_of(stage, options), True
    for step in steps:
        log, start = options.logs / f"{step.name}.log", time.monotonic()
        fault = run(step, log, options.stage_seconds / len(steps), environment)
        verdict = f"FAILED, {fault}" if fault else "passed"
        lines = summary(log, bool(fault), SUMMARY_LINES // len(steps) - 1)
        print(*lines, f"{step.name}: {verdict} ({time.monotonic() - start:.0f} s, log in {log})", sep="\n", flush=True)
        has_passed &= not fault
    return has_passed


def link_package(site: Path) -> None:
    """Makes `site` hold jagfuse and the entry point that names the backend, as an install would."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (site / "jagfuse").symlink_to(ROOT / "jagfuse")
    (metadata := site / f"jagfuse-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: jagfuse\nVersion: {project['version']}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {value}" for name, value in entries.items()), sep="\n", file=file)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default, all of them")
    parser.add_argument("--logs", type=Path, default=Path("gpu-logs"), help="the folder for the logs")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="on cpu, Triton is interpreted")
    parser.add_argument("--only", default="", help="pytest's -k, or a part of the name of the benchmark's rows")
    parser.add_argument("--tests", nargs="+", help="files or folders to run in place of the stage's own")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--test-seconds", type=float, default=180)
    parser.add_argument("--stage-seconds", type=float, default=STAGE_SECONDS)
    options = parser.parse_args()
    if unknown := [stage for stage in options.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; the stages: {', '.join(STAGES)}")
    return options


def main(options: argparse.Namespace) -> int:
    probe = [sys.executable, "-P", "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if options.device == "cuda" and subprocess.run(probe).returncode:
        sys.exit(f"gpu-check needs a GPU and a CUDA build of torch in {sys.executable}. DEVICE=cpu interprets instead.")
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="jagfuse-gpu-check-") as folder:
        (site := Path(folder, "site")).mkdir()
        link_package(site)
        paths = [str(site), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {"JAGFUSE_TEST_CACHE": f"{folder}/cache", **os.environ}
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "PASSIVE"}
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The workers keep the cores busy.
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
        return int(not all([run_stage(stage, options, environment) for stage in options.stages or STAGES]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main(parse_options()))
