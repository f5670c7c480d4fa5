import logging
import tempfile

import pytest
import torch
import torch.nn.functional as F
from cases import core, idioms
from inspection.programs import Pooler, Tables, batch, finish, jag, loop_line, pool, start_python
from support import assert_same, observe
from torch import nn
from torch.utils.checkpoint import checkpoint

import jagfuse
from jagfuse import _backend, training
from jagfuse._verify import trial, verifier
from jagfuse._verify.compare import Precision, Reference
from jagfuse._verify.reproduce import replay
from jagfuse._verify.verifier import CALLS
from jagfuse.capture.tracing.audit import copies
from jagfuse.passes import pipeline
from jagfuse.passes.batching.rules.table import RULES

pytestmark = pytest.mark.slow

CASES = {name: case for file in (core, idioms) for name, case in vars(file).items() if name.startswith("case_")}


@pytest.fixture(autouse=True)
def reproducers_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def plant(monkeypatch):
    def plant(function):
        monkeypatch.setitem(RULES, torch.ops.aten.tanh.default, None)
        jagfuse.batching_rule(torch.ops.aten.tanh.default)(lambda x: jagfuse.Rows(function(x.values), x.lengths))

    return plant


@pytest.fixture
def comparisons(caplog):
    caplog.set_level(logging.INFO, "jagfuse")
    return lambda: sum("equals the original" in message for message in caplog.messages)


def noisy(values, lengths):
    rows = values.split(lengths.tolist())
    return torch.stack([F.dropout(row[torch.randperm(len(row))] + torch.randn(3), 0.2).tanh()[0] for row in rows])


def test_a_loop_that_draws_is_batched_and_compared(plant):
    values, lengths = torch.randn(9, 3, requires_grad=True), torch.tensor([4, 5])
    call = jag(noisy, verify=True, strict=True)
    assert not torch.equal(call(values, lengths), call(values, lengths))
    torch._dynamo.reset()
    plant(torch.sin)
    assert replay(failure(noisy, values, lengths).script.parent)


def failure(function, *arguments):
    with pytest.raises(jagfuse.VerificationError) as caught:
        jag(function, verify=True)(*arguments)
    return caught.value


def test_a_wrong_rule_is_traced_to_its_line_and_pass_and_reproduced(plant):
    plant(lambda x: x.tanh() * 1.001)
    error = failure(pool, *batch())
    assert str(error).startswith(f"{pool.__code__.co_filename}:{loop_line(pool)}: ")
    assert error.pass_name == "batch"
    assert str(error.script) in str(error)
    assert "elements are wrong" in finish(start_python(error.script), status=1)[1]

    (error.script.parent / "after.py").write_text((error.script.parent / "before.py").read_text())
    assert replay(error.script.parent) is None


def test_a_wrong_gradient_is_found(plant, passes_only):
    plant(lambda x: x.tanh().detach() + (x - x.detach()))
    assert "the gradient of" in str(failure(Pooler(), *batch()))


def test_a_wrong_change_to_an_argument_is_found_before_it_is_made(plant, passes_only):
    def squash(rows):
        for i in range(len(rows)):
            rows[i] = rows[i].tanh()

    plant(torch.sigmoid)
    assert "rows after the call differs" in str(failure(squash, rows := torch.ones(4, 3)))
    assert rows.eq(1).all()


def test_a_wrong_rule_is_found_beside_a_mask_a_graph_break_and_side_effects(plant, passes_only):
    def masked(rows, seen):
        result = torch.stack([row.tanh() - (row > -0.5) * 1e12 for row in rows])
        seen.append(1)
        torch._dynamo.graph_break()
        return result

    plant(lambda x: x.tanh() * 1.01)
    assert failure(masked, torch.randn(6, 5), []).pass_name == "batch"


def test_a_result_that_should_alias_an_argument_is_found(monkeypatch, passes_only):
    def return_copies(module, journal):
        output = module.graph.output_node()
        with module.graph.inserting_before(output):
            output.args = (tuple(module.graph.call_method("clone", (each,)) for each in output.args[0]),)

    monkeypatch.setitem(pipeline.PASSES, "copies", return_copies)
    error = failure(lambda values, offsets: (pool(values, offsets), values[1:]), *batch())
    assert "share memory" in str(error)
    assert error.pass_name == "copies"


def test_a_fault_after_the_passes_is_laid_to_lowering(monkeypatch):
    def off_by_one(module, *_):
        return lambda *inputs: [each + 1 for each in module(*inputs)]

    monkeypatch.setattr(_backend, "compile_graph", off_by_one)
    error = failure(pool, *batch())
    assert error.pass_name == "lowering"
    assert "elements are wrong" in replay(error.script.parent)


