"""Runs Dynamo's graph so that `torch.export` can record it for inference."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.compat.targets import (
    enter_autocast,
    enter_inference_mode,
    exit_autocast,
    exit_inference_mode,
    set_grad_enabled,
)
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.effects import written
from jagfuse.ir.symbols import fake

_ABOUT_GRADIENTS = (set_grad_enabled, enter_inference_mode, exit_inference_mode)


class Replay(fx.Interpreter):
    """torch's export mishandles a region of a mode that lies in another, and drops one that holds only checks.

    So the regions about gradients are left out, and autocast is entered for each call by itself.
    """

    def __init__(self, module: fx.GraphModule, autocasts: Sequence[Any] = ()) -> None:
        super().__init__(module)
        self._autocasts = list(autocasts)
        for node in module.graph.nodes:  # Dynamo's names for the modules mean nothing outside its frame.
            node.meta.pop("nn_module_stack", None)

    def run_node(self, node: fx.Node) -> Any:
        if node.target is enter_autocast:
            self._autocasts.append(node.args)
        elif node.target is exit_autocast:
            self._autocasts.pop()
        elif node.target is torch.ops.higher_order.tag_activation_checkpoint:
            (body, *operands), _ = self.fetch_args_kwargs_from_env(node)
            return Replay(body, self._autocasts).run(*operands)
        elif node.target not in _ABOUT_GRADIENTS:
            with contextlib.ExitStack() as regions:
                for device, dtype, is_on, _ in {each[0]: each for each in self._autocasts}.values():
                    if is_on and _computes_floats(node):
                        regions.enter_context(torch.autocast(device, dtype))
                return super().run_node(node)
        return None


def _computes_floats(node: fx.Node) -> bool:
    results = (each for each in tree_leaves(fake(node)) if isinstance(each, Tensor))
    return (
        node.op.startswith("call_")
        and bool(node.users)
        and not written(node)
        and any(map(Tensor.is_floating_point, results))
    )
