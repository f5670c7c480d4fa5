"""Questions about nodes that several passes ask."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from jagfuse.ir import body_ops
from jagfuse.ir.calls import assign, call_of, match, part, subscript
from jagfuse.ir.compat.dispatch import FakeTensor
from jagfuse.ir.effects import changes_metadata, has_changed, overwritten_by, storages, written
from jagfuse.ir.modes import Mode, mode_of
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import SYMBOLIC, fake
from jagfuse.passes.shared.forms import CUTS, ITEM, reads_only_shape

aten = torch.ops.aten

_SOURCE_NOISE = re.compile(r"^[LG]\['self'\]|^[LG](?=\[)|\._(modules|parameters|buffers)(?=\[)|['\]]")
_STOOD_IN_FOR = {
    **ITEM,
    **CUTS,
    aten.logsumexp: "self dim keepdim",
    subscript: "self keys",
    assign: "self keys value",
}
"""The calls that a loop body may spell in its own way, with their arguments in the order that it takes them."""


def written_name(node: fx.Node) -> str:
    """`bags.0.weight` for what Dynamo calls `L['self']._modules['bags']._modules['0']._parameters['weight']`."""
    source = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", None)
    if source is None:
        return str(node.target) if node.op == "get_attr" else node.name
    return _SOURCE_NOISE.sub("", source() if callable(source) else source).replace("[", ".").strip(".")


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor whose memory holds its values, with no sign or conjugation still to apply."""
    is_dense = isinstance(value, FakeTensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and not value.is_neg() and not value.is_conj()


def is_write(node: fx.Node) -> bool:
    """An unknown call is taken to write each operand that ever changes."""
    return any(map(has_changed, written(node))) if call_of(node).steps is None else bool(written(node))


def is_view(node: fx.Node) -> bool:
    """Whether it gives a view of an argument, or a tuple of views, or one from such a tuple."""
    call = call_of(node)
    if call.op is part:
        return isinstance(call["parts"], fx.Node) and is_view(call["parts"])
    if not call.steps or call.writes or not (own := storages(node)):
        return False
    return any(own <= storages(source) for source in node.all_input_nodes)


def is_scalar(node: fx.Node) -> bool:
    return isinstance(fake(node), (*SYMBOLIC, bool, int, torch.Size))


def means_the_same_in(mode: Mode, node: fx.Node) -> bool:
    """Whether `node` may be run in `mode`, which need not be its own."""
    own = mode_of(node)
    if own == mode or is_scalar(node):
        return True
    if (own.inference, own.others) != (mode.inference, mode.others):
        return False
    tensors = tensors_in([*map(fake, (node, *node.all_input_nodes))])
    if not any(each.is_floating_point() or each.is_complex() for each in tensors):
        return True
    # A view has no type to cast, and what is done with it under `no_grad` has no gradient either way.
    return is_view(node) and (own.grad or not mode.grad)


def only_user(node: fx.Node) -> fx.Node | None:
    """The one node that reads the values of `node`."""
    users = [user for user in node.users if not reads_only_shape(user, node)]
    return users[0] if len(users) == 1 else None


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    """From `first`, up to but not with `last`."""
    while first is not last:
        yield first
        first = first.next


def misdescribed(graph: fx.Graph) -> set[int]:
    """The `storages` of the tensors that change shape in place, so that their fake values cannot be trusted."""
    return overwritten_by(filter(changes_metadata, graph.nodes))


def in_a_body(node: fx.Node) -> tuple[str, Any, Any, Any]:
    """The `op`, `target`, `args` and `kwargs` with which a loop body makes the call of `node`."""
    if (call := match(node, _STOOD_IN_FOR)) is not None:
        name = {subscript: "getitem", assign: "setitem", aten._local_scalar_dense: "item"}.get(call.family)
        args = tuple(call[each] for each in _STOOD_IN_FOR[call.family].split())
        if call.family is aten.select:
            name, args = "getitem", (args[0], (*[slice(None)] * (args[1] % fake(args[0]).dim()), args[2]))
        if stand_in := body_ops.stand_in(name or call.family.__name__, fake(args[0])):
            return "call_function", stand_in, args, {}
    return node.op, node.target, node.args, node.kwargs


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
