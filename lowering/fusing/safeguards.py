"""Keeps two of Inductor's simplifications from changing what a batched graph does."""

import collections
from typing import Any

import torch
from torch import fx

from jagfuse.ir.compat.inductor import passed_on_by
from jagfuse.ir.editor import Editor
from jagfuse.ir.symbols import fake, memory

aten = torch.ops.aten


def keep_products_with_zero(graph: fx.Graph) -> None:
    """Inductor takes `x * 0` for zeros, though `x` may hold NaN. It leaves `x * 0.0` alone."""
    for node in graph.nodes:
        is_product = node.target in (aten.mul.Tensor, aten.mul.Scalar)
        if is_product and type(node.args[1]) is int and not node.args[1] and fake(node).is_floating_point():
            node.update_arg(1, 0.0)


def keep_results_apart(graph: fx.Graph) -> None:
    """A result that is a copy of an input, or of another result, must stay one.

    Inductor drops copies one at a time, and after the first it no longer knows whose memory a view shows.
    """
    results = [node for node in graph.output_node().all_input_nodes if memory(fake(node)) is not None]
    owners = dict.fromkeys(map(_owner, results))
    copies_of = collections.Counter(map(_original, owners))
    for owner in owners:
        original = _original(owner)
        if original is not owner and (original.op != "call_function" or copies_of[original] > 1):
            copy = Editor.after(owner).call(torch.ops.prims.clone.default, owner)
            owner.replace_all_uses_with(copy, lambda user: user is not copy)  # noqa: B023


def _owner(node: Any) -> fx.Node:
    """The node that made the memory which `node` shows."""
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def _original(node: fx.Node) -> fx.Node:
    """The node whose memory `node` would show, if every copy were dropped."""
    while source := passed_on_by(node := _owner(node)):
        node = source
    return node
