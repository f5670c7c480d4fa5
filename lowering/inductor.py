"""Hands a graph to Inductor, with the row-kernel fuser as one of its passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.ir.compat.inductor import CustomGraphPass, compile_fx, inductor_config, list_mode_options
from jagfuse.ir.diagnostics import warn_once
from jagfuse.ir.jagged import is_ours
from jagfuse.ir.options import Options
from jagfuse.ir.symbols import fake
from jagfuse.kernels import cache, cpp, triton_loader
from jagfuse.lowering import probes
from jagfuse.lowering.bypass.direct import DirectCompiler
from jagfuse.lowering.bypass.plain import as_plain_function
from jagfuse.lowering.fusing import fuse_rows
from jagfuse.lowering.fusing.safeguards import keep_products_with_zero, keep_results_apart
from jagfuse.lowering.fusing.snapshots import CannotSnapshot, snapshot_changing


class FuseRows(CustomGraphPass):
    def __init__(self, options: Options, users_pass: Any) -> None:
        self._options, self._users_pass = options, users_pass

    def __call__(self, graph: fx.Graph) -> None:
        if self._users_pass is not None:
            self._users_pass(graph)
        snapshot_changing(graph)
        fuse_rows(graph, self._options)
        keep_products_with_zero(graph)
        keep_results_apart(graph)

    def uuid(self) -> str | None:
        """Covers all that decides what the pass does, since a cache hit skips it."""
        theirs = "" if self._users_pass is None else getattr(self._users_pass, "uuid", lambda: None)()
        facts = (self._options, theirs, cpp.compiler() is None, cpp.slow_product_dtypes(), triton_loader.interpreting())
        return None if theirs is None else cache.digest(cache.source_digest(), repr(facts))


def compile_with_inductor(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, mode: str | None
) -> Any:
    devices = {each.device.type for each in example_inputs if isinstance(each, torch.Tensor)}
    if devices <= {"cpu"} and not cpp.available():
        return as_plain_function(module)  # On the CPU, Inductor needs a compiler too.
    if any(isinstance(value, torch.Tensor) and value.is_neg() for value in map(fake, module.graph.nodes)):
        return as_plain_function(module)  # Kernels read memory, and would miss the sign of `z.conj().imag`.
    cache.make_room_for_inductor()
    probes.finish()
    patches = dict(list_mode_options(mode)) if mode else {}
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    if any(is_ours(node.target) for graph in graphs for node in graph.nodes):
        patches["joint_custom_pre_pass"] = FuseRows(options, inductor_config.joint_custom_pre_pass)
        direct = DirectCompiler(example_inputs)
        try:
            compiled = compile_fx(module, example_inputs, inner_compile=direct, config_patches=patches)
        except CannotSnapshot as reason:
            warn_once(f"plain PyTorch ops stand in for fused kernels, since {reason}")
            return as_plain_function(module)
        return direct.whole or compiled
    return compile_fx(module, example_inputs, config_patches=patches)
