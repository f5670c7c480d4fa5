import pytest
import torch
from support import assert_batched, assert_left, ragged, without_inductor
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import jagfuse

torch.manual_seed(0)
SCORE = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))


@pytest.fixture(autouse=True)
def reference_ops():
    with without_inductor():
        yield


def padded(values, lengths, **settings):
    grid = pad_sequence(values.split(lengths.tolist()), batch_first=True, **settings)
    return grid, torch.arange(grid.shape[1])[None] < lengths[:, None]


def multiplied(values, lengths):
    grid, mask = padded(values, lengths, padding_value=3.0)
    return (grid * mask[..., None]).sum(1) / (mask.sum(1, keepdim=True) + 1e-3)


def filled_maximum(values, lengths):
    grid, mask = padded(values, lengths)
    return tuple(grid.masked_fill(~mask[..., None], -1e9).max(1))


def unmasked_ties(values, lengths):
    grid, _ = padded(values, lengths)
    return (grid - grid.detach() + (grid.detach() > 1)).amax(1), grid.mean(1)


def padded_by_a_loop(values, lengths):
    longest = int(lengths.max())
    grid, mask = values.new_zeros(len(lengths), longest, 4), torch.zeros(len(lengths), longest, dtype=torch.bool)
    for i, row in enumerate(values.split(lengths.tolist())):
        if len(row) > 0:
            grid[i, : len(row)] = row
            mask[i, : len(row)] = True
    return torch.where(mask.unsqueeze(-1), grid, 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def attention(values, lengths):
    mask = torch.arange(lengths.max()).expand(len(lengths), -1) < lengths.unsqueeze(1)
    grid = pad_sequence(values.split(lengths.tolist()), batch_first=True)
    weights = SCORE(grid).squeeze(-1).masked_fill(~mask, -1e4).softmax(1)
    return torch.bmm(weights.unsqueeze(1), grid).squeeze(1)


def time_major(values, lengths):
    return pad_sequence(values.split(lengths.tolist()), padding_value=1.0).mean(0)


@pytest.mark.parametrize(
    "function", [multiplied, filled_maximum, unmasked_ties, padded_by_a_loop, attention, time_major]
)
def test_padding_is_never_made(function):
    calls = [ragged(sizes)[:2] for sizes in ([2, 0, 5], [3, 1, 0, 6, 6])]
    report = assert_batched(
        function, *calls, passes=["padding"], weights=list(SCORE.parameters()) * (function is attention)
    )
    assert "jagfuse.put" not in report.stages[-1].code


def test_padding_that_the_caller_sees_stays():
    def function(values, lengths):
        grid, _ = padded(values, lengths)
        return grid, grid.sum(1)

    report = assert_batched(function, ragged([2, 0, 5])[:2])
    assert report.stages[-1].code.count("jagfuse.put") == 1


def test_padding_that_another_operator_needs_stays():
    def function(values, lengths):
        grid, _ = padded(values, lengths)
        return grid.sum(1) + grid.flip(1)[:, 0]

    assert_left(function, ragged([2, 0, 5])[:2], "also used by flip")


def test_mask_of_other_lengths_is_checked():
    def function(values, lengths, limits):
        grid, _ = padded(values, lengths)
        return (grid * (torch.arange(grid.shape[1]) < limits[:, None])[..., None]).sum(1)

    values, lengths, _ = ragged([2, 0, 5])
    assert_batched(function, (values, lengths, torch.tensor([2, 0, 9])), passes=["padding"])
    assert_left(function, (values, lengths, torch.tensor([1, 0, 5])), "a mask does not mark")
    assert jagfuse.explain(function, values, lengths, lengths).rewrites


@pytest.mark.parametrize("reduce", [lambda grid: grid.amax(1), lambda grid: grid.min(1).values])
def test_extreme_of_only_empty_rows_raises(reduce):
    def function(values, lengths):
        return reduce(pad_sequence(values.split(lengths.tolist()), batch_first=True))

    compiled, args = torch.compile(function, backend="jagfuse"), ragged([0, 0])[:2]
    with pytest.raises(IndexError, match="non-zero size"):
        compiled(*args)
