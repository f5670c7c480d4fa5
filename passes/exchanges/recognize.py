"""Reads a graph node as an all-to-all. Dynamo turns each of torch's spellings into a functional collective."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.effects import arguments, is_check, name_of
from jagfuse.ir.symbols import fake
from jagfuse.passes.nodes import calls
from jagfuse.passes.tables.editing import same_sizes

_HARMLESS = ("_set_grad_enabled", "contiguous", "empty", "empty_like", "new_empty", "zeros_like", "new_zeros", "size")


@dataclass
class Exchange:
    node: fx.Node
    result: fx.Node
    sent: fx.Node
    group: str
    ranks: int
    splits: tuple[list[Any], list[Any]] | None
    """The numbers of rows received from each rank, and sent to it. None for a reduce-scatter, which splits evenly."""
    reduction: str = ""


def recognize(node: fx.Node) -> Exchange | None:
    """Raises `Declined` for an exchange that cannot be merged."""
    if name_of(node) == "autograd_function_apply":
        return _wrapped(node)
    if not is_functional(node, "all_to_all_single", "reduce_scatter_tensor"):
        return None
    given = arguments(node)
    sent, group = fake(given["input"]), given["group_name"]
    if isinstance(group, fx.Node):
        group = getattr(getattr(fake(group), "real_obj", fake(group)), "group_name", None)
    if not isinstance(group, str) or not isinstance(sent, torch._subclasses.FakeTensor) or not sent.dim():
        raise Declined("only exchanges of plain tensors in a named process group are merged")
    if name_of(node) == "all_to_all_single":
        splits = [*map(fake, given["output_split_sizes"])], [*map(fake, given["input_split_sizes"])]
        return Exchange(node, node, given["input"], group, len(splits[0]), splits)
    if given["reduce_op"] not in ("sum", "avg") or not sent.is_floating_point():
        raise Declined(f"a reduce-scatter of {sent.dtype} by {given['reduce_op']} is not merged")
    return Exchange(node, node, given["input"], group, int(fake(given["group_size"])), None, given["reduce_op"])


def is_functional(node: fx.Node, *names: str) -> bool:
    return name_of(node) in names and "_c10d_functional" in (getattr(node.target, "__module__", None) or "")


def _wrapped(node: fx.Node) -> Exchange | None:
    """A user's `autograd.Function` that is an all-to-all in forward, its reverse in backward, and nothing else."""
    owner = node.graph.owning_module
    graphs = [getattr(owner, str(body.target)).graph for body in node.all_input_nodes[:2]]
    if not any(is_functional(inner, "all_to_all_single") for inner in graphs[0].nodes):
        return None
    forward, backward = map(_sole_exchange, graphs)
    tensors = [given for given in node.args[2:] if isinstance(fake(given), torch.Tensor)]
    if forward and backward and len(tensors) == len(node.users) == 1 and not node.kwargs.get("non_differentiable_idx"):
        assert forward.splits and backward.splits
        if forward.group == backward.group and all(map(same_sizes, forward.splits, backward.splits[::-1])):
            return Exchange(node, next(iter(node.users)), tensors[0], forward.group, forward.ranks, forward.splits)  # type: ignore[arg-type]
    raise Declined("this autograd function does more than an all-to-all and its reverse")


def _sole_exchange(graph: fx.Graph) -> Exchange | None:
    """The all-to-all of a graph that only sends its one tensor and returns what arrives."""
    exchange, inputs, arrived = None, set[Any](), set[Any]()
    for node in graph.nodes:
        value = fake(node)
        if node.op == "output":
            returned = [source for source in node.all_input_nodes if isinstance(fake(source), torch.Tensor)]
            return exchange if len(returned) == 1 and returned[0] in arrived else None
        is_input = isinstance(value, torch.Tensor) and node.op == "placeholder" and not inputs
        if is_input or (calls(node, "contiguous") and node.args[0] in inputs):
            inputs.add(node)
        elif is_functional(node, "all_to_all_single") and exchange is None and node.args[0] in inputs:
            exchange = recognize(node)
            arrived.add(node)
        elif is_functional(node, "wait_tensor") and node.args[0] in arrived:
            arrived.add(node)
        elif calls(node, "copy_") and node.args[1] in arrived and node.args[0] not in inputs:
            target, source = fake(node), fake(node.args[1])
            if target.dtype != source.dtype or not same_sizes(target.shape, source.shape):
                return None
            arrived |= {node, node.args[0]}
        elif not (calls(node, *_HARMLESS) or is_check(node) or isinstance(value, torch.SymInt | torch.SymBool | int)):
            return None
    return None
