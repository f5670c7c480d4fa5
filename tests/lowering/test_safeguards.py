"""Batched graphs that Inductor's own simplifications would get wrong."""

import pytest
import torch
from support import assert_batched, only_our_kernels, ragged


def joined_again(values, lengths):
    return [torch.cat([row[:] for row in values.split(lengths.tolist())])]


def stacked_twice(values, lengths):
    sums = [row.sum(0) for row in values.split(lengths.tolist())]
    return torch.stack(sums), torch.stack(sums).view(-1).clone()


def counted_twice(values, lengths):
    return torch.stack([row.sum(0) for row in values.split(lengths.tolist())]), lengths * 3, lengths * 3


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("function", [joined_again, stacked_twice, counted_twice])
def test_each_result_has_its_own_memory(function, grad):
    values, lengths, _ = ragged([2, 3])
    with only_our_kernels():
        results = torch.compile(function, backend="jagfuse")(values.requires_grad_(grad), lengths)
    torch.testing.assert_close(results, function(values, lengths))
    assert len({each.data_ptr() for each in (values, lengths, *results)}) == 2 + len(results)


def test_nan_times_zero_is_nan():
    def function(values, lengths):
        return 0 * (torch.stack([row.mean(0) for row in values.split(lengths.tolist())]) @ values.T)

    with only_our_kernels():
        assert_batched(function, ragged([2, 0, 3])[:2], grad=False)
