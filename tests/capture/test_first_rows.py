"""Loops whose first row gives a variable its first value."""

import pytest
import torch
from capture_support import cases, is_batched
from support import assert_falls_back, ragged

BATCHED, batched = cases()
LEFT, left = cases()


@batched
def starts_as_none(values, lengths):
    total = None
    for row in values.split(lengths.tolist()):
        if total is None:
            total = row.sum(0)
        else:
            total += row.sum(0)
    return total


@batched
def is_unset(values, lengths):
    for i, row in enumerate(values.split(lengths.tolist())):
        joined = row * 2 if i == 0 else torch.cat([joined, row * 2])  # noqa: F821
    return joined, i


@batched
def is_the_row_before(values, lengths):
    before, steps = None, []
    for row in values.split(lengths.tolist()):
        if before is not None:
            steps.append(row.sum(0) - before)
        before = row.sum(0)
    return steps


@left
def is_started_by_a_later_row(values, lengths):
    total = None
    for row in values.split(lengths.tolist()):
        if len(row) > 2:
            total = row.sum(0) if total is None else total + row.sum(0)
    return total


@left
def adds_into_its_first_row(values, lengths):
    total = None
    for row in values.detach():
        if total is None:
            total = row
        else:
            total += row
    return total * 1


@pytest.mark.parametrize(("function", "sizes"), [(each, [2, 1, 3]) for each in BATCHED + LEFT] + [(is_unset, [2])])
def test_it_equals_eager(function, sizes):
    def make():
        values, lengths, _ = ragged(sizes)
        return values.requires_grad_(), lengths

    assert is_batched(function, make) == (function in BATCHED)


@pytest.mark.falls_back
def test_a_constant_is_not_set_by_an_inner_loop_that_did_not_run():
    def function(values, lengths):
        out = []
        for row in values.split(lengths.tolist()):
            found = 0
            for _item in row:
                found = 1
            out.append(row.sum(0) + found)
        return torch.stack(out)

    assert_falls_back(function, ragged([2, 0, 3])[:2], "did not run")
