"""What a node does besides computing its value, which decides how far it may move."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from jagfuse.ir.calls import call_of
from jagfuse.ir.compat.operators import HigherOrderOperator, OpOverload, OpOverloadPacket
from jagfuse.ir.compat.targets import enter_functional_grad, get_data
from jagfuse.ir.compat.tensors import has_storage, storage_id, version_of
from jagfuse.ir.modes import KNOWN_SWITCHES
from jagfuse.ir.replay import tensors_in, unwrapped
from jagfuse.ir.symbols import fake

aten = torch.ops.aten

_KNOWN_PACKAGES = {"torch", "_operator", "builtins", "math", "jagfuse"}
_DTENSOR_EXCHANGES = ("prim_redistribute", "redistribute", "full_tensor")

REPLAYABLE_SWITCHES = {switch.__name__ for switch in KNOWN_SWITCHES}


def name_of(node: Any) -> str:
    """`sum` for `x.sum()`, `torch.sum` and `aten.sum.dim_IntList` alike, and "" for what is not a call.

    A user's own `sum` has its package in front. A name is for people: to learn what a call does, ask `call_of`.
    """
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    if node.op == "call_method":
        return str(node.target)
    name, package = getattr(node.target, "__name__", "").split(".")[0], _package_of(node)
    known = ("aten", "prims", "jagfuse") if _is_operator(node) else _KNOWN_PACKAGES
    return name if package in known or "c10d" in package else f"{package}.{name}"


def _package_of(node: fx.Node) -> str:
    """The top-level package of the node's function, or the namespace of its operator."""
    module = getattr(node.target, "__module__", None) or "torch"
    return module.removeprefix("torch._ops.").split(".")[0]


def is_stock(node: fx.Node) -> bool:
    """Whether it calls a function or operator of torch's own, with no user code in it."""
    if isinstance(node.target, HigherOrderOperator) or node.op == "call_module":
        return False
    return _package_of(node) in (("aten", "prims") if _is_operator(node) else _KNOWN_PACKAGES)


def is_opaque(node: fx.Node) -> bool:
    return node.op.startswith("call_") and not is_stock(node) and not _is_operator(node)


def storages(node: fx.Node) -> set[int]:
    """Names the memory of the tensors in a node's value. Views share a name."""
    tensors = (inner for each in tensors_in(fake(node)) for inner in unwrapped(each))
    return {storage_id(each) if has_storage(each) else id(each) for each in tensors}


def written(node: fx.Node) -> list[fx.Node]:
    """The inputs that `node` may write to."""
    call = call_of(node)
    return node.all_input_nodes if call.steps is None else list(call.writes)


def evident_writes(node: fx.Node) -> tuple[fx.Node, ...]:
    """The writes that are known without running a Python function, which is cheap enough for every node."""
    return effects.writes if (effects := call_of(node).evident) else ()


def overwritten_by(nodes: Iterable[fx.Node]) -> set[int]:
    """The `storages` that `nodes` write to. An unknown call is taken to write each operand that ever changes."""
    targets = (each for node in nodes for each in written(node) if call_of(node).writes or has_changed(each))
    return set().union(*map(storages, targets))


def expose_writes(module: fx.GraphModule) -> None:
    """Makes the version of each fake tensor say whether the graph changes it. Call this once, before the passes.

    Torch does not count a write by an operator that is defined by its schema, by a `_foreach` function, or to a
    running statistic. It counts one through `.data` for that alias alone.
    """
    graphs = [module.graph, *(node.meta["body"].graph for node in module.graph.nodes if "body" in node.meta)]
    nodes = [node for graph in graphs for node in graph.nodes]
    targets = [each for node in nodes if not changes_metadata(node) for each in evident_writes(node)]
    aliases = [node for node in nodes if node.target is get_data]
    hidden = set[int]().union(*map(storages, [*targets, *filter(has_changed, aliases)]))
    counted = set[int]().union(*map(storages, filter(has_changed, nodes))) if aliases else set()
    stale = [node for node in nodes if hidden & storages(node)] if hidden else []
    stale += [node for node in aliases if counted & storages(node)]
    tensors = tensors_in([*map(fake, stale)])
    torch.autograd.graph.increment_version([each for each in tensors if not each.is_inference()])


def has_changed(node: fx.Node) -> bool:
    """Whether a tensor in the node's value may be written, anywhere in the graph."""
    return any(each.is_inference() or version_of(each) for each in tensors_in(fake(node)))


def changes_metadata(node: fx.Node) -> bool:
    """Whether it changes a tensor's shape or autograd state in place. A fake value shows only the final state."""
    steps = (call_of(node).steps or ()) if evident_writes(node) else ()
    return any(torch.Tag.inplace_view in op.tags or op is aten.requires_grad_.default for op in steps)


def is_random(node: fx.Node) -> bool:
    if (steps := call_of(node).steps) is None:
        return not is_opaque(node) or _may_hold(node, is_random)
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in steps)


def is_collective(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None) or ""
    if "c10d" in module:
        return name_of(node) != "wait_tensor"
    return module == "jagfuse.ir.exchange" or name_of(node) in _DTENSOR_EXCHANGES or _may_hold(node, is_collective)


def why_not_divisible(nodes: Iterable[fx.Node]) -> str:
    """Why a graph cannot be compiled in parts with calls between them, or "" if it can."""
    for node in nodes:
        if changes_metadata(node):
            return f"the graph changes a tensor's shape or autograd state in place, with {name_of(node)}"
        if node.target in (torch.autograd.grad, enter_functional_grad):
            return "the graph takes a gradient inside itself"
    return ""


def _is_operator(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload | OpOverloadPacket)


def _may_hold(node: fx.Node, test: Callable[[fx.Node], bool]) -> bool:
    """A higher-order op does what its subgraphs do, and an unknown function may do anything."""
    if not is_opaque(node):
        return False
    owner = node.graph.owning_module
    parts = [operator.attrgetter(str(part.target))(owner) for part in node.all_input_nodes if part.op == "get_attr"]
    graphs = [part.graph for part in parts if isinstance(part, fx.GraphModule)]
    return not graphs or any(test(inner) for graph in graphs for inner in graph.nodes)
