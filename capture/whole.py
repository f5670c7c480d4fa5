"""Traces a function as one frame with one graph, for an export.

Dynamo's compiled frame is ordinary bytecode: it gathers the graph's inputs, calls the graph, and builds the results.
So `torch.export` can run it on fake tensors, and then knows arguments, weights and results by their own names.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.eval_frame import remove_from_cache
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from jagfuse.capture.client import Client
from jagfuse.capture.entry import retry
from jagfuse.capture.replaying import Replay
from jagfuse.capture.small_sizes import guard_squeezes
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.diagnostics import Journal

_SETTINGS = {"automatic_dynamic_shapes": False, "specialize_int": True, "specialize_float": True}
_GUARD_NAMES = SYMPY_INTERP | {
    "max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
}


class _Traced(Exception):
    """Ends the call that made Dynamo trace, before anything has run."""


class Exporter:
    """The backend for one trace, and afterwards the function that was traced, with its loops batched."""

    def __init__(self, client: Client, function: Callable[..., Any]) -> None:
        def entry(args: Sequence[Any]) -> Any:
            return function(*args)

        entry.__code__ = entry.__code__.replace()  # Dynamo keeps what it has learnt beside the code.

        def rewrite(module: fx.GraphModule, journal: Journal) -> None:
            guard_squeezes(module)
            client.rewrite(module, journal)

        self.client = replace(client, rewrite=rewrite, export_frame=self._keep)
        self._entry, self._function = entry, function
        self.module = fx.GraphModule({}, fx.Graph())
        self.sizes: dict[int, Sequence[Any]] = {}
        """The symbolic shape of each tensor that was given, by its `id`."""
        self.written: set[int] = set()
        """The `id` of each tensor that the graph changes."""
        self._guards: list[str] = []
        self._code, self._has_traced = entry.__code__, False

    def trace(self, args: Sequence[Any], dynamic: Callable[[Tensor], Collection[int]]) -> None:
        """`dynamic` gives the dimensions of a tensor whose sizes may vary."""
        for tensor in (leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)):
            torch._dynamo.maybe_mark_dynamic(tensor, list(dynamic(tensor)))
        try:
            with contextlib.suppress(_Traced), torch._dynamo.config.patch(_SETTINGS):
                torch.compile(self._entry, backend=self, fullgraph=True)(args)
        finally:
            self._has_traced = True
            remove_from_cache(self._entry.__code__)

    def replay(self, args: Sequence[Any]) -> Any:
        """Runs the frame. What the trace assumed of the sizes is checked, and so holds for whatever traces this."""
        scope = {"L": {"args": args, "function": self._function}, "G": self._entry.__globals__}
        for guard in self._guards:
            check_that(eval(guard, _GUARD_NAMES | scope))
        return types.FunctionType(self._code, scope["G"], None, None, self._entry.__closure__)(args)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        output: Any = InstructionTranslator.current_tx().output
        tracked = output.tracked_fakes
        guards = output.shape_env.produce_guards(
            [each.fake for each in tracked],
            [each.source for each in tracked],
            input_contexts=[each.symbolic_context for each in tracked],
            ignore_static=False,
        )
        # The arguments are made contiguous, so their strides need no guards.
        self._guards = [each for each in guards if ".stride()" not in each and ".storage_offset()" not in each]
        self.module = module
        self.sizes = {id(each.example): each.fake_tensor.shape for each in output.graphargs if each.is_tensor}
        self.written = {id(inputs[place]) for place in retry.written_inputs(module)}
        return self._run_graph

    def _run_graph(self, *inputs: Any) -> Any:
        if not self._has_traced:
            raise _Traced
        with fx.traceback.preserve_node_meta():  # So the nodes of the export name the user's lines.
            return Replay(self.module).run(*inputs)

    def _keep(self, code: types.CodeType) -> None:
        self._code = code
