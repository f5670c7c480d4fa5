"""Questions about nodes, whichever way the call was spelled: as a function, a method, an operator or in ATen."""

from typing import Any

import torch
from torch import fx

from jagfuse.ir import table_effects
from jagfuse.ir.symbols import SYMBOLIC, fake, memory

aten = torch.ops.aten

_IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor")
_POINTWISE = ("truediv", "multiply", "subtract", "divide", "true_divide", "invert", "and_", "or_", "gelu", "silu")
_CASTS = ("float", "double", "half", "bfloat16")
SPLITS = ("split", "split_with_sizes", "unbind")


def name_of(node: Any) -> str:
    """The name of what it calls, and "" for any other argument."""
    return table_effects.name_of(node) if isinstance(node, fx.Node) else ""


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def call_of(node: fx.Node) -> Any:
    """What to call with the values of its arguments."""
    return getattr(torch.Tensor, name_of(node)) if node.op == "call_method" else node.target


def is_write(node: fx.Node) -> bool:
    name = name_of(node)
    is_marked = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_")
    return is_marked or name in _IN_PLACE or bool(node.kwargs.get("inplace")) or node.kwargs.get("out") is not None


def is_view(node: fx.Node) -> bool:
    """Whether it gives a view of its first argument, or a tuple of views, or one from such a tuple."""
    if not node.all_input_nodes or is_write(node):
        return False
    source = node.all_input_nodes[0]
    if name_of(node) in SPLITS or (name_of(node) == "getitem" and name_of(source) in SPLITS):
        return True
    return memory(fake(node)) is not None and memory(fake(node)) == memory(fake(source))


def is_pointwise(node: fx.Node) -> bool:
    """Whether it makes a new tensor, each element from the same element of its operands, with no randomness."""
    name = name_of(node)
    if not name or is_write(node) or is_view(node) or name == "clone" or not isinstance(fake(node), torch.Tensor):
        return False
    packet = getattr(aten, name, None)
    tags = {tag for overload in getattr(packet, "overloads", tuple)() for tag in getattr(packet, overload).tags}
    is_tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return (is_tagged and (name not in ("max", "min") or isinstance(argument(node, 1, "other"), fx.Node))) or name in (
        *_POINTWISE,
        *_CASTS,
    )


def is_scalar(node: fx.Node) -> bool:
    return isinstance(fake(node), (*SYMBOLIC, bool, int, torch.Size))


def is_assert(node: fx.Node) -> bool:
    return name_of(node) in ("_assert_scalar", "_check", "sym_constrain_range", "sym_constrain_range_for_size")


def insert(place: fx.Node, op: str, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
    """A new node before `place`, from the same line, with the fake `value`."""
    with place.graph.inserting_before(place):
        node = place.graph.create_node(op, target, tuple(args), dict(kwargs))
    node.meta["example_value" if "example_value" in place.meta else "val"], node.stack_trace = value, place.stack_trace
    return node
