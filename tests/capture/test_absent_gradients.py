"""A tensor that no result is computed from gets None for a gradient, as in eager, and not zeros."""

import pytest
import torch
from support import assert_batched, assert_left, assert_same, observe, ragged
from torch.utils.checkpoint import checkpoint

from jagfuse.capture import records

SOME_EMPTY, NONE_EMPTY = [3, 0, 2, 1], [3, 1, 2, 2]


def arguments(lengths, device="cpu"):
    return *ragged(lengths, device=device)[:2], torch.randn(4, device=device)


def rows(values, lengths):
    return values.split(lengths.tolist())


def pooled(row, weight):
    return row.mean(0) if len(row) else weight


def default(values, lengths, weight):
    return torch.stack([pooled(row, weight) for row in rows(values, lengths)])


def prepared_before_the_loop(values, lengths, weight):
    return default(values, lengths, weight.max(0, keepdim=True).values.expand(4))


def after_continue(values, lengths, weight):
    total = values.sum(0)
    for row in rows(values, lengths):
        if len(row) < 2:
            continue
        total = total + row.sum(0) * weight
    return total


def default_that_is_then_dropped(values, lengths, weight):
    out = []
    for i, row in enumerate(rows(values, lengths)):
        value = pooled(row, weight)
        if i % 2 == 0:
            out.append(value)
    return torch.stack(out)


def written(values, lengths, weight):
    out = weight.new_zeros(len(lengths), 4)
    for i, row in enumerate(rows(values, lengths)):
        out[i] = row.sum(0)
        if len(row) > 1:
            out[i, :2] += weight[:2]
    return out


def added_in_place(values, lengths, weight):
    total = weight.new_zeros(4)
    for row in rows(values, lengths):
        total += pooled(row, weight)
    return total


def inner_loop(values, lengths, weight):
    out = []
    for row in rows(values, lengths):
        total = row.sum(0)
        for item in row[1:]:
            total = total + item * weight
        out.append(total)
    return torch.stack(out)


def second_loop(values, lengths, weight):
    first = [pooled(row, weight) for row in rows(values, lengths)]
    return torch.stack([each * 2 if each[0] > 0 else each for each in first])


def one_loop_into_a_branch_of_another(values, lengths, weight):
    mean = default(values, lengths, weight).mean(0)
    return torch.stack([row.sum(0) + mean if len(row) > 1 else row.sum(0) for row in rows(values, lengths)])


def loser_of_max(values, lengths, weight):
    return torch.stack([max(row.sum() * 0 + len(row), weight[0] * 0 + 0.5) for row in rows(values, lengths)])


def loser_of_max_after_the_loop(values, lengths, weight):
    longest = torch.stack([row.sum() * 0 + len(row) for row in rows(values, lengths)]).amax()
    return max(longest, weight[0] * 0 + 1.5, longest / 2)


def best_of_the_long_rows(values, lengths, weight):
    return max([row.sum(0) @ weight for row in rows(values, lengths) if len(row)])


@pytest.mark.parametrize(
    "function",
    [
        default,
        prepared_before_the_loop,
        after_continue,
        default_that_is_then_dropped,
        written,
        added_in_place,
        inner_loop,
        second_loop,
        loser_of_max,
        loser_of_max_after_the_loop,
        one_loop_into_a_branch_of_another,
    ],
)
def test_a_weight_that_only_some_batches_use(function):
    calls = [arguments(lengths) for lengths in ([0, 2, 3, 1], [2, 1, 2, 1], [1, 0, 1, 4], [1, 1, 1, 1])]
    assert {observe(function, each)[2][-1] is None for each in calls} == {True, False}
    assert_batched(function, *calls)


def test_a_pick_from_items_that_all_use_the_weight():
    assert_batched(best_of_the_long_rows, arguments(SOME_EMPTY))


