"""Finds the operators that one call of torch's Python API makes, by making the call again on stand-ins.

Autograd and autocast are off meanwhile, so `linear` and `reshape` arrive whole, as in a pre-dispatch trace.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from jagfuse.ir.compat.dispatch import (
    FakeTensor,
    TorchDispatchMode,
    below_autograd,
    enable_python_dispatcher,
    is_traceable_wrapper_subclass,
    without_autocast,
    without_modes,
    without_python_dispatch,
)
from jagfuse.ir.compat.operators import schema_of
from jagfuse.ir.compat.trees import tree_leaves, tree_map_only
from jagfuse.ir.diagnostics import log
from jagfuse.ir.symbols import SYMBOLIC, expression, fake, memory

aten = torch.ops.aten

_QUERIES = ("sym_", "dim.", "is_contiguous", "is_non_over", "is_strides")
_READS = (aten.item.default, aten._local_scalar_dense.default)


class Step(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass
class Replay:
    steps: list[Step] = field(default_factory=list)
    result: Any = None
    inputs: list[tuple[Any, fx.Node]] = field(default_factory=list)
    """Each stand-in, and each number that was read from one, with its node."""

    def as_nodes(self, value: Any) -> Any:
        """`value`, with the node in place of each input."""
        nodes = {_key(each): node for each, node in reversed(self.inputs)}
        return map_aggregate(value, lambda each: nodes.get(_key(each), each) if is_traced(each) else each)

    def viewed_by(self, tensor: Tensor) -> list[fx.Node]:
        place = memory(tensor)
        return [node for each, node in self.inputs if each is tensor or (place is not None and memory(each) == place)]

    @property
    def is_one_call(self) -> bool:
        """Whether the call made one step, and gave its result as it was."""
        if len(self.steps) != 1:
            return False
        step, results = self.steps[0], tensors_in(self.result)
        given = tensors_in(step.result)
        is_same = len(given) == len(results) and all(left is right for left, right in zip(given, results, strict=True))
        return schema_of(step.op).is_mutable or (is_same and not any(each.requires_grad for each in results))


def is_traced(value: Any) -> bool:
    return isinstance(value, (Tensor, *SYMBOLIC))


def replay(node: fx.Node, computes: bool) -> Replay | None:
    """What the call of `node` dispatches, or None if torch cannot make it again.

    Most calls are one operator, whose result the node already holds. Without `computes`, any other gives None.
    """
    tensors = tensors_in([fake(each) for each in (*node.all_input_nodes, node)])
    fakes = [inner for each in tensors for inner in unwrapped(each)]
    if not fakes or not all(isinstance(each, FakeTensor) for each in fakes):  # As inside `vmap` or `grad`.
        return None
    with _below_autograd(fakes[0].fake_mode):
        return _run(node, computes)


def replay_function(function: Callable[[], Any], mode: Any) -> Replay | None:
    """What `function` dispatches, on tensors that are fakes of `mode`."""
    with _below_autograd(mode):
        return _recorded(function, _Recorder(Replay(), None, True))


@contextlib.contextmanager
def _below_autograd(mode: Any) -> Iterator[None]:
    symbols = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    with (
        without_modes(),
        without_autocast(),
        below_autograd(),
        torch.no_grad(),
        enable_python_dispatcher(),
        symbols,
        mode,
    ):
        yield


def _run(node: fx.Node, computes: bool) -> Replay | None:
    values = {source: tree_map_only(Tensor, stand_in, fake(source)) for source in node.all_input_nodes}
    record = Replay(inputs=[(value, source) for source, value in values.items() if is_traced(value)])
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    function: Any = getattr(args[0], str(node.target), None) if node.op == "call_method" else node.target
    return _recorded(
        lambda: function(*args[node.op == "call_method" :], **kwargs), _Recorder(record, fake(node), computes)
    )


def _recorded(function: Callable[[], Any], recorder: "_Recorder") -> Replay | None:
    try:
        with recorder:
            recorder.record.result = function()
    except Exception as error:  # Any function may be given what it does not expect, and may raise what it likes.
        log.debug("a call cannot be replayed: %s", error)
        return None
    return recorder.record


class _Recorder(TorchDispatchMode):
    def __init__(self, record: Replay, known: Any, computes: bool) -> None:
        super().__init__()
        self.record, self._computes = record, computes
        self._known = tree_map_only(Tensor, stand_in, known)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, record = kwargs or {}, self.record
        if op.namespace == "prim" or op.__name__.startswith(_QUERIES):
            return op(*args, **kwargs)
        if op in _READS and tensors_in(self._known) and isinstance(source := record.as_nodes(args[0]), fx.Node):
            record.inputs.append((number := op(*args), source))  # A 0-d tensor was given for a number.
            return number
        if op is aten.detach.default and record.steps and _is_creation(record.steps[-1], args[0]):
            return args[0]
        if record.steps and not self._computes:
            raise NotImplementedError("there are several operators")
        result = op(*args, **kwargs) if self._computes else self._known if schema_of(op).returns else None
        record.steps.append(Step(op, args, kwargs, result))
        return result


def _is_creation(step: Step, tensor: Tensor) -> bool:
    """Whether `step` made `tensor` as `zeros` does. Torch detaches what such a function gives."""
    takes_options = any(argument.name == "pin_memory" for argument in schema_of(step.op).arguments)
    return step.result is tensor and takes_options and step.op.overloadpacket not in (aten.to, aten._to_copy)


def stand_in(tensor: Tensor) -> Tensor:
    """Like `tensor`, which must not see what the call does."""
    if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach()
    with without_python_dispatch():  # A tenth of what `detach` costs on a fake.
        blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(tensor.fake_mode, blank, tensor.fake_device)


def unwrapped(tensor: Any) -> list[Any]:
    """The plain tensors that a subclass, such as a nested tensor, is made of."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for each in parts if isinstance(each, Tensor) for inner in unwrapped(each)]


def _key(value: Any) -> Hashable:
    return expression(value) if isinstance(value, SYMBOLIC) else (id(value),)


def tensors_in(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [each for each in tree_leaves(value) if isinstance(each, Tensor)]
