"""Loops that carry state or stop early are batched, and equal eager."""

import pytest
import torch
from state_programs import PROGRAMS, arguments
from support import assert_batched, assert_falls_back, assert_left, assert_same, observe, ragged
from torch import nn

import jagfuse

QUICK = ("plain_rnn", "returns_in_two_ways", "discounted_returns", "fills_a_table", "stops_at_a_budget")
# Eager cannot differentiate a tensor that a later step overwrites.
WITHOUT_GRADIENTS = ("knapsack",)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in PROGRAMS]
)
def test_a_loop_with_state_is_batched(name):
    assert_batched(PROGRAMS[name], arguments(), grad=name not in WITHOUT_GRADIENTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["plain_rnn", "swaps", "counts_down", "returns_early", "searches_with_while", "one_state_through_all_rows"],
)
def test_rows_may_be_empty_and_batches_may_change(name):
    assert_batched(PROGRAMS[name], arguments((0, 4, 0, 7, 0)), arguments((2, 0, 1, 7)))
    assert_batched(PROGRAMS[name], arguments((0, 0, 0)), grad=False)


def per_row(encode):
    return lambda values, lengths: torch.stack([encode(row) for row in values.split(lengths.tolist())])


def by_cell(cell, row, state=None):
    for item in row:
        state = cell(item, state)
    return state if isinstance(state, torch.Tensor) else state[0] + state[1]


def by_single_steps(layer, row):
    state = row.new_zeros(1, 5)
    for item in row:
        _, state = layer(item[None], state)
    return state


