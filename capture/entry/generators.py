"""Puts the random generators back before a call runs again, so that it draws what eager draws."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.ir.compat.operators import OpOverload, OpOverloadPacket
from jagfuse.ir.effects import is_random, is_stock
from jagfuse.ir.jagged import is_ours
from jagfuse.ir.symbols import fake


def generators_of(module: fx.GraphModule) -> list[torch.Generator]:
    """The generators that the graph may draw from, but for those among its inputs."""
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes]
    if not any(map(_may_draw, nodes)):
        return []
    devices = {value.device for value in map(fake, nodes) if isinstance(value, torch.Tensor) and value.is_cuda}
    held = [value for part in parts for value in vars(part).values() if isinstance(value, torch.Generator)]
    return [torch.default_generator, *(torch.cuda.default_generators[device.index] for device in devices), *held]


def _may_draw(node: fx.Node) -> bool:
    is_operator = isinstance(node.target, OpOverload | OpOverloadPacket)
    return node.op.startswith("call_") and (
        is_random(node) or (is_operator and not is_stock(node) and not is_ours(node.target))
    )


def saving(generators: Sequence[torch.Generator], args: Sequence[Any]) -> Callable[[], None]:
    """Gives a function that puts `generators`, and those among `args`, back as they are now."""
    every = [*generators, *(arg for arg in args if isinstance(arg, torch.Generator))]
    is_capturing = any(each.device.type == "cuda" for each in every) and torch.cuda.is_current_stream_capturing()
    states = [] if is_capturing else [(each, each.get_state()) for each in every]

    def restore() -> None:
        for generator, state in states:
            generator.set_state(state)

    return restore
