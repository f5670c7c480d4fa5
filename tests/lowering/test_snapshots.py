"""Loops that overwrite an argument whose old values their gradient needs."""

import pytest
import torch
from support import assert_batched, assert_same, ragged

pytestmark = pytest.mark.slow


def cap(rows):
    for i in range(len(rows)):
        if rows[i].sum() > 0:
            rows[i] = 0
    return rows * 2


def centre(values, offsets):
    for i in range(len(offsets) - 1):
        row = values[offsets[i] : offsets[i + 1]].clone()
        values[offsets[i] : offsets[i + 1]] = (row - row.mean(0)).sin()
    return values * 2


def drain(counts, weight):
    scores = []
    for i in range(len(counts)):
        scores.append((weight * (counts[i] + 0.5)).softmax(0))
        counts[i] = 0
    return torch.stack(scores)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_condition_on_the_old_rows(transposed):
    rows = torch.randn(6, 5)
    assert_batched(cap, (rows.T if transposed else rows,))


def test_ragged_rows():
    values, _, offsets = ragged([2, 1, 4])
    assert_batched(centre, (values, offsets))


def test_an_argument_without_a_gradient():
    assert_batched(drain, (torch.randint(4, (6, 3)), torch.randn(3)))


def test_sizes_that_vary():
    calls = [(torch.randint(4, (rows, 3)), torch.randn(3)) for rows in (6, 9)]
    assert_batched(drain, *calls, dynamic=True)


def test_a_window_on_the_memory_around_the_argument_runs_unfused():
    def shifted(counts, weight):
        window = counts.as_strided((3,), (1,), 0) * 0.5
        return drain(counts, weight * window)

    def run(function):
        counts, weight = torch.arange(21).view(7, 3) % 4, torch.ones(3, requires_grad=True)
        result = function(counts[1:], weight)
        return result, counts, torch.autograd.grad(result[:, 0].sum(), weight)

    with pytest.warns(RuntimeWarning, match="stand in for fused kernels.*as_strided"):
        assert_same(run(torch.compile(shifted, backend="jagfuse")), run(shifted))
