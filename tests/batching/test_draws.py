"""Random numbers in a loop: eager's distribution, independent between rows and calls, and set by the seed."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_left, ragged

from jagfuse.capture import records
from jagfuse.ir.jagged import ops

ROWS = 4000
WEIGHTS = torch.tensor([1.0, 0.0, 3.0, 4.0])

DRAWS = {
    "shared work": lambda row: torch.rand(2) - torch.rand(2),
    "dropout": lambda row: F.dropout(row, 0.25).sum(0),
    "normal": lambda row: (torch.randn(len(row), 2) + torch.normal(row, 2.0)).sum(0),
    "in place": lambda row: torch.empty(2).uniform_(1, 5) * torch.empty(2).normal_(3, 2),
    "bernoulli": lambda row: torch.bernoulli(row * 0.3).sum(0),
    "randint": lambda row: torch.randint(1, len(row) + 1, (2,)) + torch.randint(7, (2,)),
    "randperm": lambda row: torch.randperm(len(row), generator=None)[:2] * 1,
    "with replacement": lambda row: torch.multinomial(WEIGHTS, 2, replacement=True),
    "without replacement": lambda row: WEIGHTS[: len(row)].multinomial(2),
}


def looped(draw):
    return lambda values, lengths: torch.stack([draw(row) for row in values.split(lengths.tolist())])


def compiled(function, **options):
    return torch.compile(function, backend="jagfuse", options={"strict": True, **options})


def batch():
    return torch.ones(ROWS // 2 * 7, 2), torch.tensor([3, 4] * (ROWS // 2))


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_eagers_distribution(name):
    function = looped(DRAWS[name])
    call, expected = compiled(function), function(*batch())
    torch.manual_seed(1)
    first, second = call(*batch()), call(*batch())
    torch.manual_seed(1)
    assert torch.equal(call(*batch()), first) and not torch.equal(first, second)
    assert (first.shape, first.dtype) == (expected.shape, expected.dtype)
    for kind in range(2):  # Rows of each length, at five standard errors.
        ours, eagers = first[kind::2].double(), expected[kind::2].double()
        assert ((ours.mean(0) - eagers.mean(0)).abs() < 5 * eagers.std(0) * (4 / ROWS) ** 0.5).all()
        torch.testing.assert_close(ours.std(0), eagers.std(0), rtol=0.15, atol=0)
    assert first.is_floating_point() or set(map(tuple, first.tolist())) <= set(map(tuple, expected.tolist()))


@pytest.mark.slow
@pytest.mark.on_kernels
def test_backward_sees_the_mask_of_forward(target, device):
    values, lengths = torch.ones(60, 2, device=device, requires_grad=True), torch.tensor([1, 5, 0] * 10, device=device)
    result = compiled(looped(DRAWS["dropout"]), target=target)(values, lengths)
    result.sum().backward()
    assert values.grad.mul(0.75).round().unique().tolist() == [0, 1]
    torch.testing.assert_close(ops.reduce(values.grad, lengths, "sum"), result)


def test_a_cursor_moves_by_the_number_that_the_row_saw():
    def function(rows):
        at, seen = 0, []
        for _ in rows.unbind():
            step = torch.randint(9, ()).item()
            seen.append((at, step))
            at += step
        return seen

    places, steps = torch.tensor(compiled(function)(torch.ones(50, 1))).T
    assert len(steps.unique()) > 4 and torch.equal(places.diff(), steps[:-1])


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "draw",
    [
        lambda row: row.bernoulli().sum(0),
        lambda row: torch.randint(len(row) - 3, (1,)),
        lambda row: (-row[0]).multinomial(1),
    ],
)
def test_what_eager_cannot_draw_raises(draw):
    function, args = looped(draw), (torch.full((7, 2), 2.0), torch.tensor([4, 3]))
    with pytest.raises(RuntimeError) as expected:
        function(*args)
    with records.retries() as retries, pytest.raises(RuntimeError) as found:
        torch.compile(function, backend="jagfuse")(*args)
    assert retries and str(found.value) == str(expected.value)


def test_a_loop_is_left_if_eagers_stream_is_asked_for():
    with torch._inductor.config.patch(fallback_random=True):
        assert_left(looped(lambda row: row.sum() + 0 * torch.rand(())), ragged([2, 3])[:2], "that eager does")
