"""Runs a graph as the Python that FX writes for it."""

import traceback
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from jagfuse.ir.compat.targets import enter_autocast, enter_inference_mode, exit_autocast, exit_inference_mode
from jagfuse.ir.modes import KNOWN_SWITCHES

_EXITS: dict[Any, Any] = {enter_autocast: exit_autocast, enter_inference_mode: exit_inference_mode}


def as_plain_function(module: fx.GraphModule) -> Callable[..., Any]:
    """A graph has calls where its source had `with` blocks. If it raises, this leaves the modes as those would."""
    forward = module.forward
    if not any(node.target in KNOWN_SWITCHES for node in module.graph.nodes):
        return forward
    regions = [(node.name, _EXITS[node.target]) for node in module.graph.nodes if node.target in _EXITS]

    def run(*args: Any) -> Any:
        has_gradients = torch.is_grad_enabled()
        try:
            return forward(*args)
        except BaseException as error:
            frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            variables = ChainMap(*(frame.f_locals for frame in frames if frame.f_locals.get("self") is module))
            # FX clears a variable after its last use, so the regions that are left are those still open.
            for name, leave in reversed(regions):
                if variables.get(name) is not None:
                    leave(variables[name])
            torch.set_grad_enabled(has_gradients)
            raise

    return run
