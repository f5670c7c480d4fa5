import copy
import dataclasses
import json
import logging
import random
import re
import runpy
import sys

import numpy
import pytest
import torch
from inspection.programs import Pooler, Tables, batch, jag, loop_line, pool, recur
from support import assert_same
from torch import nn

import jagfuse
from jagfuse._cli import main


def pool_and_recur(values, offsets):
    return recur(pool(values, offsets))


def test_a_loop_has_its_lines_its_kernel_and_its_calls():
    (entry,) = (report := jagfuse.explain(pool, *batch())).entries
    assert entry.finding.where == (pool.__code__.co_filename, loop_line(pool))
    assert list(entry.source) == [loop_line(pool), loop_line(pool) + 1]
    assert entry.kernels == report.kernels
    assert [kernel.target for kernel in report.kernels] == ["cpp"]
    # Two subscripts and two items for the bounds, then the slice, tanh and sum.
    assert "7 operator calls for each row" in str(report)
    assert "| for i in range(len(offsets) - 1):" in str(report)
    assert f"runs in  {report.kernels[0].name} (cpp)" in str(report)


def test_a_loop_that_is_left_says_why_and_what_to_change(passes_only):
    report = jagfuse.explain(pool_and_recur, *batch())
    (left,) = report.declined
    assert left.line == loop_line(recur)
    assert "`state` changes its type or shape" in left.reason
    assert f"try  {left.hint}" in str(report)
    assert str(report).startswith("jagfuse: 1 rewritten, 1 left as written")


def test_each_loop_names_its_own_kernel():
    def two(values, offsets, other):
        return pool(values, offsets), torch.stack([other[: n + 1].amax(0) for n in offsets[2:].tolist()])

    first, second = jagfuse.explain(two, *batch(), torch.randn(20, 3)).entries
    assert len(first.kernels) == len(second.kernels) == 1
    # Only amax has to check that a row is not empty.
    assert ["require" in entry.kernels[0].name for entry in (first, second)] == [False, True]


def test_a_table_group_counts_its_lookups():
    (entry,) = jagfuse.explain(Tables(), torch.randint(10, (5, 2))).entries
    assert (entry.finding.change.before, entry.finding.change.after) == (4, 1)
    assert [kernel.name for kernel in entry.kernels] == ["lookup_tables"]


def test_the_report_is_the_same_on_a_hit_in_either_cache():
    model = Pooler().requires_grad_(False)
    counters, compiled, arguments = torch._dynamo.utils.counters, jag(model), batch()
    first = jagfuse.explain(compiled, *arguments)
    with torch.compiler.set_stance("fail_on_recompile"):
        in_memory = jagfuse.explain(compiled, *arguments)
    torch._dynamo.reset()
    hits = counters["inductor"]["fxgraph_cache_hit"]
    on_disk = jagfuse.explain(jag(model), *arguments)
    assert counters["inductor"]["fxgraph_cache_hit"] > hits
    assert first.entries[0].kernels
    assert first.html() == in_memory.html() == on_disk.html()


def test_explaining_changes_nothing(passes_only):
    seen = []

    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.table, self.calls = nn.BatchNorm1d(4), nn.Embedding(11, 4, max_norm=0.1), 0

        def forward(self, values, offsets, log):
            self.calls += 1
            seen.append(random.random())
            log["ran"] = True
            offsets += 0
            values.mul_(2)
            result = pool(self.norm(values), offsets) + self.table(offsets[1:]) + torch.rand(4)
            result.sum().backward()
            return result

    model, (values, offsets), log = Busy(), batch(), {}
    before = copy.deepcopy((model.state_dict(), values, offsets, torch.get_rng_state()))
    python_state, version = random.getstate(), values._version
    assert jagfuse.explain(model, values, offsets, log).rewrites
    torch.testing.assert_close((model.state_dict(), values, offsets, torch.get_rng_state()), before, rtol=0, atol=0)
    assert (model.calls, seen, log, random.getstate(), values._version) == (0, [], {}, python_state, version)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_explaining_a_training_step_does_not_advance_it(passes_only):
    class Counting(Pooler):
        steps = 0

    model = Counting()
    optimizer = torch.optim.Adam(model.parameters())
    parts = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu")

    def step(model, optimizer, schedule, scaler):
        scaler.scale(model(*batch()).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        type(model).steps += 1

    before = repr([part.state_dict() for part in parts])
    jagfuse.explain(torch.compiler.disable(step), *parts)
    assert (repr([part.state_dict() for part in parts]), Counting.steps) == (before, 0)


def test_explaining_leaves_a_lazy_module_lazy(passes_only):
    model, untouched = (nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()) for _ in range(2))
    jagfuse.explain(model, torch.randn(5, 4))
    assert repr(model) == repr(untouched)
    results = []
    for each in (model, untouched):
        torch.manual_seed(1)
        results.append(each(torch.ones(5, 2).cumsum(0)))
    assert torch.equal(*results)


def test_explaining_restores_arrays_slots_and_shapes(passes_only):
    @dataclasses.dataclass(slots=True)
    class State:
        counts: numpy.ndarray
        generator: numpy.random.Generator
        weight: nn.Parameter
        calls: int = 0

    def busy(state, values, offsets):
        state.calls += 1
        state.counts += state.generator.random()
        state.weight.data = torch.zeros(7)
        result = pool(values, offsets)
        offsets.unsqueeze_(0)
        return result

    state, arguments = State(numpy.ones(2), numpy.random.default_rng(0), nn.Parameter(torch.ones(2))), batch()
    assert jagfuse.explain(busy, state, *arguments).rewrites
    assert (state.calls, state.counts.tolist(), state.weight.tolist(), arguments[1].dim()) == (0, [1, 1], [1, 1], 1)
    assert state.generator.random() == numpy.random.default_rng(0).random()


