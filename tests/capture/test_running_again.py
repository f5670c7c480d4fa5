"""A call that runs again draws what eager draws, and a refusal lasts only as long as its cause."""

import random

import pytest
import torch
import torch.nn.functional as F
from capture_support import is_batched
from support import assert_batched, assert_same, ragged
from torch import nn
from torch._dynamo.utils import counters

import jagfuse
from jagfuse.capture import records
from jagfuse.capture.entry import generators


def centred(values, offsets):
    for i in range(len(offsets) - 1):
        values[offsets[i] : offsets[i + 1]] -= values[offsets[i] : offsets[i + 1]].mean(0)
    return values * 1


GENERATOR = torch.Generator()


@torch.library.custom_op("running_again::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


noise.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        F.dropout,
        noise,
        lambda values: values * random.uniform(1, 2),
        lambda values: torch.rand(9, 3, generator=GENERATOR),
    ],
)
@pytest.mark.falls_back
def test_a_call_that_runs_again_draws_once(draw):
    def make():
        random.seed(0)
        GENERATOR.manual_seed(0)
        return torch.randn(9, 3), torch.tensor([0, 5, 2, 9])

    assert not is_batched(lambda values, offsets: (centred(draw(values), offsets), draw(values)), make)


def test_a_graph_that_draws_nothing_saves_no_generator(monkeypatch):
    monkeypatch.setattr(generators, "saving", None)
    assert is_batched(centred, lambda: ragged([2, 3])[::2])


def _tries(function, bounds):
    """For each call, whether its batched code ran and failed, ran and passed, or was not tried."""
    compiled, found = torch.compile(function, backend="jagfuse"), ""
    for each in bounds:
        with records.retries() as retries:
            compiled(torch.randn(9, 3), torch.tensor(each))
        found += "p" if not retries else "-" if "calls before" in retries[0][1] else "F"
    return found


OVERLAPPING, APART = [0, 5, 2, 9], [0, 2, 5, 9]


@pytest.mark.falls_back
def test_code_that_keeps_failing_is_tried_less_often_until_it_passes():
    assert _tries(centred, [OVERLAPPING] * 12 + [APART] * 9 + [OVERLAPPING] * 2) == "FFFF--F----F--------pFF"


@pytest.mark.falls_back
def test_code_that_draws_or_is_checkpointed_is_always_tried():
    assert _tries(lambda values, offsets: centred(F.dropout(values), offsets), [OVERLAPPING] * 6) == "FFFFFF"
    with torch.autograd.graph.save_on_cpu():
        assert _tries(centred, [OVERLAPPING] * 6) == "FFFFFF"


class Pool(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.dropout, self.log, self.level = effect, nn.Dropout(0.5), None, 0

    def forward(self, values, offsets):
        out = []
        for i in range(len(offsets) - 1):
            row = values[offsets[i] : offsets[i + 1]]
            out.append(self.effect(self, row).sum(0))
        return torch.stack(out)


def prints(model, row):
    if model.training or model.level > 1:
        print(end="")
    return row


def logs(model, row):
    if model.log is not None:
        model.log.append(len(row))
    return row


@pytest.mark.parametrize(
    ("effect", "cause"),
    [
        (prints, lambda model, is_on: model.train(is_on)),
        (prints, lambda model, is_on: setattr(model, "level", 2 * is_on)),
        (logs, lambda model, is_on: setattr(model, "log", [] if is_on else None)),
        (lambda model, row: model.dropout(row), lambda model, is_on: model.train(is_on)),
    ],
)
@torch._inductor.config.patch(fallback_random=True)
def test_a_refusal_ends_with_its_cause(effect, cause):
    model = Pool(effect).eval()
    compiled = torch.compile(model, backend="jagfuse")
    for is_on in (True, False, True, False):
        cause(model, is_on)
        args, results = ragged([2, 0, 3])[::2], []
        for call in (model, compiled):
            torch.manual_seed(0)
            results.append(call(*args))
        assert_same(*results)
        report = jagfuse.explain(compiled, *args)
        assert (bool(report.declined), bool(report.rewrites)) == (is_on, not is_on)


def test_a_refusal_that_lasts_is_not_traced_again_for_other_sizes():
    compiled = torch.compile(Pool(prints), backend="jagfuse")
    compiled(*ragged([2, 3])[::2])
    frames = counters["frames"]["total"]
    for sizes in ([1, 2, 3], [4] * 5, [2] * 9):
        compiled(*ragged(sizes)[::2])
    assert counters["frames"]["total"] == frames


def test_a_step_count_does_not_use_up_the_recompiles():
    model = Pool(lambda model, row: prints(model, row * model.level))
    compiled = torch.compile(model, backend="jagfuse")
    for model.level in range(2, 14):
        compiled(*ragged([2, 3])[::2])
    model.level = 1
    assert jagfuse.explain(compiled.eval(), *ragged([2, 3])[::2]).rewrites


def test_a_refused_loop_still_raises_under_fullgraph():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(Pool(prints), backend="jagfuse", fullgraph=True)(*ragged([2, 3])[::2])


@pytest.mark.parametrize(
    "after",
    [
        lambda total: [0.5, 2.0][total.sum().gt(0).long()],
        lambda total: {0: 0.5, 1: 2.0}[total.sum().gt(0).long().item()],
        lambda total: len("ab" * int(total.abs().max())),
        lambda total: len(range(total.argmax())),
        lambda total: sorted(total.tolist())[0],
        lambda total: len(f"{total.argmax().item()}"),
    ],
)
def test_what_breaks_the_stock_graph_after_a_loop_does_not_raise(after):
    def function(x, lengths):
        totals = torch.stack([x[i, : lengths[i]].sum() for i in range(len(x))])
        return totals * after(totals)

    is_batched(function, lambda: (torch.randn(4, 3), torch.tensor([1, 2, 3, 1])))


def test_a_float_that_the_compiler_specialises_goes_into_the_body(monkeypatch):
    monkeypatch.setattr(jagfuse.lowering.inductor, "compile_fx", torch._inductor.compile_fx.compile_fx)
    table = nn.Embedding(9, 3)

    def function(ids, offsets):
        return torch.stack([table(ids[offsets[i] : offsets[i + 1]]).sum(0) for i in range(len(offsets) - 1)])

    args = torch.randint(9, (7,)), torch.tensor([0, 2, 2, 6, 7])
    assert_batched(function, args, grad=False, dynamic=True, options={"target": "aten"})


@pytest.mark.falls_back
@pytest.mark.parametrize("is_a_view", [False, True])
def test_a_write_before_a_failed_check_counts_once_in_the_gradient(is_a_view):
    def function(values, lengths):
        values.mul_(2)
        out = values.new_zeros(2, 4)
        for row in values.split(lengths.tolist()):
            out[len(row) % 2] = row.sum(0)
        return out

    def gradient(call):
        leaf = torch.ones(6, 4, requires_grad=True)
        values = leaf.clone()
        return torch.autograd.grad(call(values[:] if is_a_view else values, torch.tensor([1, 2, 3])).sum(), leaf)

    with records.retries() as retries:
        assert_same(gradient(torch.compile(function, backend="jagfuse")), gradient(function))
    assert retries
