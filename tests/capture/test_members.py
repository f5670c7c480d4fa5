"""Layers and weights that a loop picks from a model's list."""

import copy

import pytest
import torch
from expert_programs import FORWARDS, Gated, Mixture, arguments, enumerated, indexed
from support import assert_batched, assert_left, assert_same
from torch import nn


@pytest.mark.parametrize("function", FORWARDS, ids=lambda function: function.__name__)
def test_experts_are_batched_and_those_left_idle_get_eagers_gradient(function):
    model = Mixture(function)
    assert_batched(model, arguments(20), arguments(20, (4, 2)), weights=list(model.parameters()))


@pytest.mark.parametrize(
    "change",
    [
        lambda experts: setattr(experts[3], "scale", 3),
        lambda experts: setattr(experts[3], "act", nn.Tanh()),
        lambda experts: experts.__setitem__(3, Gated(8)),
        lambda experts: experts[3].up.weight.requires_grad_(False),
        lambda experts: experts[3].up.register_forward_hook(lambda module, args, result: result + 1),
    ],
    ids=["a setting", "a class", "a shape", "frozen", "a hook"],
)
def test_experts_that_differ_are_left(change):
    model = Mixture(indexed)
    change(model.experts)
    assert_left(model, arguments(20), "not alike")


def test_a_change_to_a_later_expert_is_seen():
    model, args = Mixture(indexed), arguments(20)
    compiled = torch.compile(model, backend="jagfuse")
    compiled(*args)
    for change in (
        lambda each: each.up.weight.data.mul_(2),
        lambda each: setattr(each, "down", copy.deepcopy(each.down)),
    ):
        change(model.experts[3])
        assert_same(compiled(*args), model(*args))
    model.experts[3].scale = 7
    assert_same(compiled(*args), model(*args))


def test_experts_that_share_a_layer():
    model = Mixture(enumerated)
    model.experts[1].up = model.experts[4].up
    for each in model.experts:
        each.down = model.experts[0].down
    assert_batched(model, arguments(20), weights=list(model.parameters()))


def test_a_loop_over_layers_with_a_fixed_mask_is_not_taken_for_experts():
    def function(model, x, kind):
        for layer in model.experts:
            x = x + layer(x[kind == 0]).sum(0)
        return x

    report = assert_left(Mixture(function), arguments(20), "picks its own items", grad=True)
    assert report.stages[0].code.count("linear(") == 15
