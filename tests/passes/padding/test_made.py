import pytest
import torch
import torch.nn.functional as F
from pass_support import assert_as_eager, learning, outcome
from support import assert_batched, assert_left, ragged
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import jagfuse

torch.manual_seed(0)
SCORE = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))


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


@pytest.mark.falls_back
def test_mask_of_other_lengths_is_checked():
    def function(values, lengths, limits):
        grid, _ = padded(values, lengths)
        return (grid * (torch.arange(grid.shape[1]) < limits[:, None])[..., None]).sum(1)

    values, lengths, _ = ragged([2, 0, 5])
    assert_batched(function, (values, lengths, torch.tensor([2, 0, 9])), passes=["padding"])
    assert_left(function, (values, lengths, torch.tensor([1, 0, 5])), "a mask does not mark")
    assert jagfuse.explain(function, values, lengths, lengths).rewrites


@pytest.mark.parametrize("reduce", [lambda grid: grid.amax(1), lambda grid: grid.min(1).values])
@pytest.mark.falls_back
def test_extreme_of_only_empty_rows_raises(reduce):
    def function(values, lengths):
        return reduce(pad_sequence(values.split(lengths.tolist()), batch_first=True))

    assert_batched(function, ragged([2, 0])[:2], passes=["padding"], grad=False)
    compiled, args = torch.compile(function, backend="jagfuse"), ragged([0, 0])[:2]
    with pytest.raises(IndexError, match="non-zero size"):
        compiled(*args)


def rows_of(*lengths):
    return lambda: (learning(sum(lengths), 4), torch.tensor(lengths), learning(4, 4))


STEEP_AT_THE_FILL = {
    "quotient": lambda grid, w: grid / grid.norm(dim=-1, keepdim=True) * w[0],
    "logarithm": lambda grid, w: (grid * w[0]).abs().log(),
    "root": lambda grid, w: (grid * grid * w[0].exp()) ** 0.5,
    "angle": lambda grid, w: torch.atan2(grid * w[0], grid * w[1]).reciprocal(),
    "before a layer": lambda grid, w: F.linear(grid.abs().log(), w, w[0]),
    "after a layer": lambda grid, w: F.linear(grid, w).abs().rsqrt(),
    "overflow": lambda grid, w: (200 * (grid == 0) + w[0] * grid).exp().softmax(1) * grid,
}


@pytest.mark.parametrize("name", STEEP_AT_THE_FILL)
def test_padding_that_does_not_exist_reaches_no_gradient(name):
    def function(values, lengths, w):
        return STEEP_AT_THE_FILL[name](padded(values, lengths)[0], w).sum(1)

    assert all(each.isfinite().all() for each in outcome(function, rows_of(3, 3, 3))["gradients"])
    assert_as_eager(function, rows_of(3, 3, 3), "padding", rewrites=True)


def test_a_full_row_beside_padded_ones_reaches_no_gradient():
    def function(values, lengths, w):
        grid, _ = padded(values, lengths)
        return (grid + (lengths < 3)[:, None, None] * w[0]).abs().log().sum(1)

    assert_as_eager(function, rows_of(3, 1, 0), "padding", rewrites=True)


def filled(values, lengths, fill, length=6):
    grid = values.new_full((len(lengths), length, 4), fill)
    for i, row in enumerate(values.split(lengths.tolist())):
        grid[i, : len(row)] = row
    return grid


def two_tensors_with_their_own_lengths(values, lengths, w):
    first, second = filled(values, lengths, 1.0), filled(values, lengths.flip(0), 2.0)
    return first.mean(1), second.mean(1)


def masked_under_no_grad(values, lengths, w):
    grid = pad_sequence(values.split(lengths.tolist()), batch_first=True)
    with torch.no_grad():
        mask = torch.less(other=lengths[:, None], input=torch.arange(grid.shape[1]))
    return (grid.exp() * mask[..., None]).sum(1)


def copied_under_no_grad(values, lengths, w):
    grid, _ = padded(values, lengths)
    with torch.no_grad():
        frozen = grid.clone()
    return (frozen * grid).sum(1)


def operand_written_between(values, lengths, w):
    grid, scale = padded(values, lengths)[0], w[0].detach().clone()
    first = (grid.detach() * scale).sum(1)
    scale.add_(1)
    return first, (grid.detach() * scale).sum(1)


def items_written_afterwards(values, lengths, w):
    values = values.detach().clone()
    grid, _ = padded(values, lengths)
    values.mul_(2)
    return grid.sum(1)


def written_through_a_view(values, lengths, w):
    doubled = padded(values, lengths)[0] * 2
    doubled.transpose(0, 1).add_(1)
    return doubled.sum(1)


def positions_that_wrap(values, lengths, w):
    grid = filled(values, lengths, 1.0, 260)
    return (grid * (torch.arange(260).to(torch.uint8) < lengths[:, None])[..., None]).sum(1)


def sum_that_cancels_in_half_precision(values, lengths, w):
    return filled(torch.full((7, 4), 2.0**14).half(), lengths, -(2.0**14), 7).sum(1)


def one_place_broadcast(values, lengths, w):
    return (filled(values[:2], lengths.clamp(max=1), 1.0, 1) * w[:1].expand(5, 4)).sum(1)


NEVER_MADE = {
    "two tensors": two_tensors_with_their_own_lengths,
    "mask made under no_grad": masked_under_no_grad,
    "narrow sum": lambda values, lengths, w: (padded(values, lengths)[0] * 40 + 99).byte().sum(1, dtype=torch.uint8),
    "sum past half's range": sum_that_cancels_in_half_precision,
    "items written afterwards": items_written_afterwards,
    "column-major": lambda values, lengths, w: (padded(values, lengths)[0].permute(2, 1, 0) * 2).sum(axis=1),
    "one tensor in two slots": lambda values, lengths, w: ((grid := padded(values, lengths)[0]) * grid).sum(1),
}
MADE = {
    function.__name__: function
    for function in (
        *(copied_under_no_grad, operand_written_between, written_through_a_view),
        *(positions_that_wrap, one_place_broadcast),
    )
}


@pytest.mark.parametrize("name", [*NEVER_MADE, *MADE])
def test_padding_is_removed_only_where_that_is_proved(name):
    assert_as_eager((NEVER_MADE | MADE)[name], rows_of(2, 0, 5), "padding", rewrites=name in NEVER_MADE)


@pytest.mark.falls_back
def test_a_mask_of_reordered_lengths_is_checked():
    def function(values, lengths):
        grid, _ = padded(values, lengths)
        return (grid * (torch.arange(grid.shape[1]) < lengths[[1, 0, 2]][:, None])[..., None]).sum(1)

    assert_left(function, ragged([2, 0, 5])[:2], "a mask does not mark")


@pytest.mark.falls_back
def test_the_users_check_of_the_longest_row_is_kept():
    def function(values, lengths, w):
        longest = lengths.max().item()
        torch._check(longest <= 5)
        return filled(values, lengths, 0.0, longest).sum(1)

    assert_as_eager(function, rows_of(2, 0, 5), "padding", rewrites=True)
    with pytest.raises(RuntimeError, match="Expected cond to be True"):
        torch.compile(function, backend="jagfuse")(*rows_of(1, 0, 6)())
