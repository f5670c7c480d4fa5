"""Long rows shared among threads and programs, Triton's other schedules, and results written past the caches."""

import pytest
import torch
from jagged_graphs import arguments, attention, compile_for, extremes, mean, padded, pairs, scale_and_shift
from support import assert_batched, assert_compiles_for_gpus, assert_same, observe, only_our_kernels, ragged, threads

from jagfuse.ir.jagged import ops
from jagfuse.kernels import row_launchers, triton_loader, watch
from jagfuse.lowering.scheduling import blocks, long_rows

pytestmark = pytest.mark.slow

FEW_LONG, MANY_LONG = (3, 0, 9001, 1, 4500), (4200, 2, *[4100] * 12)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("graph", [scale_and_shift, extremes, attention])
def test_threads_share_long_rows(graph):
    compiled = compile_for("cpp", graph, dynamic=False)
    args = arguments("cpu", FEW_LONG, 64)
    expected = observe(graph, args)
    for count in (2, 3):
        with threads(count), watch.launches() as kernels:
            assert_near(observe(compiled, args), expected)
    assert "for_rows<run_row, true>" in next(iter(kernels)).source


def test_many_long_rows_go_to_one_thread_each():
    args, compiled = arguments("cpu", MANY_LONG, 64), compile_for("cpp", mean)
    with threads(1):
        alone = compiled(*args)
    with threads(2):
        assert torch.equal(compiled(*args), alone)
    assert_same(alone, mean(*args))


def pooled(table, ids, lengths):
    return ops.reduce(ops.take(table, [ids]), lengths, "sum")


@pytest.mark.parametrize("place", [10, 9000])
def test_a_bad_index_in_a_shared_row_raises_and_strands_no_thread(place):
    args = torch.randn(50, 64), torch.randint(50, (sum(FEW_LONG),)), torch.tensor(FEW_LONG)
    compiled = compile_for("cpp", pooled)
    with threads(3):
        assert_near(compiled(*args), pooled(*args))
        args[1][place] = 2**40
        with pytest.raises(IndexError):
            compiled(*args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_result_is_streamed(dtype):
    args = arguments("cpu", (100,) * 700, 64, dtype)
    with threads(2), watch.launches() as kernels:
        assert_same(compile_for("cpp", scale_and_shift)(*args), scale_and_shift(*args), dtype)
    assert "write_lines" in next(iter(kernels)).source


@pytest.fixture
def schedule(monkeypatch):
    """Forces the schedule that its argument picks from a kernel's list, and gives those that were launched."""
    launched, launch = [], row_launchers.TritonLauncher._launch
    if triton_loader.interpreting():  # Full-sized grids would take minutes.
        monkeypatch.setattr(blocks, "LONG_ROW_ELEMENTS", 64 * 16)
        for module in (long_rows, row_launchers):
            monkeypatch.setattr(module, "PARTS", 2)
            monkeypatch.setattr(module, "QUEUED_ROWS", 2)

    def force(pick):
        def forced(self, _, *args):
            launched.append(pick(self._kernel.schedules))
            launch(self, self._kernel.schedules.index(launched[-1]), *args)

        monkeypatch.setattr(row_launchers.TritonLauncher, "_launch", forced)
        return launched

    with torch._inductor.config.patch(fx_graph_cache=False):
        yield force


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton"])
@pytest.mark.parametrize("graph", [scale_and_shift, extremes, attention, padded])
def test_programs_share_long_rows_and_those_past_the_queue_still_run(graph, target, device, schedule):
    launched = schedule(lambda schedules: schedules[-1])
    lengths = (3, 0, 50, 17, 1, 33) if device == "cpu" or graph is padded else (3, 0, 50_000, *[1100] * 40)
    args = arguments(device, lengths, 64)
    assert_near(observe(compile_for(target, graph), args), observe(graph, args))
    assert launched[0].phases


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton"])
@pytest.mark.parametrize(("graph", "way"), [(attention, 1), (attention, 2), (attention, 3), (pairs, 0)])
def test_other_blocks_give_the_same_result(graph, way, target, device, schedule):
    launched = schedule(lambda schedules: schedules[way])
    args = arguments(device, (3, 0, 70 if graph is attention else 9, 1))
    assert_same(compile_for(target, graph)(*args), graph(*args))
    assert len(launched) == 1


def running_score(values, lengths, query):
    return torch.cat([(row @ query[i]).cumsum(0) for i, row in enumerate(values.split(lengths.tolist()))])


def scaled_unless_empty(values, lengths, query):
    rows = enumerate(values.split(lengths.tolist()))
    return torch.cat([row * query[i] / row.abs().amax() for i, row in rows if len(row)])


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton"])
@pytest.mark.parametrize("loop", [running_score, scaled_unless_empty])
def test_programs_take_turns_at_a_few_rows_but_not_at_a_scan(loop, target, device):
    args = *ragged([70, 0], 16, device=device)[:2], torch.randn(2, 16, device=device)
    with only_our_kernels():
        kernels = assert_batched(loop, args, options={"target": target}).kernels
    assert any("part * " in each.source for each in kernels) == (loop is scaled_unless_empty)
    assert_compiles_for_gpus(kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton"])
@pytest.mark.parametrize(("graph", "width"), [(mean, 24), (scale_and_shift, 1024)], ids=["narrow", "wide"])
def test_another_schedule_stands_in_for_one_that_does_not_compile(graph, width, target, device, monkeypatch):
    tried, launch = [], triton_loader.launch

    def with_one_warp_only(kernel, *args):
        tried.append(dict(kernel.options)["num_warps"])
        if tried[-1] > 1:
            raise triton_loader.CannotCompile("out of shared memory")
        launch(kernel, *args)

    monkeypatch.setattr(triton_loader, "launch", with_one_warp_only)
    compiled, args = compile_for(target, graph, dynamic=False), arguments(device, (3, 0, 9), width)
    assert_same(compiled(*args), graph(*args))
    assert tried[0] > 1
    tried.clear()
    assert_same(compiled(*args), graph(*args))
    assert tried == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton"])
def test_rows_that_share_a_tile_keep_their_nan_and_their_faults_apart(target, device, schedule):
    launched = schedule(lambda schedules: schedules[1])
    table, ids, lengths = torch.randn(9, 8, device=device), torch.arange(9, device=device), torch.tensor([2, 3, 4])
    table[3], args = torch.nan, (table, ids, lengths.to(device))
    compiled = torch.compile(pooled, backend="jagfuse", options={"target": target, "check": True})
    assert_same(compiled(*args), pooled(*args))
    assert launched[0].rows_per_program >= 3
    ids[4] = 2**40
    with pytest.raises(IndexError):
        compiled(*args)
