"""What can be known of the CUDA kernels without a GPU: the compiled code, and the launches in a traced graph."""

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
from jagfuse.kernels.row_kernel import TRITON_OPTIONS, RowKernel
from jagfuse.kernels.tables.bucket import Bucketer
from jagfuse.kernels.tables.on_triton import SCHEDULES, TritonLauncher
from jagfuse.kernels.tables.records import Format, Rule
from jagfuse.kernels.tables.step import triton_step_kernels
from jagfuse.lowering import inductor
from jagfuse.lowering.fusing import fuse_rows

pytestmark = pytest.mark.slow

VECTOR_LOAD = re.compile(r"ld\.global\S*\.(v4\.[bf]32|v2\.[bf]64)")


def ptx_without_spills(source, name, signature, architecture, **options):
    compiled = triton_loader.compile_for(source, name, signature, architecture, **options)
    assert compiled.usage()[1] == 0, f"{name} spills"
    assert f"sm_{architecture}" in compiled.asm["ptx"]
    return compiled.asm["ptx"]


def table_ptx(kernel, architecture):
    ptx = ptx_without_spills(kernel.source, kernel.name, dict(kernel.signature), architecture, **dict(kernel.options))
    assert "enable_fp_fusion" in dict(kernel.options), "its default differs between versions of Triton"
    assert "atom." not in ptx or kernel.name == "bucket_ids"
    return ptx


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_table_kernels_load_vectors_and_do_not_spill(architecture):
    plan = Plan((Table("a", 64, torch.float32),), (Feature(0),), (Result(1, torch.float32),))
    launcher = TritonLauncher(plan, False)
    for kernel in [
        *(launcher.kernel("lookup_tables", 16, schedule) for schedule in SCHEDULES),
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
        Bucketer(plan, 2, "triton").triton_kernel,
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
        signature = dict(kernel.signature()) | ({"workspace": "*i64"} if schedule.phases else {})
        first, *_ = (
            ptx_without_spills(source, kernel.name, signature, architecture, **TRITON_OPTIONS)
            for source in (schedule.source, *schedule.phases)
        )
        assert VECTOR_LOAD.search(first)


@pytest.mark.parametrize("check", [False, True])
def test_a_launch_waits_and_stays_out_of_cuda_graphs_only_on_request(check):
    graph = fused_for_cuda(attention, check=check)
    operator, kernel = only_launch(graph)
    assert not any("unbacked_bindings" in node.meta for node in graph.nodes)
    assert (kernel.target, kernel.device, bool(kernel.failures)) == ("triton", "cuda:0", check)
    assert ("device_assert" in kernel.source) != check
    assert (torch.Tag.cudagraph_unsafe in operator.tags) == check
