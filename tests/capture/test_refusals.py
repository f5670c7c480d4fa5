"""Loops that must not be batched, or not for this input. Each gives what eager gives, and the report says why."""

import random

import pytest
import torch
from support import assert_batched, assert_left, assert_same, observe, ragged
from torch import nn

import jagfuse
from jagfuse.lowering import inductor


def changes_its_shape(x):
    state = torch.zeros(1)
    for row in x:
        state = (state + row).tanh()
    return state


def reads_all_rows(x):
    x = x.repeat(1, 100)
    for i in range(len(x)):
        x[i] = x[i] - x.mean(0)
    return x.sum(0)


def returns_from_a_row(x):
    for row in x:
        if row[0] > 1:
            return row * 2
    return x[0] * 3


def reads_its_own_list(x):
    out = [x[0] * 1]
    for row in x:
        out.append(row * len(out))
    return torch.stack(out)


def returns_views(x):
    return [row[:2] for row in x]


def changes_what_it_collected(x):
    out = [x[i] for i in range(len(x))]
    x.mul_(2)
    return torch.stack(out)


def writes_an_alias(x):
    other = x.flip(0)[1:]
    same = other[:-1]
    for i in range(len(same)):
        other[i + 1] = same[i] * 2
    return other


def has_no_rule(x):
    return torch.stack([row.clone().as_strided((2,), (2,)).sum() for row in x])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (changes_its_shape, "`state` changes its type or shape"),
        (reads_all_rows, "other rows write"),
        (returns_from_a_row, "a row can end the function"),
        (reads_its_own_list, "reads a list"),
        (returns_views, "views"),
        (changes_what_it_collected, "views"),
        (writes_an_alias, "shares memory"),
        (has_no_rule, "as_strided"),
    ],
)
def test_loop_is_left_with_a_reason(function, reason):
    report = assert_left(function, (torch.randn(5, 3),), reason)
    assert report.declined[0].file == __file__
    assert 0 < report.declined[0].line - function.__code__.co_firstlineno <= 3


def test_returned_views_still_alias_the_argument():
    x = torch.zeros(4, 3)
    torch.compile(returns_views, backend="jagfuse")(x)[1].fill_(1)
    assert x.sum() == 2


def test_pythons_random_numbers_come_in_eager_order():
    def function(x):
        return torch.stack([row * random.random() for row in x])

    x, results = torch.randn(5, 3), []
    for call in (function, torch.compile(function, backend="jagfuse")):
        random.seed(1)
        results.append(call(x))
    assert_same(*results)
    assert "random numbers" in jagfuse.explain(function, x).declined[0].reason


def test_printing_happens_for_every_row(capsys):
    def function(x):
        for i, row in enumerate(x):
            print(i)
            row += 1

    x = torch.zeros(4, 3)
    torch.compile(function, backend="jagfuse")(x)
    assert capsys.readouterr().out.split() == ["0", "1", "2", "3"]
    assert x.eq(1).all()
    assert "prints" in jagfuse.explain(function, x).declined[0].reason


def test_side_effects_on_objects_happen_for_every_row():
    class Counter(nn.Module):
        seen = 0

        def forward(self, x, log):
            for row in x:
                self.seen += 1
                log.append(row.sum())

    model, log = Counter(), []
    torch.compile(model, backend="jagfuse")(torch.ones(4, 3), log)
    assert (model.seen, log) == (4, [3] * 4)


def centre_windows(signal, bounds):
    for lo, hi in bounds.tolist():
        signal[lo:hi] -= signal[lo:hi].mean(0)


@pytest.mark.falls_back
def test_windows_are_batched_only_when_they_do_not_overlap():
    signal = torch.randn(9, 2)
    assert_batched(centre_windows, (signal, torch.tensor([[5, 8], [0, 2], [2, 5]])), grad=False)
    assert_left(centre_windows, (signal, torch.tensor([[5, 8], [0, 3], [2, 5]])), "same place")


@pytest.mark.falls_back
def test_repeated_ids_across_rows_keep_the_last_write():
    def function(out, ids, x):
        for i in range(len(x)):
            out[ids[i]] = x[i] * 2

    out, x = torch.zeros(5, 3), torch.randn(4, 3)
    assert_batched(function, (out, torch.tensor([4, 0, 2, 1]), x), grad=False)
    assert_left(function, (out, torch.tensor([4, 0, 4, 1]), x), "same place")