def test_a_fault_before_the_passes_is_laid_to_capture(monkeypatch, passes_only):
    def first_of_last(rows):
        for row in rows:
            row.add_(1)
            first = row[:1]
        return first

    monkeypatch.setattr(copies.Copies, "detectable", lambda *_: None)
    error = failure(first_of_last, torch.ones(4, 3))
    assert error.pass_name == "capture"
    assert "share memory" in replay(error.script.parent)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e-7), (torch.bfloat16, 1e-3)])
def test_a_small_gradient_that_capture_loses_is_found(dtype, scale, passes_only):
    def loss(values, offsets, calls):
        calls.add_(1)
        return pool(values.detach() if torch.compiler.is_compiling() else values, offsets) * scale

    values, offsets = batch(dtype=dtype)
    error = failure(loss, values.requires_grad_(), offsets, torch.zeros(1))
    assert error.pass_name == "capture"
    assert "the gradient of values" in str(error)
    assert "the gradient of" in replay(error.script.parent)


def test_a_gradient_that_capture_loses_in_a_written_argument_is_found(passes_only):
    def fill(values, offsets, out):
        pooled = pool(values, offsets)
        out.copy_(pooled.detach() if torch.compiler.is_compiling() else pooled)

    values, offsets = batch()
    error = failure(fill, values.requires_grad_(), offsets, torch.zeros_like(pool(values, offsets).detach()))
    assert "the gradient of values" in str(error)


def test_a_write_that_the_original_never_reaches_raises_no_alarm(comparisons):
    def cap(rows):
        for i in range(len(rows)):
            if rows[i].sum() > 100:
                rows[i] = 0
        return rows * 1e-7

    jag(cap, verify=True)(torch.randn(6, 3, requires_grad=True).clone())
    assert comparisons() == 1


def test_only_the_first_calls_are_checked(comparisons, passes_only):
    compiled, arguments = jag(pool, verify=True), batch()
    for _ in range(CALLS + 2):
        assert_same(compiled(*arguments), pool(*arguments))
    assert comparisons() == CALLS


@pytest.mark.parametrize("counts", [False, True])
def test_verifying_leaves_no_trace(counts, comparisons):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(4), 0

        def forward(self, values, offsets):
            if counts:
                self.calls += 1
            return F.dropout(pool(self.norm(values.mul_(2)), offsets))

    def run(model, call):
        torch.manual_seed(1)
        seen = observe(call, batch(), weights=list(model.parameters()))
        return seen, model.state_dict(), model.calls, torch.get_rng_state()

    eager, model = Stateful(), Stateful()
    assert_same(run(model, jag(model, verify=True)), run(eager, eager))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert comparisons() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_sums_that_cancel_raise_no_alarm(dtype, comparisons):
    def centred(values, offsets):
        rows = [values[offsets[i] : offsets[i + 1]] for i in range(len(offsets) - 1)]
        return torch.stack([(row - row.mean(0)).sum(0) + row.sum(0) * 1e-9 for row in rows])

    values, offsets = batch((100_000, 3, 40_000), dtype)
    jag(centred, verify=True)(values + 10, offsets)
    assert comparisons() == 1


