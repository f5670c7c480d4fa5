"""Graphs of jagged ops, fused and rendered for each target, against the reference ops."""

import pytest
import torch
from support import assert_compiles_for_gpus, assert_same, observe, ragged
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from jagfuse.ir.jagged import ops
from jagfuse.ir.options import Options
from jagfuse.kernels import watch
from jagfuse.kernels.row_kernel import RowKernel
from jagfuse.lowering.fuse import fuse_rows


def spread(per_row, lengths, items):
    return ops.broadcast(per_row, lengths, items.shape[0])


def scale_and_shift(values, lengths, per_row):
    return values * spread(per_row, lengths, values) + spread(per_row.exp(), lengths, values)


def mean(values, lengths, per_row):
    return ops.reduce(values, lengths, "sum") / lengths.clamp(min=1)[:, None] + per_row


def extremes(values, lengths, per_row):
    steps = (values * 2).round()  # makes ties
    found = [ops.reduce(values - values.detach() + steps.detach(), lengths, kind) for kind in ("amax", "max", "min")]
    return torch.cat([each.clamp(-9, 9) for each in found], 1)


def attention(values, lengths, per_row):
    total = ops.total(lengths)
    place = ops.broadcast(ops.starts(lengths), lengths, total) + ops.positions(lengths, total)
    items = ops.take(values, [ops.take((torch.arange(len(values), device=values.device) // 2), [place])])
    score = (items * spread(per_row, lengths, items)).sum(1).tanh()
    weight = (score - spread(ops.reduce(score.detach(), lengths, "amax"), lengths, items)).exp()
    weight = weight / spread(ops.reduce(weight, lengths, "sum"), lengths, items)
    return ops.reduce(weight[:, None] * items, lengths, "sum")


def running_sum(values, lengths, per_row):
    return ops.scan(values * spread(per_row, lengths, values), lengths)


def padded(values, lengths, per_row):
    rows = spread(torch.arange(len(lengths), device=values.device), lengths, values)
    grid = values.new_full((len(lengths), 64, values.shape[1]), -1.0)
    return ops.put(grid, [rows, ops.positions(lengths, len(values))], values * spread(per_row, lengths, values), False)


def pairs(values, lengths, per_row):
    """For each item, a sum over the items of its row: two levels of rows in one kernel."""
    inner = spread(lengths, lengths, values)
    total = ops.total(inner)
    first = ops.broadcast(spread(ops.starts(lengths), lengths, values), inner, total)
    others = ops.take(values, [first + ops.positions(inner, total)])
    weight = (ops.broadcast(values, inner, total) * others).mean(1, keepdim=True).sigmoid()
    return ops.reduce(ops.reduce(weight * others, inner, "sum"), lengths, "sum") * per_row


GRAPHS = [scale_and_shift, mean, extremes, attention, running_sum, padded, pairs]


def arguments(device, lengths=(3, 0, 40, 1, 7), width=6, dtype=torch.float32):
    values, lengths, _ = ragged(lengths, width, dtype=dtype, device=device)
    return values, lengths, torch.randn(len(lengths), width, device=device).to(dtype)


def compile_for(target, graph, **settings):
    return torch.compile(graph, backend="jagfuse", fullgraph=True, options={"target": target}, **settings)


@pytest.mark.parametrize("graph", GRAPHS)
def test_kernels_equal_the_reference_ops(graph, target, device):
    args = arguments(device)
    with watch.launches() as kernels:
        actual = observe(compile_for(target, graph), args)
    assert_same(actual, observe(graph, args))
    assert {kernel.target for kernel in kernels} == {target}
    assert_compiles_for_gpus(kernels)


@pytest.mark.parametrize("graph", [scale_and_shift, mean, attention])
def test_forward_is_one_kernel_that_reads_no_size_from_data(graph, target, device):
    compiled, args = compile_for(target, graph), arguments(device)
    compiled(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*args)
    assert [event.name for event in profile.events() if event.name.startswith("jagfuse")] == ["jagfuse::launch"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_precisions(dtype, target, device):
    args = arguments(device, dtype=dtype)
    with watch.launches() as kernels:
        actual = observe(compile_for(target, attention), args)
    assert_same(actual, observe(attention, args), dtype)
    assert kernels
    assert_compiles_for_gpus(kernels)


def test_dynamic_and_very_wide_rows(target, device):
    compiled = compile_for(target, attention, dynamic=True)
    for width in (6, 1500):
        values, lengths, per_row = arguments(device, lengths=(2, 0, 5), width=width)
        args = (values, lengths, per_row / width)
        with watch.launches() as kernels:
            assert_same(observe(compiled, args), observe(attention, args))
    assert_compiles_for_gpus(kernels)


def test_strided_inputs(target, device):
    values, lengths, per_row = arguments(device)
    args = (values.T.contiguous().T, lengths.repeat_interleave(2)[::2], per_row[:1].expand_as(per_row))
    with watch.launches() as kernels:
        assert_same(compile_for(target, scale_and_shift)(*args), scale_and_shift(*args))
    assert kernels


def test_nan_wins_a_maximum(target, device):
    def largest(values, lengths):
        return ops.reduce(values, lengths, "amax"), ops.reduce(values[:, 0], lengths, "amin")

    values, lengths, _ = arguments(device)
    values[5] = torch.nan
    assert_same(compile_for(target, largest)(values, lengths), largest(values, lengths))


def test_a_long_sum_stays_accurate():
    def total(values, lengths):
        return ops.reduce(values, lengths, "sum")

    values, lengths = torch.full((2_000_000, 2), 0.1), torch.tensor([1_999_999, 1])
    expected = torch.stack([piece.double().sum(0) for piece in values.split(lengths.tolist())]).float()
    torch.testing.assert_close(compile_for("cpp", total)(values, lengths), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("lengths", [(3, 0, 400, 1, 7), (3, -2, 40, 1, 7), (3, 2**62, 2**62, 1, 7)])
def test_lengths_that_leave_the_tensor_raise(lengths, target, device):
    values, _, per_row = arguments(device)
    compiled = torch.compile(mean, backend="jagfuse", options={"target": target, "check": True})
    with pytest.raises(RuntimeError, match="row lengths"):
        compiled(values, torch.tensor(lengths, device=device), per_row)


@pytest.mark.parametrize(("check", "reports"), [(False, False), (True, True)])
def test_cuda_graph_is_one_launch_that_synchronises_only_on_request(check, reports):
    """Fake CUDA tensors go as far as the launch, with no GPU."""
    with FakeTensorMode(shape_env=ShapeEnv()):
        args = (torch.empty(50, 64, device="cuda"), torch.empty(5, dtype=torch.long, device="cuda"))
        graph = make_fx(lambda values, lengths: ops.reduce(values * values, lengths, "sum"))(*args).graph
    fuse_rows(graph, Options(check=check))
    (launch,) = (node for node in graph.nodes if "jagfuse" in str(node.target))
    kernel = RowKernel.parse(launch.args[0])
    assert (kernel.target, kernel.device, bool(kernel.failures)) == ("triton", "cuda:0", reports)
    assert ("device_assert" in kernel.source) != reports
    assert_compiles_for_gpus([kernel.record()])


def test_no_rows_launch_nothing(target, device):
    values, lengths, per_row = arguments(device)
    assert compile_for(target, mean)(values[:0], lengths[:0], per_row[:0]).shape == (0, 6)
