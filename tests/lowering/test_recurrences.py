"""A loop that carries state is one serial kernel, forward and backward, and equals eager."""

import pytest
import torch
import torch.nn.functional as F
from pretend_gpu import fuse
from state_programs import PROGRAMS, arguments
from support import assert_compiles_for_gpus, assert_left, assert_same, observe, only_our_kernels, ragged, threads
from torch import nn

from jagfuse.capture import records
from jagfuse.kernels import watch
from jagfuse.lowering.fusing import recurrences

pytestmark = pytest.mark.slow

# Each needs another part of the lowering.
SOME = ("two_layers", "viterbi", "branches_on_the_state", "discounted_returns", "greedy_decoding", "updates_a_memory")


@pytest.fixture(autouse=True)
def every_step_has_a_kernel(request, monkeypatch):
    if not request.node.get_closest_marker("falls_back"):
        monkeypatch.setattr(recurrences, "_keep_reference", lambda node, edit, cause: pytest.fail(cause))


def run(function, args, target="cpp", grad=True, weights=(), strict=True):
    """What can be seen of a compiled call, and its serial kernels."""
    compiled = torch.compile(function, backend="jagfuse", options={"target": target, "strict": strict})
    with only_our_kernels(), watch.launches() as kernels:
        seen = observe(compiled, args, grad, weights)
    return seen, [kernel for kernel in kernels if kernel.name.startswith("steps")]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in SOME)) for name in PROGRAMS]
)
def test_a_loop_with_state_runs_on_kernels(name, target, device):
    args, grad = arguments(device=device), name != "knapsack"
    seen, kernels = run(PROGRAMS[name], args, target, grad)
    assert_same(seen, observe(PROGRAMS[name], args, grad))
    assert name not in SOME or {kernel.name for kernel in kernels} == {"steps", "steps_backward"}
    assert_compiles_for_gpus(kernels)


def test_a_layer_steps_many_rows_in_one_product(target, device):
    lstm = nn.LSTM(4, 20).to(device)

    def function(values, lengths):
        return torch.cat([lstm(row)[0] for row in values.split(lengths.tolist())])

    args, weights = ragged([3, 9, 1, 2] * 5 + [4], device=device)[:2], [*lstm.parameters()]
    seen, kernels = run(function, args, target, weights=weights)
    torch.testing.assert_close(seen, observe(function, args, weights=weights), rtol=1e-4, atol=1e-4)
    assert len(kernels) == 2
    assert all({"cpp": "jf::multiply", "triton": "tl.dot"}[target] in kernel.source for kernel in kernels)
    assert_compiles_for_gpus(kernels)


def test_the_kernel_does_not_depend_on_any_length():
    function, lengths = PROGRAMS["plain_rnn"], torch.randint(300, (700,)).tolist()
    sources = []
    for args in (arguments([length // 100 for length in lengths], steps=300), arguments(lengths, steps=300)):
        torch._dynamo.reset()
        with threads(3):
            seen, kernels = run(function, args, grad=False)
        sources.append([kernel.source for kernel in kernels])
    assert_same(seen, observe(function, args, grad=False))
    assert sources[0] == sources[1] != []


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_types_empty_rows_and_strides(dtype, target, device):
    x, *rest = arguments((0, 7, 0, 3, 1), dtype, device)
    args = x.mT.contiguous().mT, *rest
    assert_same(run(PROGRAMS["plain_rnn"], args, target)[0], observe(PROGRAMS["plain_rnn"], args), dtype)


def test_a_new_number_of_rows_compiles_nothing(target, device):
    function = PROGRAMS["from_row_to_row"]
    compiled = torch.compile(function, backend="jagfuse", options={"target": target, "strict": True})
    for count, stance in ((3, "default"), (5, "default"), (40, "fail_on_recompile")):
        args = arguments([2] * count, device=device)
        with torch.compiler.set_stance(stance):
            assert_same(observe(compiled, args, grad=False), observe(function, args, grad=False))


def test_places_past_the_last_step_are_not_checked(target, device):
    def function(scores, table):
        out = []
        for row in scores:
            for t in range(100):
                if row[t] > torch.embedding(table, torch.tensor(t, device=device)).sum():
                    break
            out.append(t)
        return out

    args = torch.eye(5, device=device)[[4, 0, 2]], torch.full((5, 2), 0.25, device=device)
    seen, kernels = run(function, args, target, grad=False)
    assert seen[0] == [4, 0, 2]
    assert kernels


def test_a_nan_stays_in_its_row():
    x, *rest = arguments()
    x[1, 2, 0] = x[0, 5] = torch.nan
    seen, _ = run(PROGRAMS["plain_rnn"], (x, *rest), grad=False)
    assert_same(seen, observe(PROGRAMS["plain_rnn"], (x, *rest), grad=False))
    assert seen[0].isnan().any(1).tolist() == [False, True, False, False, False, False]


def stepping(update):
    def function(values, lengths):
        out = []
        for row in values.split(lengths.tolist()):
            state = row[0]
            for item in row:
                state = update(state) * 0.5 + item
            out.append(state)
        return torch.stack(out)

    return function


UPDATES = {
    "rounding": lambda s: s.round() + s.ceil() + s.trunc() + s.floor() + (s.floor() + 0.5).round() - 4 * s,
    "powers": lambda s: (s.abs() ** 1.5 + 0.9**s + s**5).tanh(),
    "activations": lambda s: F.elu(s * 3) + torch.addcmul(s, s, s.sin(), value=0.1) - torch.lerp(s, s.cos(), 0.3),
    "moves": lambda s: F.pad(s[:-1], (1, 0)) + s.roll(1) * 0.1 + s.cumsum(0) * 0.1 + s[[1, 0, 3, 3]] * 0.1,
    "integers": lambda s: s.sin() * ((s * 9).long() // 4 + (s * 9).long() % 3),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", UPDATES)
def test_a_step_computes_what_other_kernels_leave_to_inductor(name, target, device):
    function, args = stepping(UPDATES[name]), ragged([3, 1, 5], device=device)[:2]
    torch.testing.assert_close(run(function, args, target)[0], observe(function, args), rtol=1e-4, atol=1e-4)


@pytest.mark.falls_back
def test_a_step_with_no_kernel_is_batched_only_where_that_pays():
    function = stepping(torch.atan)
    for lengths, pays in (([3, 2, 4] * 6, True), ([1] * 17 + [40], False)):
        with records.retries() as retries:
            seen, kernels = run(function, args := ragged(lengths)[:2], strict=False)
        assert_same(seen, observe(function, args))
        assert "steps" not in {kernel.name for kernel in kernels}
        assert ["aten.atan" in cause for _, cause in retries] == [True] * (not pays)


@pytest.mark.falls_back
def test_one_sequence_with_no_kernel_is_left():
    def function(x):
        state = x[0]
        for row in x:
            state = torch.atan(state + row)
        return state

    with only_our_kernels():
        assert_left(function, (torch.randn(30, 4),), "no kernel computes aten.atan")


@pytest.mark.parametrize("name", ["plain_rnn", "stops_at_a_token"])
def test_the_graph_for_a_gpu_runs(name):
    fused = fuse(PROGRAMS[name], args := arguments())
    assert "steps" in {kernel.name for kernel in fused.kernels().values()}
    assert_same(fused.run()[0], PROGRAMS[name](*args))