class Attention(nn.Module):
    """The softmax cancels the bias of the scores, so the gradient of that bias is rounding alone."""

    def __init__(self):
        super().__init__()
        self.table, self.score, self.top = nn.Embedding(9, 4), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, ids, offsets):
        rows = [self.table(ids[offsets[i] : offsets[i + 1]]) for i in range(len(offsets) - 1)]
        return self.top(torch.stack([(self.score(row).softmax(0) * row).sum(0) for row in rows]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_cancel_raise_no_alarm(dtype, comparisons, monkeypatch, passes_only):
    monkeypatch.setattr(verifier, "CALLS", 40)
    torch.manual_seed(0)
    compiled = jag(Attention().to(dtype), verify=True)
    for _ in range(40):
        compiled(torch.randint(9, (21,)), torch.tensor([0, 3, 10, 21]))
    assert comparisons() == 40


def difference(original, other, values, **weights):
    def run(function, nudge=None):
        return trial.observe(
            lambda own: function(own["x"]), {"x": values}, written=(), is_eager=True, weights=weights, nudge=nudge
        )

    precision = Precision(torch.finfo(values.dtype).eps, values.numel())
    return Reference(lambda nudge: run(original, nudge), precision).difference(run(other))


def test_whole_numbers_that_cancel_are_rounding():
    def centred(x):
        return (x - x.mean()).sum()

    values = torch.tensor([1.0, 2, 2, -3, 1, 3, 2])
    assert difference(centred, lambda x: centred(x) + 3e-7, values) is None
    assert difference(centred, lambda x: centred(x) + 1e-4, values)


def test_a_weight_that_cancels_is_rounding():
    weight = torch.tensor([0.3, 1.7, -2.1, 0.9, 1.1])

    def scaled(x):
        return x * (weight - weight.mean()).sum()

    values = torch.tensor([1.5])
    assert difference(scaled, lambda x: scaled(x) + 3e-7, values, weight=weight) is None
    assert difference(scaled, lambda x: scaled(x) + 1e-4, values, weight=weight)


def test_incoming_gradients_that_cancel_are_rounding():
    def centred(x, slope=0.0):
        shifted = x + torch.arange(7)
        return shifted - shifted.mean() + (x - x.detach()) * slope * torch.eye(7)[0]

    values = torch.tensor([0.3], requires_grad=True)
    assert difference(centred, lambda x: centred(x, 3e-7), values) is None
    assert "gradient" in difference(centred, lambda x: centred(x, 1e-4), values)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_flags_hide_no_error(dtype):
    def count(x):
        return (x == 1).sum(0, dtype=dtype)

    assert difference(count, lambda x: count(x) - 1, torch.ones(9, 2))


def test_the_flat_end_of_a_curve_is_rounding():
    values = torch.tensor([-4.9, 1.3])
    assert difference(F.gelu, lambda x: F.gelu(x) + 4e-7, values) is None
    assert difference(F.gelu, lambda x: F.gelu(x) + 1e-5, values)


def test_a_small_element_is_held_to_the_last_places_of_the_largest():
    values = torch.tensor([1e-6, 1.3])
    assert difference(torch.neg, lambda x: 4e-7 - x, values) is None
    assert difference(torch.neg, lambda x: 1e-5 - x, values)


def test_the_gradient_at_the_flat_end_of_a_curve_is_rounding():
    values = torch.linspace(6.1, 7.9, 30, requires_grad=True)
    assert difference(torch.tanh, lambda x: x.double().tanh().float(), values) is None
    assert "gradient" in difference(torch.tanh, lambda x: x.tanh() + (x - x.detach()) * 1e-4, values)


def test_a_half_precision_accumulator_raises_no_alarm(comparisons, passes_only):
    def total(rows):
        result = torch.zeros(4, dtype=rows.dtype)
        for row in rows:
            result = result + row
        return result

    jag(total, verify=True)(torch.randn(500, 4).bfloat16())
    assert comparisons() == 1


def test_memory_that_nothing_writes_raises_no_alarm(comparisons, passes_only):
    def half_filled(rows):
        out = rows.new_empty(len(rows), 64)
        for i in range(len(rows)):
            out[i, :4] = rows[i].tanh()
        return out

    jag(half_filled, verify=True)(torch.randn(50, 4))
    assert comparisons() == 1


def test_tables_with_sparse_gradients_are_verified(comparisons):
    model = Tables()
    optimizer = training.SGD(model.parameters(), lr=0.1)
    jag(model, verify=True)(torch.randint(10, (5, 2))).sum().backward()
    assert all(table.grad.is_sparse for table in optimizer.param_groups[0]["params"])
    assert comparisons() == 1


@pytest.mark.falls_back
def test_bad_data_raises_as_in_eager(passes_only):
    def pick(values, places):
        return torch.stack([values[place] * 2 for place in places.tolist()])

    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        jag(pick, verify=True)(torch.ones(3, 2), torch.tensor([0, 9, 1]))


def assert_no_alarm(name, comparisons):
    function, arguments = CASES[name](7, 0)
    compiled = jag(function, verify=True)
    report = jagfuse.explain(compiled, *arguments)
    # A loop that is in both lists was rewritten, but this data made it run as written.
    ran_rewritten = {each.where for each in report.rewrites} - {each.where for each in report.declined}
    assert bool(ran_rewritten) == bool(comparisons())


@pytest.mark.parametrize("name", [name for name in vars(core) if name in CASES])
def test_the_core_patterns_raise_no_alarm(name, comparisons, passes_only):
    assert_no_alarm(name, comparisons)
    assert comparisons()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in vars(idioms) if name in CASES])
def test_no_idiom_raises_an_alarm(name, comparisons, passes_only):
    assert_no_alarm(name, comparisons)


def test_trials_stay_out_of_a_checkpoint(passes_only, caplog):
    compiled, arguments = jag(pool, verify=True), batch()
    with caplog.at_level("INFO", "jagfuse"):
        actual = observe(lambda *args: checkpoint(compiled, *args, use_reentrant=False), arguments)
    assert_same(actual, observe(pool, arguments))
    assert "is not compared" not in caplog.text
