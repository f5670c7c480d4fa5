"""What a node of a torch-level graph does besides computing its value, which decides how far it may move."""

import inspect
import operator
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from jagfuse.ir.symbols import fake

_IN_PLACE = re.compile(r"(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift|matmul))(__)?")
_RANDOM = re.compile(
    r"rand|dropout|bernoulli|multinomial|poisson|binomial|rrelu|gumbel|attention|fractional|lstm|gru|rnn|sample|_gamma"
    r"|seed|rng|^(log_)?normal_?$|^(uniform|exponential|cauchy|geometric)_$"
)
_CHECK = re.compile(r"_assert|_check|sym_constrain_range|require$")
_SWITCH = re.compile(
    r"_?(enter|exit)_|__(enter|exit)__|_?set_(?!$)|.*_(increment|decrement)_nesting|_?(push|pop)_|_sdpa_kernel"
    r"|.*(stream|event)|_saved_tensors_hooks"
)
_KEEP_STATISTICS = ("batch_norm", "instance_norm", "obs_fake_quant")
_RESHAPES_IN_PLACE = {
    *("unsqueeze_", "squeeze_", "t_", "transpose_", "swapdims_", "swapaxes_"),
    *("resize_", "resize_as_", "as_strided_", "set_", "detach_", "requires_grad_"),
}
_KNOWN_PACKAGES = {"torch", "_operator", "builtins", "math", "jagfuse"}
_KNOWN_NAMESPACES = re.compile(r"aten|prims|jagfuse|_?c10d.*")

REPLAYABLE_SWITCHES = {
    *("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode")
}


def name_of(node: Any) -> str:
    """`sum` for `x.sum()`, `torch.sum` and `aten.sum.dim_IntList` alike, and "" for what is not a call.

    A user's own `sum` may do anything, so it has its package in front.
    """
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    if node.op == "call_method":
        return str(node.target)
    name, package = getattr(node.target, "__name__", "").split(".")[0], _package_of(node)
    is_known = _KNOWN_NAMESPACES.fullmatch(package) if _is_operator(node) else package in _KNOWN_PACKAGES
    return name if is_known else f"{package}.{name}"


def _package_of(node: fx.Node) -> str:
    """For an operator, its namespace."""
    module = getattr(node.target, "__module__", None) or "torch"
    return module.removeprefix("torch._ops.").split(".")[0]


def is_stock(node: fx.Node) -> bool:
    """Whether the name of this call says what it does, which a user's own function or op need not."""
    if isinstance(node.target, torch._ops.HigherOrderOperator) or node.op == "call_module":
        return False
    return _package_of(node) in (("aten", "prims") if _is_operator(node) else _KNOWN_PACKAGES)


def arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of a call to a Python function or an operator, by name, with the defaults filled in."""
    if isinstance(node.target, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        overload: Any = getattr(node.target, "default", node.target)
        declared = overload._schema.arguments
        given = dict(zip((argument.name for argument in declared), node.args, strict=False))
        return {argument.name: argument.default_value for argument in declared} | given | dict(node.kwargs)
    assert callable(node.target)
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def storages(node: fx.Node) -> set[int]:
    """Names the memory of the tensors in a node's value. Views share a name."""
    value = fake(node)
    found, pending = set(), [value] if isinstance(value, Tensor) else tree_leaves(value)
    while pending:
        if not isinstance(tensor := pending.pop(), Tensor):
            continue
        if is_traceable_wrapper_subclass(tensor):
            pending += [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        elif torch._C._has_storage(tensor):
            found.add(tensor.untyped_storage()._cdata)
        else:
            found.add(id(tensor))
    return found


def written(node: fx.Node) -> list[fx.Node]:
    """The inputs that `node` may write to."""
    if not node.op.startswith("call_"):
        return []
    name, target = name_of(node), node.target
    if isinstance(target, torch._ops.OpOverload):
        changed = [a.name for a in target._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
        return _nodes(arguments(node)[argument] for argument in changed) if changed else []
    if isinstance(target, torch._ops.OpOverloadPacket) and not is_stock(node):
        mutable = any(getattr(target, overload)._schema.is_mutable for overload in target.overloads())
        return node.all_input_nodes if mutable else []
    if not is_stock(node):
        return node.all_input_nodes
    if name.endswith(_KEEP_STATISTICS):
        return _statistics(node)
    if _IN_PLACE.fullmatch(name) or (re.search("[^_]_$", name) and getattr(operator, name, None) is not target):
        return _nodes(node.args[:1] or node.kwargs.values())
    if inspect.isfunction(target) and target.__module__ == "torch.nn.functional":
        given = arguments(node)
        if given.get("max_norm") is not None:
            return _nodes([given["weight"]])
        if given.get("inplace"):
            return _nodes([given["input"]])
    return _nodes([node.kwargs.get("out")])


def _statistics(node: fx.Node) -> list[fx.Node]:
    """The running statistics that a normalisation updates."""
    if node.target in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm):
        given = arguments(node)
        is_training = given.get("training") or given.get("use_input_stats")
        return _nodes([given["running_mean"], given["running_var"]]) if is_training else []
    return node.all_input_nodes[1:]


def expose_writes(module: fx.GraphModule) -> None:
    """Makes the version of each fake tensor say whether the graph changes it. Call this once, before the passes.

    Torch does not count a write by an operator that is defined by its schema, by a `_foreach` function, or to a
    running statistic. It counts one through `.data` for that alias alone.
    """
    graphs = [module.graph, *(node.meta["body"].graph for node in module.graph.nodes if "body" in node.meta)]
    nodes = [node for graph in graphs for node in graph.nodes]
    hidden: set[int] = set()
    stale: list[Tensor] = []
    for node in nodes:
        name = name_of(node)
        if name == "_get_data_attr":
            hidden |= storages(node) if fake(node)._version else set()
        elif _is_operator(node) or name.startswith("_foreach_") or name.endswith(_KEEP_STATISTICS):
            hidden = hidden.union(*map(storages, written(node)))
    counted = {storage for node in nodes if has_changed(node) for storage in storages(node)}
    for node in nodes:
        if (hidden | counted if name_of(node) == "_get_data_attr" else hidden) & storages(node):
            stale += [each for each in tree_leaves(fake(node)) if isinstance(each, Tensor) and not each.is_inference()]
    torch.autograd.graph.increment_version(stale)


def has_changed(node: fx.Node) -> bool:
    """Whether a tensor in the node's value may be written, anywhere in the graph."""
    tensors = [each for each in tree_leaves(fake(node)) if isinstance(each, Tensor)]
    return any(each.is_inference() or each._version for each in tensors)


def is_opaque(node: fx.Node) -> bool:
    return node.op.startswith("call_") and not is_stock(node) and not _is_operator(node)


def is_random(node: fx.Node) -> bool:
    return _may_hold(node, is_random) if not is_stock(node) else bool(_RANDOM.search(name_of(node)))


def is_collective(node: fx.Node) -> bool:
    if "c10d" in (getattr(node.target, "__module__", None) or ""):
        return name_of(node) != "wait_tensor"
    if "jagfuse.ir.exchange" in (getattr(node.target, "__module__", None) or ""):
        return True
    return _may_hold(node, is_collective) or name_of(node) in ("prim_redistribute", "redistribute", "full_tensor")


def is_check(node: fx.Node) -> bool:
    return bool(_CHECK.match(name_of(node)))


def is_switch(node: fx.Node) -> bool:
    """Whether the node changes how later ones run, as entering `no_grad` or autocast does."""
    return bool(_SWITCH.match(name_of(node))) and not isinstance(fake(node), Tensor)


def why_not_divisible(nodes: Iterable[fx.Node]) -> str:
    """Why a graph cannot be compiled in parts with calls between them, or "" if it can."""
    for node in nodes:
        if name_of(node) in _RESHAPES_IN_PLACE:
            return f"the graph changes a tensor's shape or autograd state in place, with {name_of(node)}"
        if node.target is torch.autograd.grad or name_of(node) == "_grad_increment_nesting":
            return "the graph takes a gradient inside itself"
    return ""


def _is_operator(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def _may_hold(node: fx.Node, test: Any) -> bool:
    """A higher-order op does what its subgraphs do, and an unknown function may do anything."""
    if not is_opaque(node):
        return False
    owner = node.graph.owning_module
    parts = [operator.attrgetter(str(part.target))(owner) for part in node.all_input_nodes if part.op == "get_attr"]
    graphs = [part.graph for part in parts if isinstance(part, fx.GraphModule)]
    return not graphs or any(test(inner) for graph in graphs for inner in graph.nodes)


def _nodes(values: Iterable[Any]) -> list[fx.Node]:
    return [leaf for leaf in tree_leaves(list(values)) if isinstance(leaf, fx.Node)]
