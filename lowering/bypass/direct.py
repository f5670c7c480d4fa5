"""Keeps all of an inference graph out of Inductor, if it is little more than launches.

Inductor has nothing to fuse in such a graph, and its wrapper and AOTAutograd's can take longer than the kernels.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.compat.inductor import autograd_config, boxed, compile_fx_inner, inductor_config, needs_no_wrappers
from jagfuse.ir.editor import Editor
from jagfuse.ir.symbols import SYMBOLIC, fake
from jagfuse.kernels import launches
from jagfuse.lowering.bypass.parts import Parts

# A few eager ops on lengths and offsets cost less than the wrapper that would fuse them.
MAX_INTEGER_OPS = 6


class DirectCompiler:
    """Stands in for Inductor's inner compiler, and passes on the graphs that need it."""

    def __init__(self, example_inputs: Sequence[Any]) -> None:
        self._inputs = example_inputs
        self.whole: Callable[..., Any] | None = None
        """The function, if it also needs none of AOTAutograd's wrappers."""

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        if not (settings.get("is_inference") and _is_direct(module.graph)):
            return compile_fx_inner(module, inputs, **settings)
        function = _as_function(module, inputs)
        if len(inputs) == len(self._inputs) and needs_no_wrappers(self._inputs):
            self.whole = function
        return boxed(function)


def _is_direct(graph: fx.Graph) -> bool:
    # CUDA graphs are made by Inductor's wrapper.
    devices = {"cpu"} if inductor_config.triton.cudagraphs else {"cpu", "cuda"}
    if autograd_config.bundled_autograd_cache or any(each.device.type not in devices for each in _tensors(graph)):
        return False
    calls = [node for node in graph.nodes if node.op not in ("placeholder", "output") and not _is_settled(node)]
    others = [node for node in calls if node.target not in launches.OPERATORS and not _is_free(node)]
    has_launch = any(node.target in launches.OPERATORS for node in calls)
    return has_launch and len(others) <= MAX_INTEGER_OPS and all(map(_is_integer_op, others))


def _tensors(graph: fx.Graph) -> list[Tensor]:
    return [value for value in map(fake, graph.nodes) if isinstance(value, Tensor)]


def _is_settled(node: fx.Node) -> bool:
    return node.target is torch.ops.aten._assert_scalar.default and node.args[0] is True


def _is_free(node: fx.Node) -> bool:
    """A view, a launch's result, or arithmetic on sizes that were not read from data."""
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    is_view = getattr(node.target, "is_view", False) and node.target.namespace == "aten"  # type: ignore[union-attr]
    return is_view or node.target is operator.getitem or isinstance(fake(node), SYMBOLIC)


def _is_integer_op(node: fx.Node) -> bool:
    target: Any = node.target
    if getattr(target, "namespace", None) != "aten" or node.is_impure() or node.meta.get("unbacked_bindings"):
        return False
    values = [value for value in map(fake, [node, *node.all_input_nodes]) if not isinstance(value, SYMBOLIC)]
    return all(isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64) for value in values)


def _as_function(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    output = module.graph.output_node()
    for view in (node for node in output.all_input_nodes if getattr(node.target, "is_view", False)):
        # To autograd, a view of a result that nobody else can see must be a tensor of its own.
        if isinstance(fake(view), Tensor):
            output.replace_input_with(view, Editor(output).call("detach", view, value=fake(view)))
    parts = Parts(module, inputs, compile_fx_inner)
    for node in module.graph.nodes:
        if node.target in launches.OPERATORS:
            parts.keep(node, launches.bind(node.target, node.args[0]), node.args[1:])
        elif node.op != "placeholder" and not _is_settled(node):
            parts.keep(node)
    return parts.finish()