@pytest.mark.falls_back
def test_arguments_that_come_to_share_memory():
    def function(target, source):
        for i in range(len(target)):
            target[i] = source[i] + 1

    compiled = torch.compile(function, backend="jagfuse")
    compiled(torch.zeros(3, 2), torch.zeros(3, 2))
    both = torch.zeros(4, 2)
    compiled(both[1:], both[:-1])
    assert both[:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.falls_back
def test_an_error_leaves_the_writes_that_eager_leaves():
    def function(out, table, ids):
        out += 1
        for i in range(len(ids)):
            out[i] = table[ids[i]]

    out = torch.zeros(3)
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        torch.compile(function, backend="jagfuse")(out, torch.arange(5.0) + 5, torch.tensor([2, 9, 1]))
    assert out.tolist() == [7, 1, 1]


@pytest.mark.falls_back
def test_a_length_of_one_still_broadcasts():
    def function(left, right, lengths, others):
        pairs = zip(left.split(lengths.tolist()), right.split(others.tolist()))
        return torch.stack([(a * b).sum(0) for a, b in pairs])

    (left, lengths, _), (right, others, _) = ragged([2, 3]), ragged([2, 1])
    assert_left(function, (left, right, lengths, others), "sizes of two tensors differ")


def test_no_rows_are_no_iterations():
    def function(values, offsets):
        total = 0
        for i in range(len(offsets) - 1):
            total = total + values[offsets[i] : offsets[i + 1]].sum()
        return total, values + 1

    compiled, values = torch.compile(function, backend="jagfuse"), torch.ones(4)
    assert compiled(values, torch.tensor([0, 1, 4]))[0] == 4
    assert compiled(values, torch.tensor([0]))[0] is function(values, torch.tensor([0]))[0]


def shifted_by(statement):
    source = f"""
def function(x, shifts):
    for i, k in enumerate(shifts.tolist()):
        row = x[i]
        {statement}
    return x * 1
"""
    exec(source, namespace := {"torch": torch})
    return namespace["function"]


@pytest.mark.parametrize(
    ("statement", "harmless"),
    [
        ("row[:2] -= row[k : k + 2]", (0, 2, 3)),
        ("row[:2] = row[k : k + 2]", (0, 2, 3)),
        ("row[:2].mul_(row[k])", (2, 3, 4)),
        ("row[:2].index_copy_(0, torch.arange(2), row[k : k + 2])", (2, 2, 3)),
    ],
)
@pytest.mark.falls_back
def test_an_operand_that_overlaps_its_target_raises_as_in_eager(statement, harmless):
    function, x = shifted_by(statement), torch.randn(3, 6, 2)
    assert_batched(function, (x, torch.tensor(harmless)), grad=False)
    for call in (function, torch.compile(function, backend="jagfuse")):
        with pytest.raises(RuntimeError, match="single memory location"):
            call(x.clone(), torch.tensor([2, 1, 2]))


def test_interleaved_parts_of_a_row_do_not_overlap():
    assert_batched(shifted_by("row[::2] += row[1::2]"), (torch.randn(3, 6, 2), torch.tensor([0, 0, 0])), grad=False)


def test_a_detached_view_of_the_target_is_left():
    args = (torch.randn(3, 6, 2), torch.tensor([2, 3, 4]))
    assert_left(shifted_by("row[:2] -= row[k].detach()"), args, "detached or reshaped view")


def test_a_constant_among_collected_items_gets_no_gradient():
    def function(values, lengths):
        return [row.sum(0) if len(row) > 1 else torch.zeros(4) for row in values.split(lengths.tolist())]

    assert_batched(function, ragged([3, 1, 2])[:2])


def skips_after_std(values, lengths):
    out = []
    for row in values.split(lengths.tolist()):
        spread = row.std(0)
        if len(row) < 2:
            continue
        out.append(spread)
    return torch.stack(out)


def chooses_after_dividing(values, lengths):
    out = []
    for row in values.split(lengths.tolist()):
        scaled = row.sum(0) / (len(row) - 1)
        out.append(scaled if len(row) > 1 else row[0])
    return torch.stack(out)


def keeps_the_last_std(values, lengths):
    for row in values.split(lengths.tolist()):
        spread = row.std(0)
    return spread * 2


@pytest.mark.parametrize("function", [skips_after_std, chooses_after_dividing, keeps_the_last_std])
def test_a_dropped_value_that_is_not_finite_spoils_no_gradient(function):
    assert_batched(function, ragged([3, 2, 4])[:2])
    args = ragged([3, 1, 4])[:2]
    assert_same(observe(torch.compile(function, backend="jagfuse"), args), observe(function, args))


def test_strict_makes_a_loop_that_is_left_an_error():
    with pytest.raises(jagfuse.UnbatchedLoopError, match="`state` changes"):
        torch.compile(changes_its_shape, backend="jagfuse", options={"strict": True})(torch.randn(5, 3))


def test_a_good_loop_survives_a_bad_one():
    def function(x):
        return changes_its_shape(torch.stack([row.softmax(0) for row in x]))

    assert assert_left(function, (torch.randn(5, 3),), "`state` changes").rewrites


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.scales = nn.Parameter(torch.randn(3, 6))

    def forward(self, x):
        for i in range(len(self.layers)):
            x = self.layers[i](x) * self.scales[i]
        for _ in range(2):
            x = x.relu()
        first, second = x.view(-1, 2, 3).unbind(1)
        return torch.cat([x[:, 2 * head : 2 * head + 2].softmax(1) for head in range(3)], 1), first * second


def test_code_without_rows_gives_the_graph_that_stock_dynamo_does(monkeypatch):
    monkeypatch.setattr(inductor, "compile_fx", lambda module, inputs, **_: graphs.append(module.code) or module)
    model, x, graphs = Layers(), torch.randn(5, 6), []
    torch.compile(model, backend=lambda module, inputs: graphs.append(module.code) or module)(x)
    report = jagfuse.explain(torch.compile(model, backend="jagfuse", options={"strict": True}), x)
    assert not report.rewrites
    assert not report.declined
    stock, ours = graphs
    assert ours == stock


def test_other_backends_are_not_affected():
    graphs = []
    jagfuse.explain(returns_views, torch.randn(4, 3))
    torch.compile(lambda x: [row * 2 for row in x], backend=lambda module, inputs: graphs.append(module) or module)(
        torch.randn(4, 3)
    )
    assert graphs[0].code.count("* 2") == 4
