"""The view through which passes read a node: one dialect, however the call was spelled.

    x.sum(axis=1), torch.sum(input=x, dim=[1])  ->  aten.sum.dim_IntList(self=x, dim=[1], keepdim=False, dtype=None)
    x[:n], x[0:n, ...]                          ->  aten.slice.Tensor(self=x, dim=0, start=0, end=n, step=1)

Reading changes nothing, so a graph in which no pass finds anything stays as it was made.
"""

import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from jagfuse.ir.compat.operators import OpOverload, OpOverloadPacket, schema_of
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.modes import Mode, is_check, is_switch, mode_of
from jagfuse.ir.replay import Replay, is_traced, replay
from jagfuse.ir.row_loop import row_loop
from jagfuse.ir.symbols import fake

aten = torch.ops.aten

Forms = Mapping[Any, str]
"""What a pass looks for: each operator, with or without its overload, and the arguments that the pass understands."""

_CACHE = "jagfuse_call"
_TENSOR_API = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"),
}
"""The modules whose functions do nothing but call operators."""
_AUTOGRAD_METHODS = ("backward", "register_hook", "retain_grad", "register_post_accumulate_grad_hook")
_UPDATE_STATISTICS = (
    aten.batch_norm_update_stats,
    aten.batch_norm_gather_stats,
    aten.batch_norm_gather_stats_with_counts,
)


class Effects(NamedTuple):
    steps: tuple[Any, ...] | None
    writes: tuple[fx.Node, ...] = ()


_NONE, _UNKNOWN = Effects(()), Effects(None)


