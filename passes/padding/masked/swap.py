"""Puts the packed values of a plan into the graph, and takes out the nodes that they make needless."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.calls import match
from jagfuse.ir.editor import Editor
from jagfuse.ir.effects import has_changed
from jagfuse.ir.symbols import fake
from jagfuse.passes.padding.masked.liveness import Plan
from jagfuse.passes.padding.masked.mirror import Mirror
from jagfuse.passes.padding.masked.packer import Packer
from jagfuse.passes.padding.masked.values import Value
from jagfuse.passes.shared.emit import Emitter, faking
from jagfuse.passes.shared.forms import ITEM, reads_only_shape
from jagfuse.passes.shared.layouts import memory_order

Successors = dict[fx.Node, dict[fx.Node, fx.Node | None]]
"""For each node that goes: the nodes that it gave a value, and what has that value now. None if nothing has."""


def swap_in(graph: fx.Graph, mirror: Mirror, plan: Plan) -> None:
    """Raises `Declined`, and changes nothing, if some part cannot be emitted."""
    _read_floats_first(graph)
    emitter = Emitter(graph)
    with emitter.editor.all_or_nothing(), faking(graph):
        successors = _emit(graph, mirror, plan, emitter)
    emitter.note_who_learns()
    _redirect(graph, successors)
    emitter.sweep()
    _erase(graph, successors)


def _read_floats_first(graph: fx.Graph) -> None:
    """Dynamo passes a float that may change as a tensor, and reads it at its first use. A mask may need it sooner."""
    for node in list(graph.nodes):
        item = match(node, ITEM) if isinstance(fake(node), torch.SymFloat) else None
        is_input = item and item["self"].op == "placeholder" and not has_changed(item["self"])
        if item and is_input and (first := Editor.after(item["self"]).place) is not node:
            first.prepend(node)


def _emit(graph: fx.Graph, mirror: Mirror, plan: Plan, emitter: Emitter) -> Successors:
    packer, needed, missing = Packer(emitter, plan), set(mirror.values), set[fx.Node]()
    successors: Successors = {}
    changed = defaultdict(list)
    for value in mirror.values:
        if plan.is_dropped(value) or value in plan.readers:
            changed[value.node].append(value)

    def whole(node: fx.Node, source: fx.Node, value: Any) -> fx.Node | None:
        if (
            not (isinstance(value, Value) and isinstance(value.fake, Tensor))
            or value not in needed
            or plan.is_dropped(value)
        ):
            return None
        with packer.before(node):
            return emitter.node(_laid_out_like(packer.dense(value), fake(source)))

    for node in list(graph.nodes):
        for value in changed.get(node, ()):
            if value not in plan.scores:
                packer.emit(value)
        if node in changed or any(
            each in missing and not reads_only_shape(node, each) for each in node.all_input_nodes
        ):
            bound = mirror.bound[node]
            if node.op == "output":
                bound = {source: value for source, value in bound.items() if value in plan.readers}
            made = {value: whole(node, source, value) for source, value in bound.items() if isinstance(value, Value)}
            successors[node] = {
                source: made[value] if isinstance(value, Value) else None for source, value in bound.items()
            }
            missing = missing - bound.keys() | {source for source, new in successors[node].items() if new is None}
    return successors


def _laid_out_like(tensor: Tensor, original: Tensor) -> Tensor:
    """A copy with its dimensions in the order of `original`, since later code was traced with that."""
    order = memory_order(original)
    inside_out = tensor.to(original.dtype).permute(order).contiguous()
    return inside_out.permute([*map(order.index, range(original.dim()))]).clone()


def _redirect(graph: fx.Graph, successors: Successors) -> None:
    current: dict[fx.Node, fx.Node | None] = {}
    for node in graph.nodes:
        current |= successors.get(node, {})
        for source in node.all_input_nodes:
            if (new := current.get(source)) is not None:
                node.replace_input_with(source, new)


def _erase(graph: fx.Graph, successors: Successors) -> None:
    """Whoever still asks for the shape of a node that goes is given a blank of that shape."""
    gone, emitter = [node for node in successors if node.op != "output"], Emitter(graph)
    with faking(graph):
        for node in gone:
            if askers := [user for user in node.users if user not in successors]:
                assert all(reads_only_shape(user, node) for user in askers), f"{askers} need the values of {node}"
                like = fake(node)
                with emitter.before(node):
                    blank = emitter.node(
                        torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
                    )
                node.replace_all_uses_with(blank, lambda user: user not in successors)
    for node in reversed(gone):
        graph.erase_node(node)
