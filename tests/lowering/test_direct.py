"""Inference graphs that skip Inductor's and AOTAutograd's wrappers."""

import pytest
import torch
from support import assert_same, observe, ragged
from torch.multiprocessing.reductions import StorageWeakRef

from jagfuse.lowering.bypass import direct


@pytest.fixture
def inductor_runs(monkeypatch):
    runs, compile_inner = [], direct.compile_fx_inner

    def noting(module, *args, **settings):
        runs.append(str(module.graph))
        return compile_inner(module, *args, **settings)

    monkeypatch.setattr(direct, "compile_fx_inner", noting)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield runs


def sums(values, offsets):
    return torch.stack([values[offsets[i] : offsets[i + 1]].sum(0) for i in range(len(offsets) - 1)])


def with_a_view_of_the_input(values, offsets):
    return sums(values, offsets), values[1:], len(values)


def with_two_views_of_the_result(values, offsets):
    result = sums(values, offsets)
    return result[1:], result.T


def with_a_product(values, offsets):
    return sums(values, offsets) @ values.T


def test_a_graph_of_launches_needs_no_inductor_at_any_size(inductor_runs):
    compiled = torch.compile(sums, backend="jagfuse")
    for lengths in ([2, 0, 3], [1, 4, 2, 2], [3] * 9):
        args = ragged(lengths)[::2]
        assert_same(observe(compiled, args, grad=False), observe(sums, args, grad=False))
    assert not inductor_runs, inductor_runs[0]


def test_results_alias_what_they_do_in_eager(inductor_runs):
    values, _, offsets = ragged([2, 1, 3])
    result, view, count = torch.compile(with_a_view_of_the_input, backend="jagfuse")(values, offsets)
    assert (view._base is values, result._base, count) == (True, None, 6)
    rows, columns = torch.compile(with_two_views_of_the_result, backend="jagfuse")(values, offsets)
    rows.zero_()
    assert not columns[:, 1:].any()
    assert not inductor_runs


@pytest.mark.parametrize(("function", "grad"), [(with_a_product, False), (sums, True)])
def test_other_work_and_training_still_reach_inductor(function, grad, inductor_runs):
    args = ragged([2, 1, 3])[::2]
    assert_same(observe(torch.compile(function, backend="jagfuse"), args, grad), observe(function, args, grad))
    assert inductor_runs


@pytest.mark.parametrize("grad", [False, True])
def test_what_a_kernel_made_is_freed_with_its_last_reference(grad):
    result, _, gradients = observe(torch.compile(sums, backend="jagfuse"), ragged([2, 1, 3])[::2], grad)
    memory = [StorageWeakRef(each.untyped_storage()) for each in (result, *gradients)]
    del result, gradients
    assert [each.expired() for each in memory] == [True] * (1 + grad)
