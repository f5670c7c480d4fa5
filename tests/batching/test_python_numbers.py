"""Numbers in a loop body keep Python's meaning: no gradient, no wrapping, and Python's errors."""

import math

import pytest
import torch
from support import assert_batched, assert_falls_back, ragged


def over_rows(expression):
    source = f"lambda values, lengths: torch.stack([{expression} for row in values.split(lengths.tolist())])"
    return eval(source, {"torch": torch, "math": math})


@pytest.mark.parametrize(
    "expression",
    ["row.sum(0) / row.norm().item()", "row.sum(0) * float(row[0, 0])", "row[0] * (row.sum().item() ** 2 + 1)"],
)
def test_a_number_passes_no_gradient(expression):
    assert_batched(over_rows(expression), ragged([3, 1, 2])[:2])


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("row.sum(0) * len(row) ** -0.5", ZeroDivisionError),
        ("row.sum(0) * (1 / len(row))", ZeroDivisionError),
        ("row.sum(0) * (len(row) // len(row))", ZeroDivisionError),
        ("row.sum(0) * math.sqrt(len(row) - 1)", ValueError),
        ("row.sum(0) * int(row.mean().item())", ValueError),
        ("row.sum(0) * 10.0 ** (400.0 * (1 - len(row)))", OverflowError),
    ],
)
@pytest.mark.falls_back
def test_pythons_errors_are_raised(expression, error):
    function = over_rows(expression)
    assert_batched(function, ragged([1, 1, 1])[:2])
    for call in (function, torch.compile(function, backend="jagfuse")):
        with pytest.raises(error):
            call(*ragged([1, 0, 1])[:2])


@pytest.mark.falls_back
def test_a_division_raises_though_its_row_is_then_skipped():
    def function(values, lengths):
        out = []
        for row in values.split(lengths.tolist()):
            share = 1 / len(row)
            if len(row):
                out.append(row.sum(0) * share)
        return torch.stack(out)

    assert_batched(function, ragged([2, 1, 3])[:2])
    with pytest.raises(ZeroDivisionError):
        torch.compile(function, backend="jagfuse")(*ragged([2, 0, 4])[:2])


def hashed(ids):
    return [n * 2654435761 % 1000003 for n in ids.tolist()]


def cubed(ids):
    return [n**3 // 7 % 1000 for n in ids.tolist()]


def summed(ids):
    total = 0
    for n in ids.tolist():
        total += n
    return total


def running(ids):
    total, out = 5, []
    for n in ids.tolist():
        total += n
        out.append(total % 11)
    return out


@pytest.mark.parametrize("function", [hashed, cubed, summed, running])
@pytest.mark.falls_back
def test_integers_do_not_wrap(function):
    assert_batched(function, (torch.tensor([70_000, -3, 12]),))
    assert_falls_back(function, (torch.tensor([2**62, 2**62 + 1, 2**61]),), "64 bits")


def test_arithmetic_on_lengths_needs_no_check():
    def function(values, offsets):
        rows = [values[offsets[i] : offsets[i + 1]] for i in range(len(offsets) - 1)]
        return torch.stack([row.sum(0) * (2 * len(row) + 1) * len(row) ** 0.5 for row in rows])

    report = assert_batched(function, ragged([2, 0, 3])[::2])
    assert "AssumptionFailed" not in report.stages[-1].code


def test_the_maximum_of_numbers_orders_nan_as_python_does():
    function = over_rows("row.sum(0) + max(1.0, row.mean().item())")
    assert_batched(function, ragged([2, 1, 3])[:2], ragged([2, 0, 3])[:2])


@pytest.mark.parametrize("combine", [torch.maximum, torch.minimum])
@pytest.mark.falls_back
def test_ties_of_a_running_extreme_share_the_gradient_as_in_eager(combine):
    def function(values, lengths):
        best = torch.full((4,), -9.0 if combine is torch.maximum else 9.0)
        for row in values.split(lengths.tolist()):
            best = combine(best, row.sum(0))
        return best

    values, lengths, _ = ragged([2, 2, 2])
    assert_batched(function, (values, lengths))
    assert_batched(function, (torch.ones_like(values), lengths), grad=False)
    assert_falls_back(function, (torch.ones_like(values), lengths), "tie")


@pytest.mark.parametrize(
    "number",
    ["1 / len(row)", "12 // len(row)", "len(row) ** -0.5", "math.sqrt(len(row) - 1)", "int(row.mean().item())"],
)
def test_a_number_is_checked_only_in_the_arm_that_computes_it(number):
    assert_batched(over_rows(f"row.sum(0) * ({number} if len(row) else 0)"), ragged([2, 0, 3])[:2])


def test_a_number_is_checked_only_in_the_rows_that_collect_it():
    def function(values, lengths):
        return torch.tensor([1 / len(row) for row in values.split(lengths.tolist()) if len(row)])

    assert_batched(function, ragged([2, 0, 3])[:2])


def test_a_sum_of_floats_may_start_from_an_integer():
    def function(values, lengths):
        total = 0
        for row in values.split(lengths.tolist()):
            total += row.sum().item()
        return values * total

    assert_batched(function, ragged([2, 0, 3])[:2])
