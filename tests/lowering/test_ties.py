"""An item is still found to be its row's maximum when no two evaluations of a sum agree to the last bit."""

import itertools

import pytest
import torch
from support import assert_same, observe, ragged

from jagfuse.capture import records
from jagfuse.kernels import watch
from jagfuse.lowering.loops import Const, op
from jagfuse.lowering.scheduling.blocks import BlockScheduler
from jagfuse.lowering.scheduling.threads import ThreadScheduler


@pytest.fixture
def unsteady_sums(monkeypatch):
    """Each place that evaluates a sum over lanes gets an error of its own, as another order of additions would give."""
    errors = itertools.count(1)

    def unsteady(compute):
        def with_error(self, expr, scope):
            value = compute(self, expr, scope)
            is_sum = expr.op == "reduce" and expr.attr == "add" and expr.args[1].op == "lane"
            error = op("mul", value, Const(next(errors) % 16 * 2.0**-22, expr.dtype))
            return op("add", value, error, dtype=expr.dtype) if is_sum and expr.dtype.is_floating_point else value

        return with_error

    for scheduler in (ThreadScheduler, BlockScheduler):
        monkeypatch.setattr(scheduler, "compute", unsteady(scheduler.compute))
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def best_scores(values, lengths, queries):
    found = []
    for row, query in zip(values.split(lengths.tolist()), queries):
        scores = row @ query
        across = (row[:, None] * torch.stack([query, -query, query.flip(0)])).sum(2).amax(1).sum()
        best = [scores.amax(), (scores * 2).min(0).values, row[scores.argmax(), 0], (scores >= scores.max()).sum()]
        found.append(torch.stack([*best, across]))
    return torch.stack(found)


@pytest.mark.slow
@pytest.mark.usefixtures("unsteady_sums")
def test_some_item_wins_each_row(target, device):
    values, lengths, _ = ragged([3, 1, 20, 7], 50, device=device)
    args = values / 4, lengths, torch.randn(4, 50, device=device) / 4
    with watch.launches() as kernels, records.retries() as retries:
        actual = observe(torch.compile(best_scores, backend="jagfuse", options={"target": target}), args)
    assert_same(actual, observe(best_scores, args))
    assert kernels
    assert not retries


def test_items_that_are_exact_functions_of_memory_are_not_stored():
    def pooled(values, lengths):
        return torch.stack([(row * 2).relu().argmax(0) for row in values.split(lengths.tolist())])

    args = ragged([3, 1, 20, 7])[:2]
    with watch.launches() as kernels:
        assert_same(torch.compile(pooled, backend="jagfuse")(*args), pooled(*args))
    assert len(kernels) == 1
