"""Rows that are made in one gradient or autocast mode, and used in another."""

import pytest
import torch
from capture_support import cases, is_batched

BATCHED, batched = cases()
LEFT, left = cases()


def arguments():
    return torch.randn(6, 2, requires_grad=True), torch.tensor([2, 1, 3])


@batched
def collected_without_gradients(x, n):
    with torch.no_grad():
        means = [row.mean(0) for row in x.split(n.tolist())]
    return torch.stack(means) * x[0]


@batched
def stacked_without_gradients(x, n):
    means = [row.mean(0) for row in x.split(n.tolist())]
    with torch.no_grad():
        scale = torch.stack(means).norm()
    return torch.stack(means) / scale


@batched
def split_with_gradients_and_read_without(x, n):
    rows = x.split(n.tolist())
    with torch.no_grad():
        sizes = torch.stack([row.abs().sum() for row in rows])
    return torch.stack([row.sum() for row in rows]) / sizes


@batched
def a_body_that_turns_gradients_off_and_on(x, n):
    out = []
    for row in x.split(n.tolist()):
        with torch.no_grad():
            scale = row.abs().sum()
            with torch.enable_grad():
                total = row.sum()
        out.append(total * scale)
    return torch.stack(out)


@batched
def collected_under_autocast(x, n):
    with torch.autocast("cpu"):
        out = [(row @ x.T).sum(0) for row in x.split(n.tolist())]
    return torch.stack(out).detach().dtype == torch.bfloat16, sum(out).detach().dtype == torch.bfloat16


@batched
def split_under_autocast(x, n):
    with torch.autocast("cpu"):
        rows = x.split(n.tolist())
    return torch.stack([(row @ x.T).sum(0) for row in rows])


@left
def split_without_gradients(x, n):
    with torch.no_grad():
        rows = x.split(n.tolist())
    return torch.stack([row.sum(0) for row in rows]) * x[0]


@left
def unbound_without_gradients(x, n):
    with torch.no_grad():
        rows = x.unbind()
    return torch.stack([row * x[: n[0]] for row in rows])


@left
def enumerated_without_gradients(x, n):
    with torch.no_grad():
        rows = enumerate(x[:3])
    return torch.stack([row * x[: n[i]].sum(0) for i, row in rows])


@left
def filtered_without_gradients(x, n):
    sums = [row.sum(0) for row in x.split(n.tolist())]
    with torch.no_grad():
        kept = [each for each in sums if each[0] < 100]
    return torch.stack(kept)


@left
def picked_without_gradients(x, n):
    sums = [row.sum(0) for row in x.split(n.tolist())]
    with torch.no_grad():
        first, best = sums[0], max(each.sum() for each in sums)
    return first * best


@left
def chosen_without_gradients(x, n):
    out = []
    for row in x.split(n.tolist()):
        low, high = row.sum(), row.square().sum()
        with torch.no_grad():
            chosen = low if low > 0 else high
        out.append(chosen * 2)
    return torch.stack(out)


@left
def a_body_that_turns_gradients_on(x, n):
    out = []
    with torch.no_grad():
        for i in range(len(x)):
            with torch.enable_grad():
                out.append(x[i] * 2)
    return torch.stack(out)


@left
def a_body_that_leaves_gradients_off(x, n):
    out = []
    for i in range(len(x)):
        out.append(x[i] * (i + 2))
        torch.set_grad_enabled(False)
    torch.set_grad_enabled(True)
    return torch.stack(out)


@left
def inference_mode_in_the_body(x, n):
    out = []
    for row in x.split(n.tolist()):
        with torch.inference_mode():
            scale = row.sum()
        out.append(row.sum() + scale)
    return torch.stack(out)


@pytest.mark.parametrize("function", BATCHED + LEFT)
def test_gradients_follow_the_mode_of_each_operator(function):
    assert is_batched(function, arguments) == (function in BATCHED)


def test_items_keep_their_history_across_a_graph_break_under_no_grad():
    def function(x, n):
        sums = [row.sum(0) for row in x.split(n.tolist())]
        with torch.no_grad():
            torch._dynamo.graph_break()
        return torch.stack(sums)

    assert is_batched(function, arguments)
