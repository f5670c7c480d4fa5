"""Stands in for the random generators. A batched loop draws in its own order, so it and eager both get constants."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.dispatch import TorchDispatchMode
from jagfuse.ir.compat.operators import schema_of
from jagfuse.ir.compat.trees import tree_leaves

_UNIFORM, _NORMAL = 0.37109375, -0.328125  # Every float type holds these exactly.


def _integer(high: int, low: int = 0, **_: Any) -> int:
    return low + int(_UNIFORM * (high - low))


def _choices(self: Tensor, num_samples: int, replacement: bool = False, **_: Any) -> Tensor:
    if not replacement:
        return self.argsort(stable=True, dim=-1, descending=True)[..., :num_samples]
    ends = self.double().cumsum(-1)
    return (ends <= _UNIFORM * ends[..., -1:]).sum(-1, keepdim=True)


def _dropped(input: Tensor, p: float, train: bool | None = None) -> tuple[Any, ...]:
    is_kept = train is False or 1 - p > _UNIFORM
    return input * (1 if train is False else is_kept and 1 / (1 - p)), is_kept


# By an operator's family, and from its arguments by name. Any other draws 1.
_VALUES: dict[str, Callable[..., Any]] = {
    "rand": lambda **_: _UNIFORM,
    "randn": lambda **_: _NORMAL,
    "uniform": lambda to=1, **given: given.get("from", 0) * (1 - _UNIFORM) + to * _UNIFORM,
    "normal": lambda mean=0, std=1, **_: mean + std * _NORMAL,
    "randint": _integer,
    "randperm": lambda n, **_: torch.arange(n),
    "multinomial": _choices,
    "native_dropout": _dropped,
}


class PinnedDraws(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        family = op.overloadpacket.__name__.removesuffix("_").removesuffix("_like").removesuffix("_functional")
        # Fused attention and recurrent layers have this tag too.
        is_layer = isinstance(result, tuple) and family not in _VALUES
        if torch.Tag.nondeterministic_seeded not in op.tags or is_layer:
            return result
        given = dict(zip((each.name for each in schema_of(op).arguments), args, strict=False)) | kwargs
        if family == "bernoulli":
            values = given.get("p", args[0] if op is torch.ops.aten.bernoulli.default else 0.5) > _UNIFORM
        else:
            values = _VALUES.get(family, lambda **_: 1)(**given)
        for drawn, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
            drawn.copy_(value) if isinstance(value, Tensor) else drawn.fill_(value)
        return result
