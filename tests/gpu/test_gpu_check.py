"""The stages of `make gpu-check`, with Triton's interpreter standing in for the device."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent.parent

PLANTED = """
import time

import pytest
import torch

pytestmark = pytest.mark.gpu
is_lost = False


def fail():
    raise RuntimeError("CUDA error: device-side assert triggered")


def test_loses_the_device():
    global is_lost
    is_lost, torch.cuda.is_initialized, torch.cuda.synchronize = True, lambda: True, fail


def test_after_the_loss():
    assert not is_lost


def test_hangs():
    time.sleep(1000)


def test_after_the_hang():
    pass


@pytest.mark.parametrize("number", range(150))
def test_many_failures(number):
    assert number < 0
"""

SANITIZER = """#!/bin/sh
echo "$@" >> "$0.calls"
tool=$2
shift 8
"$@" || exit
[ "$tool" = memcheck ] && echo "========= ERROR SUMMARY: 0 errors" && exit
echo "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"
exit 1
"""


def gpu_check(stage, logs, *more, device="cpu", path=()):
    variables = {"STAGE": stage, "OUT": logs, "DEVICE": device, "PYTHON": sys.executable}
    variables["OPTIONS"] = shlex.join(["--workers", "1", *map(str, more)])
    command = ["make", "--no-print-directory", "gpu-check", *(f"{name}={value}" for name, value in variables.items())]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PATH"] = os.pathsep.join([*map(str, path), os.environ["PATH"]])
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert len(result.stdout.splitlines()) <= 100
    return result


def test_smoke(tmp_path):
    result = gpu_check("smoke", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 3 passed" in result.stdout
    assert "test_the_demos_model" in (tmp_path / "smoke.log").read_text()


def test_tests_are_found_by_their_mark(tmp_path):
    result = gpu_check("tests", tmp_path, "--only", "test_no_rows_launch_nothing")
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 1 passed" in result.stdout


def test_a_hang_or_a_lost_device_fails_one_test(tmp_path):
    (planted := tmp_path / "test_planted.py").write_text(PLANTED)
    result = gpu_check("tests", tmp_path, "--tests", planted, "--test-seconds", 3)
    log = (tmp_path / "tests.log").read_text()
    assert result.returncode
    assert "152 failed, 3 passed" in result.stdout  # The test that lost the device had passed before it failed.
    assert "PASSED" in next(line for line in log.splitlines() if "test_after_the_loss" in line and "%" in line)
    assert "test_loses_the_device lost the device: CUDA error" in log
    assert "in test_hangs" in log.partition("Timeout (")[2]


def test_a_stage_that_overruns_is_stopped(tmp_path):
    result = gpu_check("smoke", tmp_path, "--stage-seconds", 1)
    assert result.returncode
    assert "smoke: FAILED, stopped after 1 s" in result.stdout


def test_sanitize_runs_both_tools_and_reports_what_they_find(tmp_path):
    (tool := tmp_path / "compute-sanitizer").write_text(SANITIZER)
    tool.chmod(0o755)
    result = gpu_check("sanitize", tmp_path, "--only", "test_no_rows_launch_nothing", path=[tmp_path])
    assert result.returncode
    assert [line.split()[1] for line in Path(f"{tool}.calls").read_text().splitlines()] == ["memcheck", "racecheck"]
    for line in ("memcheck: passed", "1 hazard", "racecheck: FAILED"):
        assert line in result.stdout
    assert result.stdout.count(" 1 passed") == 2


def test_bench(tmp_path):
    result = gpu_check("bench", tmp_path, "--only", "remote_pool")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| remote_pool |" in result.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs there to be no GPU")
def test_a_missing_gpu_is_named(tmp_path):
    result = gpu_check("smoke", tmp_path, device="cuda")
    assert result.returncode
    assert "needs a GPU" in result.stderr
