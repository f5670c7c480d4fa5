"""Compiles as for a GPU, and runs the result on the CPU.

The graph is traced, batched and fused on fake CUDA tensors, which shows every transfer and wait.
The fused graph then runs on the real data, with its Triton kernels interpreted.
"""

import contextlib
import ctypes
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch
from torch import fx
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from jagfuse.ir.options import Options
from jagfuse.ir.symbols import fake
from jagfuse.kernels import launches
from jagfuse.kernels.row_kernel import RowKernel
from jagfuse.lowering import compile as lowering
from jagfuse.lowering.fusing import fuse_rows

_READS = ("_local_scalar_dense",)
_COPIES = ("_to_copy", "device_put", "copy", "copy_", "index")


class _Traced(BaseException):
    pass


@dataclass
class Fused:
    graph: fx.Graph
    inputs: list

    def kernels(self, device="cuda:0"):
        found = {node: RowKernel.parse(node.args[0]) for node in self.graph.nodes if node.target in launches.OPERATORS}
        return {node: kernel for node, kernel in found.items() if kernel.device == device}

    @property
    def uploads(self):
        return len(self.graph.find_nodes(op="call_function", target=torch.ops.jagfuse.upload.default))

    @property
    def waits(self):
        """The calls that stop the host until the device has caught up."""
        kernels = self.kernels()
        others = [node for node in self.graph.nodes if node.target not in launches.OPERATORS and _waits(node)]
        return [*(node for node, kernel in kernels.items() if kernel.failures), *others]

    def run(self):
        return _OnCpu(fx.GraphModule({}, self.graph)).run(*self.inputs)


def _waits(node):
    if not isinstance(node.target, torch._ops.OpOverload) or node.target is torch.ops.jagfuse.upload.default:
        return False
    values = tree_leaves([fake(each) for each in (node, *node.all_input_nodes)])
    devices = {value.device.type for value in values if isinstance(value, torch.Tensor)}
    name = node.target.overloadpacket.__name__
    reads = name in _READS or torch.Tag.cudagraph_unsafe in node.target.tags
    return "cuda" in devices and (reads or (name in _COPIES and "cpu" in devices))


class _OnCpu(fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target in launches.OPERATORS:
            args = (replace(RowKernel.parse(args[0]), device="cpu").description(), *args[1:])
        on_cpu = map_aggregate((args, kwargs), lambda x: torch.device("cpu") if isinstance(x, torch.device) else x)
        return super().call_function(target, *on_cpu)


@contextlib.contextmanager
def _cuda_device_guard():
    """Indexing takes a device guard, which a build for the CPU lacks for CUDA. That of the meta device does nothing."""
    c10 = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards = (ctypes.c_void_p * 15).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    cuda, meta = 1, 14  # c10::DeviceType
    before, guards[cuda] = guards[cuda], guards[meta]
    try:
        yield
    finally:
        guards[cuda] = before


def fuse(function, args, on_host=(), **options):
    """The forward graph of `function`, with the arguments at the positions `on_host` left on the CPU."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        given = [
            each if place in on_host else torch.empty(each.shape, dtype=each.dtype, device="cuda")
            for place, each in enumerate(args)
        ]
    real = {id(stand_in): each for stand_in, each in zip(given, args)}

    def lower(module, inputs, *_):
        traced = make_fx(module, select_decomp_table(), "fake", _allow_non_fake_inputs=True)
        graph = traced(*(fake(node) for node in module.graph.find_nodes(op="placeholder"))).graph
        fuse_rows(graph, Options(**options))
        graph.eliminate_dead_code()
        raise _Traced(Fused(graph, [real[id(each)] for each in inputs]))

    torch._dynamo.reset()
    with mock.patch.object(lowering, "compile_with_inductor", lower), _cuda_device_guard(), torch.no_grad():
        try:
            torch.compile(function, backend="jagfuse", options={"strict": True})(*given)
        except _Traced as traced:
            return traced.args[0]
    raise AssertionError("nothing was compiled")
