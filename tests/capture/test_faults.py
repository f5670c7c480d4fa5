"""A bug in jagfuse raises in tests and under `strict`. For a user it warns, and the code runs as written."""

import pytest
import torch
from support import assert_same, ragged

import jagfuse
from jagfuse.capture.tracing import calls
from jagfuse.ir.errors import BugWarning
from jagfuse.ir.jagged import is_ours
from jagfuse.lowering import inductor
from jagfuse.passes import pipeline


def doubled(x):
    return torch.stack([row.softmax(0) * 2 for row in x])


def broken(*args, **kwargs):
    raise KeyError("a planted bug")


def compile_all_but_our_operators(module, inputs, **settings):
    return broken() if any(is_ours(node.target) for node in module.graph.nodes) else module.forward


@pytest.fixture(params=["tracer", "pass", "compiler"])
def bug(request, monkeypatch):
    if request.param == "tracer":
        monkeypatch.setitem(calls.HANDLERS, "softmax", lambda c, *_: broken() if c.loops else NotImplemented)
    elif request.param == "pass":
        monkeypatch.setitem(pipeline.PASSES, "scalars", broken)
    else:
        monkeypatch.setattr(inductor, "compile_fx", compile_all_but_our_operators)


def test_for_a_user_a_bug_warns_and_is_reported(bug):
    compiled, x = torch.compile(doubled, backend="jagfuse"), torch.randn(5, 3)
    with pytest.warns(BugWarning, match="a planted bug"):
        assert_same(compiled(x), doubled(x))
    assert "a planted bug" in jagfuse.explain(compiled, x).declined[0].reason


def test_in_tests_a_bug_raises(bug):
    with pytest.raises(BugWarning, match="a planted bug"):
        torch.compile(doubled, backend="jagfuse")(torch.randn(5, 3))


def test_under_strict_a_bug_raises_as_itself(bug):
    with pytest.raises(KeyError, match="a planted bug"):
        torch.compile(doubled, backend="jagfuse", options={"strict": True})(torch.randn(5, 3))


def test_a_bug_in_a_pass_spares_a_graph_that_came_without_the_hook(monkeypatch):
    monkeypatch.setitem(pipeline.PASSES, "scalars", broken)
    compiled, x = torch.compile(doubled, backend=lambda *args: jagfuse.backend(*args)), torch.randn(5, 3)
    with pytest.warns(BugWarning, match="a planted bug"):
        assert_same(compiled(x), doubled(x))


def test_a_mistake_of_the_users_is_no_bug():
    def function(values, lengths):
        return torch.stack([row.sum(5) for row in values.split(lengths.tolist())])

    with pytest.raises((IndexError, RuntimeError), match="Dimension out of range"):
        torch.compile(function, backend="jagfuse")(*ragged([2, 3])[:2])


def test_an_operator_whose_size_torch_loses_track_of_is_no_bug():
    def function(x):
        return torch.combinations(x * 2)[:2]

    x = torch.randn(4)
    assert torch.equal(torch.compile(function, backend="jagfuse")(x), function(x))
