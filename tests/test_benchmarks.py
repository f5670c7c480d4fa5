"""The benchmark refuses to time anything but jagfuse's kernels under that name."""

from pathlib import Path

import pytest
import torch
from support import ragged

from jagfuse.ir.errors import BugWarning
from jagfuse.kernels import native


@pytest.fixture
def contest(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    import contest

    return contest


def pooled(values, lengths):
    return torch.stack([row.sum(0) for row in values.split(lengths.tolist())])


@pytest.mark.falls_back
def test_a_kernel_that_fails_is_not_timed(contest, monkeypatch):
    calls = contest.forward(contest.Workload(pooled, ragged([2, 1, 3])[:2], {}))
    assert contest.OURS in contest.hold(calls, 0).milliseconds
    monkeypatch.setattr(native.NativeKernel, "__call__", None)
    with pytest.warns(BugWarning), pytest.raises(RuntimeError, match="ran as written"):
        contest.hold(calls, 0)


def test_a_call_that_runs_no_kernel_is_not_timed(contest):
    args = ragged([2, 1, 3])[:2]
    with pytest.raises(RuntimeError, match="no kernel"):
        contest.hold(contest.Contest(lambda: pooled(*args), lambda: pooled(*args), {}, 0), 0)