LAYERS = {
    "gru": (lambda: nn.GRU(4, 5), lambda gru, row: gru(row)[1][0]),
    "two layers, both directions": (
        lambda: nn.LSTM(4, 5, 2, bidirectional=True),
        lambda lstm, row: lstm(row)[0].mean(0),
    ),
    "projected": (
        lambda: nn.LSTM(4, 5, proj_size=3, batch_first=True),
        lambda lstm, row: torch.cat(lstm(row[None])[1], 2),
    ),
    "given a state": (
        lambda: nn.RNN(4, 4, nonlinearity="relu", bias=False),
        lambda rnn, row: rnn(row, row[0, None])[0].sum(0),
    ),
    "gru cell": (lambda: nn.GRUCell(4, 5), by_cell),
    "rnn cell": (lambda: nn.RNNCell(4, 5), by_cell),
    "lstm cell": (lambda: nn.LSTMCell(4, 5), by_cell),
    "layer as a cell": (lambda: nn.GRU(4, 5), by_single_steps),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_torchs_recurrent_layers_are_batched(name):
    make, encode = LAYERS[name]
    layer = make()
    assert_batched(per_row(lambda row: encode(layer, row)), ragged([3, 1, 6, 2])[:2], weights=[*layer.parameters()])


@pytest.mark.falls_back
def test_a_layer_raises_for_an_empty_row():
    gru = nn.GRU(4, 5)
    with pytest.raises(RuntimeError, match="sequence length to be larger than 0"):
        torch.compile(per_row(lambda row: gru(row)[1]), backend="jagfuse")(*ragged([3, 0, 2])[:2])


def test_a_layer_outside_a_loop_runs_in_eager():
    inner, outer = nn.GRU(4, 5), nn.GRU(5, 3)

    def function(values, lengths):
        return outer(per_row(lambda row: inner(row)[1][0])(values, lengths))[0]

    assert_batched(function, args := ragged([3, 1, 2])[:2], weights=[*inner.parameters(), *outer.parameters()])
    with torch.profiler.profile() as profile:
        torch.compile(function, backend="jagfuse")(*args)
    assert [event.name for event in profile.events()].count("aten::gru") == 1


def scaled_by_earlier_steps(x, lengths, tokens, weight):
    out = []
    for whole, n in zip(x, lengths):
        state = whole[0]
        for _ in whole[:n]:
            out.append(state)
            state = state * weight[0]
    return torch.stack(out)


@pytest.mark.parametrize("lengths", [(1, 1, 0, 1), (1, 2, 0, 1)])
def test_a_weight_that_only_later_steps_see_may_get_no_gradient(lengths):
    assert_batched(scaled_by_earlier_steps, args := arguments(lengths))
    assert (observe(scaled_by_earlier_steps, args)[2][1] is None) == (max(lengths) == 1)


def looks_up_until_the_end(table, tokens):
    totals = table.new_zeros(len(tokens))
    for i in range(len(tokens)):
        for t in range(tokens.shape[1]):
            if table[tokens[i, t]] < 0:
                break
            totals[i] += table[tokens[i, t]].log()
    return totals


def test_nothing_after_a_break_is_checked():
    assert_batched(looks_up_until_the_end, (torch.tensor([-1.0, 2, 3]), torch.tensor([[1, 0, 99], [0, -99, 99]])))


@pytest.mark.falls_back
def test_a_bad_index_before_a_break_raises():
    with pytest.raises(IndexError, match="index 99 is out of bounds"):
        torch.compile(looks_up_until_the_end, backend="jagfuse")(torch.ones(3), torch.tensor([[1, 99], [0, 1]]))


@pytest.mark.falls_back
def test_a_carried_integer_does_not_wrap():
    def function(tokens):
        out = []
        for row in tokens.tolist():
            code = 1
            for token in row:
                code = code * 2**20 + token
            out.append(code % 1000)
        return out

    assert_batched(function, (torch.ones(4, 2, dtype=torch.long),))
    assert_falls_back(function, (torch.ones(4, 40, dtype=torch.long),), "64 bits")


def test_dropout_of_the_state_is_drawn_once_for_each_step():
    def function(values, lengths):
        seen = []
        for row in values.split(lengths.tolist()):
            state = row.new_ones(4)
            for _ in row:
                dropped = nn.functional.dropout(state, 0.25)
                seen.append(torch.stack([state, dropped]))
                state = dropped * 0.5 + 1
        return torch.stack(seen)

    found, dropped = torch.compile(function, backend="jagfuse", options={"strict": True})(*ragged([300, 1])[:2]).unbind(
        1
    )
    assert_same(found[1:300], dropped[:299] * 0.5 + 1)
    assert_same(dropped, torch.where(dropped == 0, 0, found / 0.75))
    assert 0.2 < (dropped == 0).float().mean() < 0.3


def ragged_state(row):
    state = row
    for item in row:
        state = state.tanh() + item
    return state.sum(0)


def nested_search(row):
    for item in row:
        for k in range(4):
            if item[k] > 1:
                return item * k
    return row[0] * 1


def endless(row):
    state = row[0] * 1
    for _ in range(10**9):
        if (state := state * 0.5).abs().max() < 0.1:
            break
    return state


def draws_from_its_state(row):
    state = row[0]
    for item in row:
        state = item + torch.bernoulli(state * 0)
    return state


@pytest.mark.parametrize(
    ("encode", "reason"),
    [
        (ragged_state, "its size differs from row to row"),
        (nested_search, "part of a step of another"),
        (endless, "too high a limit"),
        (draws_from_its_state, "random numbers that need the state"),
    ],
)
@pytest.mark.slow
def test_what_no_scan_can_do_is_left(encode, reason):
    assert_left(per_row(encode), ragged([3, 1, 2])[:2], reason)


def test_one_sequence_of_large_steps_is_left_to_blas():
    def function(steps, weight):
        state = torch.zeros_like(steps[0])
        for step in steps:
            state = torch.tanh(step + state @ weight)
        return state

    assert_left(function, (torch.randn(20, 32, 128), torch.randn(128, 128) / 30), "as fast in eager")


def test_the_listing_of_a_loop_that_stops_runs():
    def first_large(x):
        def find(row):
            for item in row:
                if item[0] > 0.5:
                    return item * 2
            return row[0] * 3

        return torch.stack([find(row) for row in x])

    x = arguments()[0]
    exec(jagfuse.explain(first_large, x).stages[0].code, listing := {})
    assert_same(listing["forward"](x), (first_large(x),))
