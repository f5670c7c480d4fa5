"""Graphs of jagged ops, fused and rendered for each target, against the reference ops."""

import os
import re
import subprocess

import pytest
import torch
from jagged_graphs import GRAPHS, arguments, attention, compile_for, mean, scale_and_shift
from support import assert_compiles_for_gpus, assert_same, observe

from jagfuse.ir.jagged import ops
from jagfuse.kernels import cpp, triton_loader, watch

pytestmark = pytest.mark.slow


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


def test_no_rows_launch_nothing(target, device, monkeypatch):
    monkeypatch.setattr(triton_loader, "launch", None)
    values, lengths, per_row = arguments(device)
    assert compile_for(target, mean)(values[:0], lengths[:0], per_row[:0]).shape == (0, 6)


def machine_code(kernel):
    return subprocess.check_output(["objdump", "--disassemble", cpp.load(kernel.source)._name], text=True)


reads_x86_code = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or "JAGFUSE_CXXFLAGS" in os.environ,
    reason="needs the usual build for x86",
)


@reads_x86_code
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mask_that_multiplies_is_vectorised(dtype):
    def masked(values, lengths, labels):
        return ops.broadcast(values[: len(lengths)], lengths, len(values)) * (labels > 0) * values

    values, lengths, _ = arguments("cpu", width=64, dtype=dtype)
    args = values, lengths, torch.randint(2, values.shape)
    with watch.launches() as kernels:
        assert torch.equal(compile_for("cpp", masked)(*args), masked(*args))
    (kernel,) = kernels
    assert re.search(r"\svmulps.*%[yz]mm", machine_code(kernel))


@reads_x86_code
@pytest.mark.parametrize("flags", ["-mno-avx512f", "-mno-avx"])
def test_narrower_hosts_get_vector_code(flags, monkeypatch):
    monkeypatch.setenv("JAGFUSE_CXXFLAGS", flags)
    args = arguments("cpu", width=48 + 2 * len(flags))  # Another width is another kernel than those that are loaded.
    with watch.launches() as kernels:
        assert_same(compile_for("cpp", attention)(*args), attention(*args))
    (kernel,) = kernels
    code = machine_code(kernel)
    assert re.search(r"\smulps" if flags == "-mno-avx" else r"\svmulps.*%ymm", code)
    assert "%zmm" not in code


@pytest.mark.parametrize(("width", "lengths"), [(40, {"8"}), (64, set())])
def test_a_reduction_takes_the_vectors_that_need_the_fewest_steps(width, lengths):
    args = arguments("cpu", width=width)
    with watch.launches() as kernels:
        assert_same(compile_for("cpp", attention)(*args), attention(*args))
    (kernel,) = kernels
    assert set(re.findall(r"simdlen\((\d+)\)", kernel.source)) == lengths
