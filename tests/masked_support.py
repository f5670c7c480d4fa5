"""What the tests of skipped padding share: masks of every kind, and a comparison that names who did the work."""

import torch
from support import assert_same, observe

import jagfuse

MASKS = {
    "right": ["1110000", "1111111", "1000000", "1111100", "1100000"],
    "left": ["0000111", "1111111", "0000001", "0011111", "0000011"],
    "holes": ["1010100", "0111011", "0001000", "1100101", "0100001"],
    "empty row": ["1110000", "0000000", "1111111", "0000000", "1100000"],
    "no padding": ["1111111"] * 5,
}


def mask_of(kind):
    return torch.tensor([[each == "1" for each in row] for row in MASKS[kind]])


def masked_mean(states, mask):
    held = mask.unsqueeze(-1).to(states.dtype)
    return (states * held).sum(1) / held.sum(1).clamp(min=1)


def findings(function, calls, weights=(), grad=True, dtype=torch.float32, **settings):
    """Compares each call with eager. Gives the padding pass's rewrites, and what it left."""
    compiled, reports = torch.compile(function, backend="jagfuse", **settings), []
    for args in calls:
        assert_same(observe(compiled, args, grad, weights), observe(function, args, grad, weights), dtype)
    observe(lambda *copies: reports.append(jagfuse.explain(compiled, *copies)), args, grad)
    return (
        [each for each in found if each.pass_name == "padding"] for found in (reports[0].rewrites, reports[0].declined)
    )


def assert_skips(function, *calls, **settings):
    """Every product skips the padding, since the report would name one that does not."""
    rewrites, left = findings(function, calls, **settings)
    assert not left, left
    assert len(rewrites) == 1
    return rewrites[0].reason


def assert_computes(function, args, reason, **settings):
    rewrites, left = findings(function, [args], **settings)
    assert not rewrites, rewrites
    assert any(reason in each.reason for each in left), left
    return left
