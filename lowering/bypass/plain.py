"""Runs a graph as the Python that FX writes for it."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from jagfuse.ir.modes import KNOWN_SWITCHES


def as_plain_function(module: fx.GraphModule) -> Callable[..., Any]:
    """A graph has calls where its source had `with` blocks. If it raises, this leaves the modes as those would."""
    forward = module.forward
    if not any(node.target in KNOWN_SWITCHES for node in module.graph.nodes):
        return forward

    def run(*args: Any) -> Any:
        has_gradients = torch.is_grad_enabled()
        try:
            return forward(*args)
        except BaseException as error:
            frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
            own = [
                value for frame in frames if frame.f_locals.get("self") is module for value in frame.f_locals.values()
            ]
            # FX clears a variable after its last use, so the regions that are left are those still open.
            for region in reversed(own):
                if isinstance(region, torch.autocast | torch.inference_mode):
                    region.__exit__(None, None, None)
            torch.set_grad_enabled(has_gradients)
            raise

    return run
