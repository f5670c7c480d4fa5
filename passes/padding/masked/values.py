"""The values of a functional ATen program, which the analysis of padding reads in place of the user's graph."""

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from jagfuse.ir.calls import Call, part
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import expression


def returned(self: Tensor, position: int) -> Tensor:
    """The `op` of a value that leaves the graph."""
    return self


@dataclass(eq=False, repr=False)
class Value:
    node: fx.Node
    """The node of the user's graph that computes it, perhaps among others."""
    op: Any
    """None for an input, and for a call that is not understood."""
    arguments: dict[str, Any]
    fake: Any
    learns: bool = False
    is_computed: bool = False
    """Whether a product or a lookup went into it. Such a value costs too much to serve as a mask."""
    is_given: bool = False
    """Whether it depends on an input, and not on sizes alone."""
    holder: fx.Node | None = None
    """A node that has this value, until `overwritten_at`."""
    overwritten_at: fx.Node | None = None
    users: list["Value"] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __repr__(self) -> str:
        return f"{self.node.name}@{id(self):x}"

    @property
    def family(self) -> Any:
        return getattr(self.op, "overloadpacket", self.op)

    @property
    def first_slot(self) -> str:
        return next(iter(self.arguments))

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.op, "tags", ())

    @functools.cached_property
    def operands(self) -> list["Value"]:
        return values_in(self.arguments)

    @functools.cached_property
    def tensor(self) -> Tensor:
        """The fake, or the first of several."""
        return tensors_in(self.fake)[0]

    @functools.cached_property
    def shape(self) -> tuple[sympy.Expr, ...]:
        return tuple(map(expression, self.tensor.shape))

    def is_held_at(self, place: fx.Node) -> bool:
        has_begun = self.holder is not None and max(self.holder, self.node) < place
        return has_begun and (self.overwritten_at is None or place <= self.overwritten_at)

    def given(self, tensor_for: Callable[[str, "Value"], Any]) -> dict[str, Any]:
        """The arguments, with `tensor_for(slot, operand)` in place of each operand."""

        def filled(slot: str, argument: Any) -> Any:
            return map_aggregate(argument, lambda each: tensor_for(slot, each) if isinstance(each, Value) else each)

        return {slot: filled(slot, argument) for slot, argument in self.arguments.items()}

    def given_whole(self, uses: Container[tuple[str, "Value"]]) -> list["Value"]:
        """The operands that stand in some slot which is not among `uses`."""
        return [each for slot in self.arguments for each in values_in(self[slot]) if (slot, each) not in uses]

    def apply(self, arguments: Mapping[str, Any], function: Callable[..., Any] | None = None) -> Any:
        """Calls its operator, or a `function` with the same signature."""
        if self.op in (part, returned):
            return self.op(**arguments)
        args, kwargs = Call(self.node, None, self.op, arguments).edited({})
        return (function or self.op)(*args, **kwargs)


def values_in(tree: Any) -> list[Value]:
    return list(dict.fromkeys(each for each in tree_leaves(tree) if isinstance(each, Value)))
