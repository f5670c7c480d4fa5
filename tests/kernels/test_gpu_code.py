"""What can be known of the CUDA kernels without a GPU: the compiled code, and the launches in a traced graph."""

import collections
import functools
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import ARCHITECTURES, ragged
from torch import fx
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from jagfuse.ir.options import Options
from jagfuse.ir.tables import Feature, Plan, Result, Table
from jagfuse.kernels import launches, triton_loader
from jagfuse.kernels.row_kernel import RowKernel
from jagfuse.kernels.tables.bucket import Blocks, Bucketer
from jagfuse.kernels.tables.on_triton import TritonLauncher, schedules_for
from jagfuse.kernels.tables.records import Format, Rule
from jagfuse.kernels.tables.step import triton_step_kernels
from jagfuse.lowering import inductor
from jagfuse.lowering.fusing import fuse_rows

pytestmark = pytest.mark.slow

VECTOR_LOAD = re.compile(r"ld\.global\S*\.(v4\.[bf]32|v2\.[bf]64)")


def counts_a_flag_that_changes(ptx):
    """Whether a flag with two definitions is added to a number. ptxas 12.8 may add its later value."""
    definitions = collections.Counter(re.findall(r"^\s*(?:setp|and|or|xor|not|mov)\.\S+\s+(%p\d+)", ptx, re.MULTILINE))
    numbers = re.findall(r"selp\.\w+\s+(%\w+), -?[01], -?[01], (%p\d+)", ptx)
    return any(definitions[flag] > 1 and re.search(rf"(add|sub)\.s\d+\s.*, {each}[,;]", ptx) for each, flag in numbers)


def sound_ptx(kernel, architecture):
    options = dict(kernel.options)
    compiled = triton_loader.compile_for(kernel.source, kernel.name, dict(kernel.signature), architecture, **options)
    assert compiled.usage()[1] == 0, f"{kernel.name} spills"
    assert f"sm_{architecture}" in compiled.asm["ptx"]
    assert not counts_a_flag_that_changes(compiled.asm["ptx"]), kernel.name
    return compiled.asm["ptx"]


def table_ptx(kernel, architecture):
    ptx = sound_ptx(kernel, architecture)
    assert "enable_fp_fusion" in dict(kernel.options), "its default differs between versions of Triton"
    assert "atom." not in ptx or kernel.name == "bucket_ids"
    return ptx


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_table_kernels_load_vectors_and_do_not_spill(architecture):
    plan = Plan((Table("a", 64, torch.float32),), (Feature(0),), (Result(1, torch.float32),))
    launcher = TritonLauncher(plan, False)
    for kernel in [
        *(launcher.kernel("lookup_tables", 16, schedule) for schedule in schedules_for(64)),
        launcher.kernel("factor_gradients", 16),
        launcher.kernel("sum_shares", 16),
        triton_step_kernels(Rule.adam, frozenset({Format.float32}), 64, 16)[1],
    ]:
        assert VECTOR_LOAD.search(table_ptx(kernel, architecture)), kernel.name


@pytest.mark.parametrize(("architecture", "alignment"), [(80, 16), (90, 0), (100, 16)])
def test_table_kernels_compile_for_every_format(architecture, alignment):
    tables = (Table("a", 64, torch.float32), Table("b", 8, torch.float16), Table("c", 8, torch.bfloat16))
    tables += (Table("d", 8, torch.float32, 8), Table("e", 8, torch.float32, 4))
    plan = Plan(tables, tuple(Feature(t, "max") for t in range(5)), (Result(5, torch.float32),))
    launcher = TritonLauncher(plan, False)
    for kernel in [
        *(
            launcher.kernel(name, alignment)
            for name in ("lookup_tables", "factor_gradients", "list_shares", "sum_shares")
        ),
        *triton_step_kernels(Rule.row_wise_adagrad, frozenset({Format.float16}), 64, alignment),
        Bucketer(plan, [Blocks(8, 2)] * 5, "triton").triton_kernel,
    ]:
        table_ptx(kernel, architecture)


def scale_and_shift(table, ids, offsets, query):
    return torch.cat([row * query[i] + 1 for i, row in enumerate(table.split(offsets.diff().tolist()))])


def mean(table, ids, offsets, query):
    return torch.stack([table[offsets[i] : offsets[i + 1]].mean(0) for i in range(len(query))])


def attention(table, ids, offsets, query):
    pooled = []
    for i in range(len(query)):
        history = F.embedding(ids[offsets[i] : offsets[i + 1]], table)
        pooled.append((history @ query[i]).softmax(0) @ history)
    return torch.stack(pooled)


@functools.cache
def fused_for_cuda(loop, dtype=torch.float32, **options):
    """A build for the CPU cannot index fake CUDA tensors from Python, so the batched graph is traced again on them."""
    table, _, offsets = ragged([25] * 200, 64, dtype)
    seen = []
    with mock.patch.object(inductor, "compile_fx", lambda *given, **_: seen.append(given) or given[0].forward):
        torch.compile(loop, backend="jagfuse")(table, torch.randint(9, (5000,)), offsets, table[:200].clone())
    ((module, inputs),) = seen
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda", 0))
    with FakeTensorMode(shape_env=ShapeEnv()):
        args = [torch.empty(each.shape, dtype=each.dtype, device="cuda") for each in inputs]
        graph = make_fx(fx.Interpreter(module).run, select_decomp_table())(*args).graph
    fuse_rows(graph, Options(**options))
    return graph


def only_launch(graph):
    (launch,) = (node for node in graph.nodes if "jagfuse" in str(node.target))
    assert launch.target in launches.OPERATORS
    return launch.target, RowKernel.parse(launch.args[0])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("graph", "dtype"), [(scale_and_shift, torch.bfloat16), (mean, torch.float32), (attention, torch.float32)]
)
def test_row_kernels_load_vectors_and_do_not_spill(graph, dtype, architecture):
    _, kernel = only_launch(fused_for_cuda(graph, dtype))
    assert kernel.schedules[-1].phases
    for schedule in kernel.schedules if architecture == 90 else kernel.schedules[:1]:
        first, *_ = (sound_ptx(each, architecture) for each in kernel.launches_of(schedule))
        has_few_bytes = dtype.itemsize == 2 and schedule is kernel.schedules[2]  # A thread takes four elements.
        assert ("ld.global.v2.b32" in first) if has_few_bytes else VECTOR_LOAD.search(first)


@pytest.mark.parametrize("check", [False, True])
def test_a_launch_waits_and_stays_out_of_cuda_graphs_only_on_request(check):
    graph = fused_for_cuda(attention, check=check)
    operator, kernel = only_launch(graph)
    assert not any("unbacked_bindings" in node.meta for node in graph.nodes)
    assert (kernel.target, kernel.device, bool(kernel.failures)) == ("triton", "cuda:0", check)
    assert ("device_assert" in kernel.source) != check
    assert (torch.Tag.cudagraph_unsafe in operator.tags) == check