def test_a_use_in_place_counts_beside_one_in_a_branch():
    def function(values, lengths, weight):
        total = values.new_zeros(4)
        for row in rows(values, lengths):
            total.add_(row.sum(0) * weight)
        return total, default(values, lengths, weight)

    assert_batched(function, arguments(NONE_EMPTY))


def test_a_weight_that_only_lends_its_type():
    def function(values, lengths, weight):
        out = []
        for row in rows(values, lengths):
            value = row.sum(0) * weight.new_ones(4)
            if len(row):
                out.append(value)
        return torch.stack(out)

    assert_batched(function, arguments(SOME_EMPTY))


def test_a_gradient_that_is_zero_is_not_absent():
    def function(values, lengths, weight):
        return default(values, lengths, weight * 0)

    assert observe(function, arguments(SOME_EMPTY))[2][-1].eq(0).all()
    assert_batched(function, arguments(SOME_EMPTY))


def first_item(values, lengths, weight):
    out = [pooled(row, weight) for row in rows(values, lengths)]
    return out[0] * 2


def last_value(values, lengths, weight):
    for row in rows(values, lengths):
        value = pooled(row, weight)
    return value * 2


def filtered_later(values, lengths, weight):
    first = [pooled(row, weight) for row in rows(values, lengths)]
    return torch.stack([each for each, length in zip(first, lengths) if length > 0])


def seen_by_later_rows_only(values, lengths, weight):
    out, total = [], values.new_zeros(4)
    for row in rows(values, lengths):
        out.append(total * 2)
        total = total + pooled(row, weight)
    return torch.stack(out)


@pytest.mark.parametrize("function", [first_item, last_value, filtered_later, seen_by_later_rows_only])
def test_it_is_left_if_it_matters_which_rows_took_the_branch(function):
    assert_left(function, arguments(SOME_EMPTY), "not known whether they use", grad=True)
    assert_batched(function, arguments(SOME_EMPTY), grad=False)


def test_a_use_outside_the_compiled_code_keeps_its_gradient():
    values, lengths, weight = arguments(NONE_EMPTY)
    values.requires_grad_(), weight.requires_grad_()
    (torch.compile(default, backend="jagfuse")(values, lengths, weight).sum() + 2 * weight.sum()).backward()
    assert_same(weight.grad, torch.full([4], 2.0))


@pytest.mark.falls_back
def test_the_hook_of_an_unused_weight_is_not_called():
    compiled, calls = torch.compile(default, backend="jagfuse"), []
    for lengths, count in ((SOME_EMPTY, 1), ([1, 1, 2, 2], 0)):
        values, lengths, weight = arguments(lengths)
        weight.requires_grad_().register_hook(calls.append)
        calls.clear()
        with records.retries() as retries:
            compiled(values.requires_grad_(), lengths, weight).sum().backward()
        assert (len(calls), len(retries)) == (count, 1 - count)


@pytest.mark.falls_back
def test_in_a_checkpointed_region():
    def function(*args):
        return checkpoint(default, *args, use_reentrant=False)

    compiled = torch.compile(function, backend="jagfuse")
    for lengths, count in ((SOME_EMPTY, 0), ([1, 1, 2, 2], 1)):
        args = arguments(lengths)
        with records.retries() as retries:
            assert_same(observe(compiled, args), observe(function, args))
        assert len(retries) == count


@pytest.mark.falls_back
def test_a_result_that_no_row_writes_requires_no_gradient():
    def function(values, lengths):
        out = values.new_ones(len(lengths), 4)
        for i, row in enumerate(rows(values, lengths)):
            if len(row) > 1:
                out[i] *= row.sum(0)
        return out

    compiled = torch.compile(function, backend="jagfuse")
    for lengths, learns in (([1, 3], True), ([1, 1], False)):
        with records.retries() as retries:
            assert observe(compiled, arguments(lengths)[:2])[0].requires_grad == learns
        assert bool(retries) != learns


def test_verify_runs_the_flags():
    assert_batched(default_that_is_then_dropped, arguments(SOME_EMPTY), options={"verify": True})
