"""Work on a row that no result uses puts no NaN into a gradient, whatever the operator. The loop stays batched."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_batched, assert_same, observe, ragged

import jagfuse

WORK = {
    "power": lambda row, w: (row * row).sum(0) ** 0.5,
    "mean by a shared vector": lambda row, w: row.mean(0) * w[0],
    "mean by a shared matrix": lambda row, w: F.linear(row.mean(0), w, w[1]).tanh(),
    "product with a vector": lambda row, w: (row.mean(0) @ w[0]).expand(4),
    "arc cosine": lambda row, w: (1 - row.abs().sum(0).clamp(max=1.5) / 2).acos(),
    "angle": lambda row, w: torch.atan2(row.sum(0), row.square().sum(0)),
    "dense maximum": lambda row, w: (row.mean(0) * w).amax(1),
    "running product": lambda row, w: (row.mean(0) + w[0]).cumprod(0),
    "by vmap": lambda row, w: F.conv1d(row.mean(0)[None], w[:1, None, :3], padding=1)[0],
    "changed in place": lambda row, w: row.sum(0).div_(len(row)).mul_(w[0]),
}


def arguments(device="cpu"):
    return *ragged([3, 0, 2, 0, 1], device=device)[:2], torch.randn(4, 4, device=device)


@pytest.mark.parametrize("name", WORK)
def test_a_row_that_a_branch_skips(name):
    def function(values, lengths, weight):
        total = 0.0
        for row in values.split(lengths.tolist()):
            value = WORK[name](row, weight)
            if not len(row):
                continue
            total = total + value
        return total

    assert all(each is None or each.isfinite().all() for each in observe(function, arguments())[2])
    assert_batched(function, arguments())


def scaled(row, weight):
    return F.linear(row.mean(0), weight).sum() * weight[0]


def second_loop(values, lengths, weight):
    losses = [scaled(row, weight) for row in values.split(lengths.tolist())]
    return torch.stack([loss for loss in losses if not loss[0].isnan()])


def first_item(values, lengths, weight):
    losses = [scaled(row, weight) for row in values.split(lengths.tolist())]
    return losses[0] * 2


def other_arm(values, lengths, weight):
    out = []
    for row in values.split(lengths.tolist()):
        value = scaled(row, weight)
        out.append(value if len(row) else weight[1] * 2)
    return torch.stack(out)


def inner_loop_of_no_rounds(values, lengths, weight):
    out = []
    for row in values.split(lengths.tolist()):
        value = scaled(row, weight)
        for item in row:
            out.append(item * value)
    return torch.stack(out)


def last_row(values, lengths, weight):
    value = weight[0]
    for row in values.split(lengths.tolist()):
        value = scaled(row, weight)
    return value * 2


def after_an_inner_loop(values, lengths, weight):
    out = []
    for row in values.split(lengths.tolist()):
        parts = torch.stack([(row.mean(0) * each).sum() for each in weight])
        if len(row):
            out.append(parts)
    return torch.stack(out)


def written_by_some(values, lengths, weight):
    out = values.new_zeros(len(lengths), 4)
    for i, row in enumerate(values.split(lengths.tolist())):
        value = scaled(row, weight)
        if len(row):
            out[i] = value
    return out


@pytest.mark.parametrize(
    "function",
    [second_loop, first_item, other_arm, inner_loop_of_no_rounds, last_row, after_an_inner_loop, written_by_some],
)
def test_other_ways_to_drop_a_row(function):
    assert_batched(function, arguments())


def test_the_caller_drops_items_of_a_returned_list():
    def losses(values, lengths, weight):
        return [scaled(row, weight) for row in values.split(lengths.tolist())]

    def finite(call):
        return lambda *args: sum(loss for loss in call(*args) if not loss[0].isnan())

    compiled, args = torch.compile(losses, backend="jagfuse", options={"strict": True}), arguments()
    assert_same(observe(finite(compiled), args), observe(finite(losses), args))


def test_nan_in_a_row_that_is_kept_reaches_the_gradient():
    args = arguments()
    args[0][0, 0] = torch.nan
    assert observe(other_arm, args)[2][1].isnan().any()
    assert_batched(other_arm, args)


def test_a_loop_that_drops_nothing_has_no_gates():
    def function(values, lengths, weight):
        return torch.stack([scaled(row, weight) for row in values.split(lengths.tolist()) if len(row)])

    values, lengths, weight = arguments()
    report = jagfuse.explain(function, values.requires_grad_(), lengths, weight.requires_grad_())
    assert report.rewrites
    assert "gate" not in report.stages[-1].code


@pytest.mark.slow
@pytest.mark.on_kernels
def test_gates_on_kernels(target, device):
    report = assert_batched(other_arm, arguments(device), options={"target": target})
    assert report.kernels


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "use",
    [
        lambda found, table: table[0] * len(found),
        lambda found, table: table[0] * len(found / found.sum().item()),
        lambda found, table: found[1:].sum(0),
        lambda found, table: found.sum(0) if len(found) > 3 else found.new_zeros(4),
    ],
    ids=["its length", "a dead number", "a slice", "one arm"],
)
def test_a_bad_id_raises_though_its_row_is_never_read(use):
    def function(table, ids, lengths):
        return torch.stack([use(F.embedding(row, table), table) for row in ids.split(lengths.tolist())])

    table, lengths = torch.randn(5, 4), torch.tensor([2, 4])
    assert_batched(function, (table, torch.tensor([0, 1, 2, 3, 4, 0]), lengths), grad=False)
    with pytest.raises(IndexError), torch.no_grad():
        torch.compile(function, backend="jagfuse")(table, torch.tensor([5, 1, 2, 3, 4, 0]), lengths)


def without_gradients(value, weight):
    with torch.no_grad():
        return value * weight[0]


USES_WITH_NO_GRADIENT = {
    "detached": lambda value, weight: value.detach() * 2,
    "detached and collected": lambda value, weight: value.detach(),
    "a view of the detached": lambda value, weight: value.detach()[None].nan_to_num()[0] * weight[0],
    "under no_grad": without_gradients,
    "for its shape": lambda value, weight: torch.ones_like(value) * weight[0],
}


@pytest.mark.parametrize("name", USES_WITH_NO_GRADIENT)
def test_a_use_that_passes_no_gradient_keeps_no_row(name):
    def function(values, lengths, weight):
        seen = []
        for row in values.split(lengths.tolist()):
            value = row.mean(0) * weight[1]
            seen.append(USES_WITH_NO_GRADIENT[name](value, weight))
        return torch.stack(seen), value

    assert all(each is None or each.isfinite().all() for each in observe(function, arguments())[2])
    assert_batched(function, arguments())


@pytest.mark.falls_back
def test_a_bad_index_raises_though_its_row_is_only_written_and_dropped():
    def function(table, ids):
        for own in ids:
            row = F.embedding(own, table)
            row -= 1
        return table.sum()

    with pytest.raises(IndexError):
        torch.compile(function, backend="jagfuse")(torch.randn(3, 2), torch.tensor([[0, 1], [2, 3]]))
