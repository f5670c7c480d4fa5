"""Which exchanges merge, on a group of one rank, with eager's types, layouts and gradients."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from pass_support import assert_close, learning, outcome
from table_support import QuickBackend, one_rank


def sent(rows):
    return funcol.wait_tensor(funcol.all_to_all_single_autograd(rows, None, None, dist.group.WORLD))


def one_under_no_grad(a, b):
    with torch.no_grad():
        frozen = sent(a)
    return frozen * sent(b)


def one_changed_afterwards(a, b):
    first, second = sent(a), sent(b)
    return first.mul_(2), second


MERGED = {
    "plain": lambda a, b: (sent(a), sent(b)),
    "one tensor twice": lambda a, b: sent(a) * sent(a),
    "narrow integers": lambda a, b: (sent((a * 50).to(torch.int8)), sent((b[:, :1] * 50).to(torch.int8))),
    "one changed afterwards": one_changed_afterwards,
    "keywords": lambda a, b: [
        funcol.wait_tensor(
            torch.ops._c10d_functional.all_to_all_single(
                group_name="0", input_split_sizes=[4], output_split_sizes=[4], input=each.detach()
            )
        )
        for each in (a, b)
    ],
}
APART = {
    "one result detached": lambda a, b: sent(a) * sent(b).detach(),
    "one result only compared": lambda a, b: sent(a) * (sent(b) > 0),
    "one under no_grad": one_under_no_grad,
    "two types": lambda a, b: (sent(a), sent(b.double())),
    "one frozen": lambda a, b: (sent(a), sent(b.detach())),
}


@pytest.mark.parametrize("name", [*MERGED, *APART])
def test_exchanges_merge_only_where_that_is_proved(name):
    def make():
        return learning(4, 3), learning(4, 3)

    function, backend = (MERGED | APART)[name], QuickBackend()
    with one_rank():
        found, expected = outcome(torch.compile(function, backend=backend), make), outcome(function, make)
    if name in ("one result detached", "one result only compared"):
        assert expected["gradients"][1] is None
    assert_close(found, expected)
    assert bool(backend.journal.rewrites) == (name in MERGED)
