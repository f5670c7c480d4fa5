"""The view of a call: one operator and one set of names for every spelling, with its effects and its mode."""

import pytest
import torch
import torch.nn.functional as F
from pass_support import assert_as_eager, learning
from support import without_inductor

from jagfuse.ir.calls import call_of, match
from jagfuse.ir.diagnostics import Journal
from jagfuse.ir.effects import changes_metadata, expose_writes, is_random, written
from jagfuse.ir.modes import is_switch
from jagfuse.passes.pipeline import run_passes

aten = torch.ops.aten


def captured(function, *args, look=lambda module: module, **settings):
    """What `look` makes of Dynamo's graph, while that is being compiled."""
    seen = []

    def backend(module, inputs):
        seen.append(look(module))
        return module.forward

    torch.compile(function, backend=backend, fullgraph=True, **settings)(*args or (torch.ones(3, 3), torch.ones(3, 3)))
    return seen[0]


def last_call(function, ask):
    return captured(function, look=lambda module: ask(module.graph.output_node().prev))


def named(node):
    call = call_of(node)
    return call.op, {name: str(value) for name, value in call.arguments.items()}


@pytest.mark.parametrize(
    "spellings",
    [
        [lambda x, y: x.sum(1), lambda x, y: torch.sum(axis=[1], input=x), lambda x, y: aten.sum(x, [1], False)],
        [lambda x, y: x[:2], lambda x, y: x[0:2, ...], lambda x, y: aten.slice.Tensor(x, end=2)],
        [lambda x, y: x[:, 1], lambda x, y: x[..., 1], lambda x, y: torch.select(x, index=1, dim=1)],
        [lambda x, y: x * y, lambda x, y: torch.mul(other=y, input=x), lambda x, y: x.mul(y)],
        [lambda x, y: F.embedding(y.long(), x), lambda x, y: torch.embedding(x, y.long())],
    ],
)
def test_all_spellings_give_one_call(spellings):
    first, *others = (last_call(spelling, named) for spelling in spellings)
    assert isinstance(first[0], torch._ops.OpOverload)
    assert all(other == first for other in others)


def test_an_argument_that_is_not_listed_must_be_at_its_default():
    def matches(node):
        return match(node, {aten.add: "self other"}) is not None

    assert last_call(lambda x, y: torch.add(x, y, alpha=1), matches)
    assert not last_call(lambda x, y: torch.add(x, y, alpha=2), matches)
    assert not last_call(lambda x, y: torch.add(x, x, out=y), matches)


def test_an_edit_changes_one_slot_of_a_node_that_is_in_two():
    args, kwargs = last_call(lambda x, y: F.linear(x, x), lambda node: call_of(node).edited({"input": "new"}))
    assert ([*map(str, args)], kwargs) == (["new", "l_x_", "None"], {})


@torch.compiler.allow_in_graph
def mystery(x, y):
    return x + y


@pytest.mark.parametrize(
    ("function", "targets", "draws"),
    [
        (lambda x, y: F.normalize(x), [], False),
        (lambda x, y: F.normalize(x, out=y), ["l_y_"], False),
        (lambda x, y: F.hardtanh(y, 0.0, 1.0, True), ["l_y_"], False),
        (lambda x, y: F.embedding(x.long(), y, max_norm=1.0), ["l_y_"], False),
        (lambda x, y: F.batch_norm(x, y[0], y[1]), [], False),
        (
            lambda x, y: torch.batch_norm(x, None, None, y[0], y[1], True, 0.1, 0.1, False),
            ["getitem", "getitem_1"],
            False,
        ),
        (lambda x, y: F.dropout2d(x[None, None]), [], True),
        (lambda x, y: y.cauchy_(), ["l_y_"], True),
        (lambda x, y: mystery(x, y), ["l_x_", "l_y_"], True),
    ],
)
def test_effects_come_from_the_operators_that_run(function, targets, draws):
    assert last_call(function, lambda node: ([*map(str, written(node))], is_random(node))) == (targets, draws)


def test_only_a_change_to_an_existing_tensor_changes_metadata():
    assert last_call(lambda x, y: (x + y).t_(), changes_metadata)
    assert not last_call(lambda x, y: torch.tensor([1, 2]), changes_metadata)


def test_a_node_carries_its_modes():
    def function(x, y):
        with torch.no_grad():
            with torch.autocast("cpu"), torch.enable_grad():
                x = x + 1
            x = x + 2
        with torch.inference_mode():
            y = y + 3
        return x + 4, y

    def modes(module):
        calls = [call_of(node) for node in module.graph.nodes if node.op == "call_function" and not is_switch(node)]
        return [(call.mode.grad, call.mode.inference, bool(call.mode.autocast)) for call in calls]

    expected = [(True, False, True), (False, False, False), (False, True, False), (True, False, False)]
    assert captured(function, look=modes) == expected


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_in_which_nothing_is_found_stays_as_it_was(dynamic):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def state(module):
        env = torch._guards.TracingContext.get().fake_mode.shape_env
        nodes = [(node, node.args, dict(node.meta)) for node in module.graph.nodes]
        return [(node, args, [*map(id, meta.values())]) for node, args, meta in nodes], len(env.guards)

    def states(module):
        before = state(module)
        expose_writes(module)
        run_passes(module, Journal())
        return before, state(module)

    before, after = captured(lambda x: F.normalize(layer(x))[:2], torch.randn(3, 5, 4), look=states, dynamic=dynamic)
    assert before == after


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 0

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def with_a_hook(x, w):
    hidden = F.linear(x, w)
    hidden.register_hook(lambda gradient: gradient.flip(0))
    return hidden[:2]


def with_a_switch_between(x, w):
    hidden = F.linear(x, w)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return hidden[:2]


def made_to_learn_between(x, w):
    frozen = x.detach()
    hidden = F.linear(frozen, w.detach())
    frozen.requires_grad_()
    return hidden[:2]


UNKNOWN = {
    "vmap": lambda x, w: torch.vmap(lambda row: F.linear(row * w, w)[:2])(x),
    "grad": lambda x, w: torch.func.grad(lambda rows: F.linear(rows, w)[:2].square().sum())(x),
    "checkpoint": lambda x, w: torch.utils.checkpoint.checkpoint(F.linear, x, w, use_reentrant=False)[:2],
    "function": lambda x, w: Doubled.apply(F.linear(x, w))[:2],
    "allowed in the graph": lambda x, w: torch.stack([mystery(x[0], w), mystery(x[1], w), mystery(x[2], w)]),
    "numpy": lambda x, w: torch.from_numpy(F.linear(x, w).detach().numpy().cumsum(0))[:2],
    "hook": with_a_hook,
    "switch": with_a_switch_between,
    "requires_grad_": made_to_learn_between,
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_nothing_moves_past_a_call_that_is_not_understood(name):
    with without_inductor():
        assert_as_eager(UNKNOWN[name], lambda: (learning(3, 3), learning(3, 3)), "unpad", rewrites=False)
