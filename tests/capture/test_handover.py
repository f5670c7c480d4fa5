"""A refused loop runs as Python between compiled graphs. It is not unrolled, and other loops stay batched."""

import contextlib
from unittest import mock

import pytest
import torch
from capture_support import cases
from support import assert_left, assert_same, observe, ragged
from torch._dynamo.utils import counters

import jagfuse
from jagfuse.capture.entry import lists

pytestmark = pytest.mark.slow

FUNCTIONS, case = cases()
SEEN = []


def pooled(values, lengths):
    return torch.stack([row.sum(0) for row in values.split(lengths.tolist())])


def noted(row):
    SEEN.append(torch.compiler.is_compiling())
    return row.sum(0).tanh()


@case
def between_two_loops(values, lengths):
    first = torch.stack([row.sum(0) for row in values.split(lengths.tolist())])
    state = torch.zeros(4)
    for row in values.split(lengths.tolist()):
        state = noted(row * state)
    return torch.stack([row.sum(0) for row in (values + state).split(lengths.tolist())]) + first


@case
def with_rows_made_earlier(values, lengths):
    sizes = lengths.tolist()
    rows = values.split(sizes)
    out = [noted(row) for row in rows]
    scale = len(sizes)
    return torch.stack(out) * scale + pooled(values, lengths)


@case
def in_a_helper(values, lengths):
    def helper(rows):
        return torch.stack([noted(row) for row in rows.split(lengths.tolist())])

    return helper(values * 2) + pooled(values, lengths)


@case
def leaves_in_three_ways(values, lengths):
    for i in range(len(lengths)):
        last = noted(values[i:])
        if lengths[i] > 100:
            return last
        if lengths[i] == 3:
            break
    else:
        last = -last
    return pooled(values, lengths) + last * i


@case
def in_blocks(values, lengths):
    total = 0
    with torch.no_grad(), contextlib.suppress(IndexError):
        for row in values.split(lengths.tolist()):
            total = total + noted(row) + row[2]
    try:
        extra = values[0] * 2
    finally:
        pass
    return pooled(values, lengths) + total + extra


@case
def shares_cells(values, lengths):
    state = torch.ones(4)

    def current():
        return state

    i = 0
    while i < len(lengths):
        state = noted(values[i:] * current())
        i += 1
    return pooled(values, lengths) * current()


@case
def under_a_loop_over_layers(values, lengths):
    for scale in (1.0, 2.0):
        values = values * scale + sum(noted(row) for row in values.split(lengths.tolist()))
    return pooled(values, lengths)


@case
def makes_its_lists_first(values, lengths):
    seen, sums = [], []
    for row in values.split(lengths.tolist()):
        seen.append(noted(row))
    for row in values.split(lengths.tolist()):
        sums.append(row.sum(0))
    return torch.stack(seen) + torch.stack(sums)


def recurrent(values, lengths):
    state = torch.zeros(1)
    for row in values.split(lengths.tolist()):
        state = (state + row.sum(0)).tanh()
    return state


@case
def calls_a_helper_twice(values, lengths):
    first = recurrent(values, lengths)
    second = recurrent(values + first, lengths)
    return pooled(values, lengths) * second


