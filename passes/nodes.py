"""Questions about nodes, whichever way the call was spelled: as a function, a method, an operator or in ATen."""

import re
from typing import Any

import torch
from torch import fx

from jagfuse.ir.effects import has_changed, is_opaque, is_stock, name_of, written
from jagfuse.ir.symbols import SYMBOLIC, fake, memory

aten = torch.ops.aten

_POINTWISE = ("truediv", "multiply", "subtract", "divide", "true_divide", "invert", "and_", "or_", "gelu", "silu")
CASTS = ("float", "double", "half", "bfloat16")
JOINS = ("cat", "concat", "concatenate", "stack")
SPLITS = ("split", "split_with_sizes", "unbind")
_SOURCE_NOISE = re.compile(r"^[LG]\['self'\]|^[LG](?=\[)|\._(modules|parameters|buffers)(?=\[)|['\]]")


def calls(node: Any, *names: str) -> bool:
    return name_of(node) in names and is_stock(node) and "out" not in node.kwargs


def argument(node: fx.Node, position: int, *names: str, default: Any = None) -> Any:
    given = [node.kwargs[name] for name in names if name in node.kwargs]
    return node.args[position] if position < len(node.args) else given[0] if given else default


def dim_of(node: fx.Node, position: int, default: int | None = 0) -> Any:
    return argument(node, position, "dim", "axis", default=default)


def written_name(node: fx.Node) -> str:
    """`bags.0.weight` for what Dynamo calls `L['self']._modules['bags']._modules['0']._parameters['weight']`."""
    source = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", None)
    if source is None:
        return str(node.target) if node.op == "get_attr" else node.name
    return _SOURCE_NOISE.sub("", source() if callable(source) else source).replace("[", ".").strip(".")


def call_of(node: fx.Node) -> Any:
    """What to call with the values of its arguments."""
    return getattr(torch.Tensor, name_of(node)) if node.op == "call_method" else node.target


def is_write(node: fx.Node) -> bool:
    """A function that no pass knows is taken to write each operand that ever changes."""
    return any(map(has_changed, written(node))) if is_opaque(node) else bool(written(node))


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
    is_reduction = name in ("max", "min") and not isinstance(argument(node, 1, "other"), fx.Node)
    return (is_tagged and not is_reduction) or name in (*_POINTWISE, *CASTS)


def is_scalar(node: fx.Node) -> bool:
    return isinstance(fake(node), (*SYMBOLIC, bool, int, torch.Size))


def is_assert(node: fx.Node) -> bool:
    return name_of(node) in ("_assert_scalar", "_check", "sym_constrain_range", "sym_constrain_range_for_size")


def insert(place: fx.Node, op: str, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
    """A new node before `place`, from the same line, with the fake `value`."""
    with place.graph.inserting_before(place):
        node = place.graph.create_node(op, target, tuple(args), dict(kwargs))
    node.meta[value_key(place)], node.stack_trace = value, place.stack_trace
    return node


def value_key(node: fx.Node) -> str:
    """Where the nodes of its graph keep their fake values."""
    return "example_value" if "example_value" in node.meta else "val"


def loop_operands(loop: fx.Node) -> dict[fx.Node, fx.Node]:
    """Each operand of a row loop, and its placeholder in the body.

    After tracing, Dynamo merges the nodes of equal sizes. An operand that then repeats is made to appear once.
    """
    body, operands = loop.meta["body"].graph, dict[Any, fx.Node]()
    for operand, placeholder in zip(loop.args, body.find_nodes(op="placeholder"), strict=True):
        if operands.setdefault(operand, placeholder) is not placeholder:
            placeholder.replace_all_uses_with(operands[operand])
            body.erase_node(placeholder)
    loop.args = tuple(operands)
    return operands