@dataclass(frozen=True)
class Call:
    node: fx.Node
    evident: Effects | None
    """None for a Python function of several operators. Those are found only when asked for, by running it."""
    op: Any = None
    """The operator. For a call that is no single one, the Python function, if its arguments have names."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """By name, with the defaults filled in. One node may stand in several."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def family(self) -> Any:
        """The operator without its overload."""
        return getattr(self.op, "overloadpacket", self.op)

    @property
    def steps(self) -> tuple[Any, ...] | None:
        """The operators that it runs. None if that is not known, and then it may do anything."""
        return self._effects.steps

    @property
    def writes(self) -> tuple[fx.Node, ...]:
        """The inputs that those operators change."""
        return self._effects.writes

    @functools.cached_property
    def _effects(self) -> Effects:
        return self.evident or _effects_of(self.node)

    @property
    def mode(self) -> Mode:
        return mode_of(self.node)

    def edited(self, changes: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `args` and `kwargs` with which the operator makes this call, but for the arguments in `changes`."""
        given, declared = {**self.arguments, **changes}, schema_of(self.op).arguments
        keywords = (each for each in declared if each.kwarg_only and given[each.name] != each.default_value)
        return (
            tuple(given[each.name] for each in declared if not each.kwarg_only),
            {each.name: given[each.name] for each in keywords},
        )


def call_of(node: fx.Node) -> Call:
    spelling = (node.op, node.target, node.args, node.kwargs)
    cached = vars(node).get(_CACHE)
    if cached is None or not all(map(operator.is_, cached[0], spelling)):
        mode_of(node)  # Now, since passes turn gradients off while they compute with fake values.
        cached = vars(node)[_CACHE] = spelling, _resolve(node)
    return cached[1]


def match(node: Any, forms: Forms) -> Call | None:
    """The call, if it has one of `forms`, and each argument that the form does not list is at its default."""
    if not isinstance(node, fx.Node):
        return None
    call = call_of(node)
    if (listed := forms.get(call.op, forms.get(call.family))) is None:
        return None
    others, defaults = call.arguments.keys() - listed.split(), _defaults(call.op)
    return call if all(name in defaults and call[name] == defaults[name] for name in others) else None


def _defaults(op: Any) -> dict[str, Any]:
    if isinstance(op, OpOverload):
        return {each.name: each.default_value for each in schema_of(op).arguments if each.has_default_value()}
    return {name: each.default for name, each in inspect.signature(op, follow_wrapped=False).parameters.items()}


def _resolve(node: fx.Node) -> Call:
    target: Any = node.target
    if not node.op.startswith("call_"):
        return Call(node, _NONE)
    if node.op == "call_module" or target is row_loop:
        return Call(node, _UNKNOWN)
    if isinstance(target, OpOverloadPacket) and len(overloads := target.overloads()) == 1:
        target = getattr(target, overloads[0])
    if isinstance(target, OpOverload):
        return _of_operator(node, target, node.args, node.kwargs)
    if target in (operator.getitem, operator.setitem):
        return _of_subscript(node)
    module = getattr(target, "__module__", None) or ""
    values = tree_leaves([fake(each) for each in (node, *node.all_input_nodes)])
    is_torchs = module.partition(".")[0] in ("torch", "_operator", "builtins", "math") or node.op == "call_method"
    is_inert = is_check(node) or is_switch(node) or not any(isinstance(each, Tensor) for each in values)
    if module.startswith("jagfuse") or (is_torchs and is_inert):
        return _of_function(node, _NONE)
    if target == "requires_grad_":
        return Call(node, Effects((aten.requires_grad_.default,), tuple(node.all_input_nodes[:1])))
    is_method = node.op == "call_method" and target not in _AUTOGRAD_METHODS
    if is_method or module in _TENSOR_API or target is getattr or isinstance(target, OpOverloadPacket):
        return _of_replay(node, replay(node, computes=False))
    return _of_function(node, _UNKNOWN)


def _of_replay(node: fx.Node, record: Replay | None) -> Call:
    if record and not record.steps:
        source = record.as_nodes(record.result)  # As `contiguous` gives when it has nothing to do.
        is_input = isinstance(source, fx.Node) and isinstance(fake(source), Tensor)
        return _of_operator(node, aten.alias.default, (source,), {}) if is_input else _of_function(node, _NONE)
    if record and record.is_one_call:
        op, args, kwargs, _ = record.steps[0]
        args, kwargs = record.as_nodes((args, kwargs))
        if not any(map(is_traced, tree_leaves((args, kwargs)))):
            return _of_operator(node, op, args, kwargs)
    return _of_function(node, None if inspect.isfunction(node.target) else _effects_of(node))


def _effects_of(node: fx.Node) -> Effects:
    if (record := replay(node, computes=True)) is None:
        return _UNKNOWN
    changed = [each for step in record.steps for each in _changed(step.op, bind(*step[:3]))]
    writes = [source for each in changed if isinstance(each, Tensor) for source in record.viewed_by(each)]
    # A tensor that came in a tuple has no node of its own.
    tuples = [each for each in node.all_input_nodes if changed and isinstance(fake(each), tuple | list)]
    return Effects(tuple(step.op for step in record.steps), (*writes, *tuples))


def _of_operator(node: fx.Node, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    arguments = bind(op, args, kwargs)
    if op is aten.slice.Tensor and arguments["start"] is None:
        arguments["start"] = 0
    writes = tuple(each for each in _changed(op, arguments) if isinstance(each, fx.Node))
    return Call(node, Effects((op,), writes), op, arguments)


def _of_function(node: fx.Node, effects: Effects | None) -> Call:
    if not inspect.isfunction(node.target):
        return Call(node, effects)
    bound = inspect.signature(node.target, follow_wrapped=False).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return Call(node, effects, node.target, bound.arguments)


def _of_subscript(node: fx.Node) -> Call:
    """Read here, and not replayed: torch leaves out a slice that happens to cover its dimension."""
    source: Any
    source, key, *value = node.args
    if not isinstance(tensor := fake(source), Tensor):
        return Call(node, _UNKNOWN) if value else Call(node, _NONE, part, {"parts": source, "place": key})
    keys = key if isinstance(key, tuple) else (key,)
    if value:
        arguments = {"self": source, "keys": keys, "value": value[0]}
        return Call(node, Effects((aten.index_put_.default,), (source,)), assign, arguments)
    picks = [(dim, each) for dim, each in enumerate(keys) if each is not Ellipsis and each != slice(None)]
    if len(picks) == 1:
        ((dim, pick),) = picks
        dim += tensor.dim() - len(keys) if Ellipsis in keys[:dim] else 0
        if isinstance(pick, slice):
            return _of_operator(node, aten.slice.Tensor, (source, dim, pick.start, pick.stop, pick.step or 1), {})
        if type(fake(pick)) in (int, torch.SymInt):
            return _of_operator(node, aten.select.int, (source, dim, pick), {})
    step = aten.alias.default if all(map(_is_basic, keys)) else aten.index.Tensor
    return Call(node, Effects((step,)), subscript, {"self": source, "keys": keys})


def _is_basic(key: Any) -> bool:
    return key is None or key is Ellipsis or isinstance(key, slice) or type(fake(key)) in (int, torch.SymInt)


def subscript(self: Tensor, keys: tuple[Any, ...]) -> Tensor:
    """The `op` of a subscript that is neither one slice nor one integer."""
    return self[keys]


def part(parts: Sequence[Any], place: Any) -> Any:
    """The `op` of a subscript of anything but a tensor, such as the results of a `split`."""
    return parts[place]


def assign(self: Tensor, keys: tuple[Any, ...], value: Any) -> None:
    """The `op` of an assignment to a subscript."""
    self[keys] = value


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, with the defaults filled in."""
    declared = schema_of(op).arguments
    given = dict(zip((each.name for each in declared), args, strict=False))
    return {each.name: each.default_value for each in declared} | given | dict(kwargs)


def _changed(op: Any, arguments: Mapping[str, Any]) -> list[Any]:
    """A schema does not own up to the running statistics that a normalisation updates."""
    names = [each.name for each in schema_of(op).arguments if each.alias_info is not None and each.alias_info.is_write]
    if op.namespace == "aten" and "running_mean" in arguments:
        trains = arguments.get("training") or arguments.get("use_input_stats")
        names += ["running_mean", "running_var"] if trains or op.overloadpacket in _UPDATE_STATISTICS else []
    return tree_leaves([arguments[name] for name in names]) if names else []
