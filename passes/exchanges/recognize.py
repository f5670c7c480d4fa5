"""Reads a graph node as an all-to-all. Dynamo turns each of torch's spellings into a functional collective."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from jagfuse.ir.calls import Call, Forms, call_of, match
from jagfuse.ir.compat.operators import HigherOrderOperator
from jagfuse.ir.compat.targets import set_grad_enabled
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.modes import is_check
from jagfuse.ir.symbols import fake, same_sizes
from jagfuse.passes.shared.nodes import is_plain, is_scalar

aten = torch.ops.aten

_ARGUMENTS = {
    "all_to_all_single": "input output_split_sizes input_split_sizes group_name",
    "reduce_scatter_tensor": "input reduce_op group_size group_name",
    "wait_tensor": "tensor",
}
_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd")
_UNCHANGED: Forms = {aten.alias: "self", aten.contiguous: "self"}
_BUFFERS = (aten.empty, aten.empty_like, aten.new_empty, aten.zeros_like, aten.new_zeros)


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
    if is_wrapper(node):
        return _wrapped(node)
    if not (given := collective(node, "all_to_all_single") or collective(node, "reduce_scatter_tensor")):
        return None
    sent, group = fake(given["input"]), given["group_name"]
    if isinstance(group, fx.Node):
        group = getattr(getattr(fake(group), "real_obj", fake(group)), "group_name", None)
    if not isinstance(group, str) or not is_plain(sent) or not sent.dim():
        raise Declined("only exchanges of plain tensors in a named process group are merged")
    if collective(node, "all_to_all_single"):
        splits = [*map(fake, given["output_split_sizes"])], [*map(fake, given["input_split_sizes"])]
        return Exchange(node, node, given["input"], group, len(splits[0]), splits)
    if given["reduce_op"] not in ("sum", "avg") or not sent.is_floating_point():
        raise Declined(f"a reduce-scatter of {sent.dtype} by {given['reduce_op']} is not merged")
    return Exchange(node, node, given["input"], group, int(fake(given["group_size"])), None, given["reduce_op"])


def collective(node: fx.Node, name: str) -> Call | None:
    """The call, if it is that functional collective. A torch without distributed support has no such operators."""
    op = call_of(node).op
    is_functional = getattr(op, "namespace", None) in _NAMESPACES and op.overloadpacket.__name__ == name
    return match(node, {op: _ARGUMENTS[name]}) if is_functional else None


def is_wrapper(node: fx.Node) -> bool:
    """Whether it applies a user's `autograd.Function`."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "autograd_function_apply"


def _wrapped(node: fx.Node) -> Exchange | None:
    """A user's `autograd.Function` that is an all-to-all in forward, its reverse in backward, and nothing else."""
    owner = node.graph.owning_module
    graphs = [getattr(owner, str(body.target)).graph for body in node.all_input_nodes[:2]]
    if not any(collective(inner, "all_to_all_single") for inner in graphs[0].nodes):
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
        if is_input or ((call := match(node, _UNCHANGED)) and call["self"] in inputs):
            inputs.add(node)
        elif (call := collective(node, "all_to_all_single")) and exchange is None and call["input"] in inputs:
            exchange = recognize(node)
            arrived.add(node)
        elif (call := collective(node, "wait_tensor")) and call["tensor"] in arrived:
            arrived.add(node)
        elif (call := match(node, {aten.copy_: "self src"})) and call["src"] in arrived and call["self"] not in inputs:
            target, source = fake(node), fake(call["src"])
            if target.dtype != source.dtype or not same_sizes(target.shape, source.shape):
                return None
            arrived |= {node, call["self"]}
        elif not _is_harmless(node):
            return None
    return None


def _is_harmless(node: fx.Node) -> bool:
    if is_check(node) or is_scalar(node) or node.target is set_grad_enabled:
        return True
    return call_of(node).family in _BUFFERS or match(node, _UNCHANGED) is not None
