"""Python's numbers keep Python's types, order and ties."""

import itertools
import math

import pytest
import torch
from capture_support import is_batched

PLAIN, WITH_EMPTY, TIED = [2, 1, 3], [2, 0, 4], [2, 2, 2]


def rows(x, n):
    return x.split(n.tolist())


def given(lengths, learns=False):
    return lambda: (torch.ones(6, requires_grad=learns), torch.tensor(lengths))


def total_of_long_rows(x, n):
    total = 0
    for row in rows(x, n):
        if len(row) > 2:
            total += row.sum()
    return total


def total_of_means(x, n):
    total = 0.0
    for row in rows(x, n):
        total += row.mean() if len(row) else 0.0
    return total


def best_mean(x, n):
    best = 0
    for row in rows(x, n):
        best = max(best, row.mean().item())
    return best


def best_sum(x, n):
    best = -math.inf
    for row in rows(x, n):
        if len(row):
            best = max(best, row.sum())
    return best


def item_by_item(x, n):
    out = []
    for row in rows(x, n):
        total = 0
        for each in row:
            total = total + each
        out.append(total)
    return torch.stack(out)


def running_total(x, n):
    total, out = 0.0, []
    for row in rows(x, n):
        out.append(row.sum() * total)
        total = total + row.sum()
    return torch.stack(out)


def halves(x, n):
    return [len(row) if len(row) < 3 else 0.5 for row in rows(x, n)]


def means(x, n):
    return [row.mean() if len(row) else 0.0 for row in rows(x, n)]


def floats(x, n):
    return [row.mean().item() for row in rows(x, n)]


CASES = {
    "max of ties": (lambda x, n: max(row.sum() for row in rows(x, n)), given(TIED, True), True),
    "min of ties": (lambda x, n: min([row.sum() for row in rows(x, n)]), given(TIED, True), True),
    "max skips a NaN": (lambda x, n: max(row.mean() for row in rows(x, n)), given(WITH_EMPTY), True),
    "max keeps a first NaN": (lambda x, n: max(floats(x, n)), given([0, 2, 4]), True),
    "max of two that tie": (
        lambda x, n: torch.stack([max(row[0], row[1]) * 2 for row in rows(x, n)]),
        given(TIED, True),
        True,
    ),
    "max of a number and a NaN": (lambda x, n: [max(0.5, m) for m in floats(x, n)], given(WITH_EMPTY), True),
    "max as a divisor": (
        lambda x, n: torch.stack([row.sum() / max(n[i], 1) for i, row in enumerate(rows(x, n))]),
        given(WITH_EMPTY, True),
        True,
    ),
    "max gives a number": (lambda x, n: [max(x[:k].sum(), 2.5) for k in n], given(PLAIN), False),
    "carried max": (best_mean, given(PLAIN), True),
    "carried max meets a NaN": (best_mean, given(WITH_EMPTY), False),
    "carried max of tensors": (best_sum, given(WITH_EMPTY, True), True),
    "carried max of ties": (best_sum, given(TIED, True), False),
    "sum keeps the dtype": (lambda x, n: sum(each for each in n.int()), given(PLAIN), True),
    "sum of bools": (lambda x, n: sum(len(row) > 1 for row in rows(x, n)), given(PLAIN), True),
    "sum of none": (lambda x, n: sum(row.sum() for row in rows(x, n) if len(row) > 9), given(PLAIN), False),
    "sum past 64 bits": (lambda x, n: sum([k * 2**61 for k in n.tolist()]) > 0, given(PLAIN), False),
    "running sums past 64 bits": (
        lambda x, n: [k > 0 for k in itertools.accumulate((n * 2**61).tolist())],
        given(PLAIN),
        False,
    ),
    "any of floats": (lambda x, n: (any(floats(x, n)), all(row.sum() for row in rows(x, n))), given(WITH_EMPTY), True),
    "any stops early": (lambda x, n: any(row.add_(1).sum() > 0 for row in rows(x, n)), given(PLAIN), False),
    "accumulator": (total_of_long_rows, given(PLAIN, True), True),
    "accumulator stays a number": (total_of_long_rows, given(TIED, True), False),
    "accumulator of tensors and numbers": (total_of_means, given(WITH_EMPTY, True), True),
    "inner accumulator": (item_by_item, given(PLAIN, True), True),
    "inner accumulator stays a number": (item_by_item, given(WITH_EMPTY, True), False),
    "accumulator that is read": (running_total, given(PLAIN, True), True),
    "integers and floats returned": (halves, given(PLAIN), True),
    "integers and floats": (lambda x, n: torch.tensor(halves(x, n)), given(PLAIN), True),
    "integers alone": (lambda x, n: torch.tensor(halves(x, n)), given(TIED), False),
    "either as a scale": (lambda x, n: torch.stack([x * h for h in halves(x, n)]), given(PLAIN), True),
    "either decides a dtype": (lambda x, n: torch.stack([(n * h).sum() for h in halves(x, n)]), given(TIED), False),
    "either is asked its type": (lambda x, n: [isinstance(h, int) for h in halves(x, n)], given(PLAIN), False),
    "tensors and numbers": (lambda x, n: torch.tensor(means(x, n)), given(WITH_EMPTY), True),
    "tensors and numbers stacked": (lambda x, n: torch.stack(means(x, n)), given(WITH_EMPTY), False),
    "tensors and numbers returned": (means, given(WITH_EMPTY), False),
    "no integers": (lambda x, n: torch.tensor([k for k in n.tolist() if k > 9]), given(PLAIN), False),
    "bools are a mask": (lambda x, n: n[[k > 1 for k in n.tolist()]], given(PLAIN), True),
    "NaN is not itself": (lambda x, n: [m != m for m in floats(x, n)], given(WITH_EMPTY), True),
    "NaN is not ordered": (lambda x, n: [not m > 2 for m in floats(x, n)], given(WITH_EMPTY), True),
    "isnan": (lambda x, n: [m for m in floats(x, n) if not math.isnan(m)], given(WITH_EMPTY), True),
    "NaN does not cancel": (lambda x, n: [m - m for m in floats(x, n)], given(WITH_EMPTY), False),
    "int": (lambda x, n: [int(m) for m in floats(x, n)], given(PLAIN), True),
    "int of NaN": (lambda x, n: [int(m) for m in floats(x, n)], given(WITH_EMPTY), False),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.falls_back
def test_numbers_are_pythons(name):
    function, make, stays_batched = CASES[name]
    assert is_batched(function, make) == stays_batched