def test_another_backend_is_pointed_out():
    assert "nothing was compiled by jagfuse" in str(jagfuse.explain(torch.compile(abs, backend="eager"), torch.ones(1)))


@pytest.mark.slow
def test_kernels_for_other_sizes_count_as_versions():
    compiled = jag(pool)
    report = jagfuse.explain(
        torch.compiler.disable(lambda: [compiled(*batch([2] * n)) for n in (4, 5)], recursive=False)
    )
    assert re.search(r"with 1 fused kernel\n +runs in +\w+ \(cpp, 2 versions\)", str(report)), report


def test_a_failing_call_is_undone_too(passes_only):
    def fails(values):
        values.zero_()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        jagfuse.explain(fails, values := torch.ones(2))
    assert values.tolist() == [1, 1]


def test_every_saved_stage_runs_and_equals_eager(tmp_path):
    values, offsets = batch()
    report = jagfuse.explain(pool, values, offsets)
    assert report.save(tmp_path) == tmp_path / "index.html"
    stages = sorted(tmp_path.glob("graph0_*.py"))
    assert [path.stem.split("_")[2] for path in stages] == [stage.name for stage in report.stages]
    assert "for each in range(4):" in stages[0].read_text()
    assert "torch.ops.jagfuse.reduce" in stages[-1].read_text()
    for path in stages:
        (result,) = runpy.run_path(path)["forward"](l_values_=values, l_offsets_=offsets)
        assert_same(result, pool(values, offsets))
    assert [path.read_text() for path in tmp_path.glob("kernel*.cpp")] == [report.kernels[0].source]


def test_saving_again_removes_the_old_report_and_nothing_else(tmp_path):
    (tmp_path / "notes.py").touch()
    jagfuse.explain(pool, *batch()).save(tmp_path)
    jagfuse.explain(lambda: None).save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"index.html", "notes.py", "report.txt"}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_100"])
def test_cuda_output_needs_no_gpu(architecture, tmp_path):
    tables = Tables()
    report = jagfuse.explain(lambda ids, *rows: (tables(ids), pool(*rows)), torch.randint(10, (5, 2)), *batch())
    report = report.for_cuda(architecture)
    assert sorted(kernel.name for kernel in report.cuda) == sorted(kernel.name for kernel in report.kernels)
    assert len(report.cuda) == 2
    for kernel in report.cuda:
        assert "@triton.jit" in kernel.source
        assert f".target {architecture}" in kernel.ptx
        assert 8 <= kernel.registers <= 255
        assert f"{kernel.registers} registers, {kernel.spilled_bytes} bytes spilled" in str(report)
    report.save(tmp_path)
    assert len(list(tmp_path.glob("*.ptx"))) == 2


def test_cuda_output_covers_a_training_step(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (script := tmp_path / "train.py").write_text(
        "import torch, jagfuse.training\n"
        "from inspection.programs import Tables\n"
        "optimizer = jagfuse.training.SGD((model := Tables()).parameters(), lr=0.1)\n"
        "torch.compile(model, backend='jagfuse')(torch.randint(10, (5, 2))).sum().backward()\n"
        "optimizer.step()\n"
    )
    assert main(["explain", "--cuda", "sm_80", str(script)]) == 0
    output = capsys.readouterr().out
    assert "runs in  lookup_tables (cpp), table_gradients (cpp)\n" in output
    names = re.findall(r"on CUDA +(\w+) for sm_80: \d+ registers, 0 bytes", output)
    assert names == ["lookup_tables", "list_shares", "sum_shares", "check_rows", "update_tables"]


def test_each_table_group_lists_its_own_kernel():
    first, second = Tables(), [nn.EmbeddingBag(2, 4) for _ in range(2)]

    def dependent(ids):
        signs = (first(ids) > 0).long()
        return torch.cat([bag(signs) for bag in second], 1)

    one, other = jagfuse.explain(dependent, torch.randint(10, (5, 2))).entries
    assert len(one.kernels) == len(other.kernels) == 1
    assert one.kernels != other.kernels


def test_bad_requests_name_their_cause():
    with pytest.raises(ValueError, match=r"'h100'.*sm_90"):
        jagfuse.explain(lambda: None).for_cuda("h100")
    with pytest.raises(TypeError, match="a function or a module"):
        jagfuse.explain(torch.ones(1))


def test_findings_reach_logging_and_torch_trace(passes_only, caplog, monkeypatch):
    artifacts = {}

    class Trace(logging.Handler):
        def emit(self, record):
            artifacts[record.metadata.get("artifact", {}).get("name")] = record.payload

    monkeypatch.setattr(torch._logging._internal.trace_log, "handlers", [Trace()])
    with caplog.at_level(logging.INFO, "jagfuse"):
        report = jagfuse.explain(pool_and_recur, *batch())
    logged = [record.finding for record in caplog.records if hasattr(record, "finding")]
    assert logged == report.rewrites + report.declined
    traced = [(row["verdict"], row["line"]) for row in json.loads(artifacts["jagfuse_findings"])]
    assert traced == [("rewritten", loop_line(pool)), ("left", loop_line(recur))]
    assert artifacts["jagfuse_graph_batch"] == report.stages[-1].code


def test_a_check_on_the_line_of_a_loop_is_not_counted_for_it():
    def function(values, lengths):
        return torch.stack([row.relu() for row in values.split(lengths.tolist())])

    (finding,) = jagfuse.explain(function, torch.ones(4, 2), torch.tensor([2, 2])).rewrites
    assert finding.change.before >= 2