@case
def sorts_a_list_of_rows(values, lengths):
    median = sorted(lengths.tolist())[len(lengths) // 2]
    return pooled(values, lengths) * median


def batch(size):
    return ragged([1 + (place * size) % 4 for place in range(size)])[:2]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_other_loops_are_batched_and_new_batches_compile_nothing(function):
    compiled = torch.compile(function, backend="jagfuse")
    for size in (70, 75, 81, 90, 3):
        counters.clear(), SEEN.clear()
        args = batch(size)
        assert_same(observe(compiled, args), observe(function, args))
        assert not any(SEEN)
        assert (size < 90 and size != 3) or not counters["stats"]["unique_graphs"]
    report = jagfuse.explain(compiled, *args)
    assert len(report.rewrites) == 1 + (function is between_two_loops)
    assert len(report.declined) == (function is not sorts_a_list_of_rows)


def recurrence(x):
    state = torch.zeros(1)
    for row in x:
        state = (state + row).tanh()
    return state


def test_a_few_rows_are_unrolled_until_their_number_changes():
    compiled = torch.compile(recurrence, backend="jagfuse")
    for size, unrolled in ((3, 3), (5, 0), (7, 0)):
        report = jagfuse.explain(compiled, torch.randn(size, 4))
        assert sum(stage.code.count(".tanh(") for stage in report.stages[:1]) == unrolled
        assert "changes its type or shape" in report.declined[0].reason


def test_a_whole_graph_is_still_unrolled():
    x = torch.randn(20, 4)
    assert_same(torch.compile(recurrence, backend="jagfuse", fullgraph=True)(x), recurrence(x))


def test_an_error_in_the_loop_is_eagers_and_leaves_dynamo_off():
    def function(x):
        for row in x:
            noted(row)
        return unset  # noqa: F821
        unset = None  # noqa: F841

    with pytest.raises(UnboundLocalError, match="unset"):
        torch.compile(function, backend="jagfuse")(torch.randn(20, 2, 2))
    with pytest.raises(IndexError):
        torch.compile(lambda x: [noted(row[5]) + print() for row in x], backend="jagfuse")(torch.randn(20, 2))
    assert torch._C._dynamo.eval_frame.get_eval_frame_callback() is None


def test_a_list_that_cannot_be_packed_is_reported_once_its_length_changes():
    items = [torch.ones(2, dtype=torch.float64 if place else torch.float32) for place in range(5)]
    compiled = torch.compile(lambda items: sum(item.sum() for item in items), backend="jagfuse")
    assert not jagfuse.explain(compiled, items[:4]).declined
    report = jagfuse.explain(compiled, items)
    assert [finding.reason for finding in report.declined] == ["the items of the list cannot be packed into tensors"]
    assert not report.stages


def test_a_loop_that_ignores_its_index_is_batched_once_its_length_changes():
    compiled = torch.compile(lambda x: torch.stack([x.sum(0) * 2 for _ in range(len(x))]), backend="jagfuse")
    assert [bool(jagfuse.explain(compiled, torch.ones(size, 2)).rewrites) for size in (3, 4)] == [False, True]


def test_large_items_are_not_packed_for_a_loop_that_does_little():
    def function(items):
        return torch.stack([item.sum(0) for item in items])

    compiled = torch.compile(function, backend="jagfuse")
    for width, is_batched in ((4, True), (8, True), (2**17, False)):
        items = [torch.ones(1 + place, width) for place in range(3)]
        assert_same(compiled(items), function(items))
        report = jagfuse.explain(compiled, items)
        assert bool(report.rewrites) == is_batched != any("to pack them" in each.reason for each in report.declined)


def test_a_large_argument_is_not_copied_for_a_few_writes():
    def function(cache, places):
        for i, place in enumerate(places):
            cache[i, place] = 1

    assert_left(function, (torch.zeros(3, 2**17), torch.tensor([1, 5, 2])), "writes a large argument")


def test_a_list_is_not_packed_for_a_loop_that_runs_as_python():
    compiled = torch.compile(lambda items: [noted(item) for item in items], backend="jagfuse")
    items = [torch.ones(1 + place, 2) for place in range(20)]
    compiled(items)
    with mock.patch.object(lists, "pack", None):
        assert len(compiled(items)) == 20


def test_a_loop_in_the_block_of_a_refused_one_is_reported():
    def function(values, lengths):
        with torch.no_grad():
            sums = [row.sum(0) for row in values.split(lengths.tolist())]
            for row in values.split(lengths.tolist()):
                noted(row)
        return sums

    assert len(assert_left(function, batch(20), "shares a statement").declined) == 2


def test_a_loop_over_a_models_settings_stays_in_the_graph():
    settings = [{"name": str(place), "scale": place} for place in range(20)]

    def function(x):
        return torch.stack([x[i].relu() * settings[i]["scale"] + len(settings[i]["name"]) for i in range(20)])

    assert jagfuse.explain(function, torch.ones(20, 2)).stages[0].code.count("relu(") == 20
