"""Reads a graph as a functional ATen program, and leaves it as it is.

Python functions such as `multi_head_attention_forward` are taken apart, a write makes a new value, and equal masks
are one value. Whatever is not understood is a value with no operator, which needs all of its operands.
"""

import contextlib
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.calls import bind, call_of, part
from jagfuse.ir.compat.dispatch import without_modes
from jagfuse.ir.compat.operators import OpOverload, schema_of
from jagfuse.ir.compat.trees import tree_map_only
from jagfuse.ir.effects import overwritten_by, storages
from jagfuse.ir.jagged import PLAIN_DTYPES
from jagfuse.ir.modes import mode_of
from jagfuse.ir.replay import Replay, Step, replay, replay_function, stand_in, tensors_in
from jagfuse.ir.symbols import fake, fake_mode_of, memory
from jagfuse.passes.padding.masked import spellings
from jagfuse.passes.padding.masked.values import Value, returned, values_in
from jagfuse.passes.shared.forms import SHAPE_SLOTS, reads_only_shape
from jagfuse.passes.shared.nodes import is_plain

aten = torch.ops.aten

_COSTLY = (
    *(aten.linear, aten.matmul, aten.addmm, aten.scaled_dot_product_attention),
    *(aten.embedding, aten.conv1d, aten.conv2d, aten.convolution, aten.lstm, aten.gru),
)


class _NotUnderstood(Exception):
    pass


class Mirror:
    def __init__(self, graph: fx.Graph) -> None:
        self.bound: defaultdict[fx.Node, dict[fx.Node, Any]] = defaultdict(dict)
        """For each node: the nodes that have a new value after it. Those are itself, and what it writes to."""
        self._all: list[Value] = []
        self._current: dict[fx.Node, Any] = {}
        self._sharing: defaultdict[int, list[fx.Node]] = defaultdict(list)
        self._masks: dict[str, Any] = {}
        for node in graph.nodes:
            self._node = node
            self._read(node)
        self.values = _needed(self._all)
        """In order, and without those that reach no result."""

    def _read(self, node: fx.Node) -> None:
        sources = [each for each in node.all_input_nodes if values_in(self._current[each])]
        if node.op == "output":
            for source in sources:
                self._return(source)
        elif not tensors_in(fake(node)) and all(reads_only_shape(node, each) for each in sources):
            self._current[node] = fake(node)
        else:
            count = len(self._all)
            with contextlib.suppress(_NotUnderstood):
                return self._understand(node)
            if self._all[count:]:
                del self._all[count:]
                self._masks = {key: value for key, value in self._masks.items() if value.node is not node}
            self._give_up(node)

    def _return(self, source: fx.Node) -> None:
        results: Any = self._node.args[0]
        value, position = self._current[source], results.index(source) if source in results else 0
        if isinstance(value, Value) and is_plain(value.fake):
            self.bound[self._node][source] = self._add(returned, {"self": value, "position": position}, value.fake)
        else:
            self._add(None, {"operands": value}, None)

    def _understand(self, node: fx.Node) -> None:
        call, operands = call_of(node), [*map(fake, node.all_input_nodes)]
        if not all(is_plain(each) and each.dtype in PLAIN_DTYPES for each in tensors_in([fake(node), operands])):
            raise _NotUnderstood
        arguments: Any = fx.map_arg(call.arguments, self._current.__getitem__)
        writes: dict[fx.Node, Value] = {}
        if call.op is part:
            parts = arguments["parts"]
            result = self._add(part, dict(arguments), fake(node)) if isinstance(parts, Value) else part(**arguments)
        elif isinstance(call.op, OpOverload):
            result = self._call(call.op, dict(arguments), fake(node))
            writes = dict.fromkeys(call.writes, result)
        elif call.evident is None or call.steps:
            record = replay(node, computes=True) or _give_up()
            given = {source: tensor for tensor, source in record.inputs if isinstance(fake(source), Tensor)}
            known = {id(tensor): self._current[source] for source, tensor in given.items()}
            result = self._inline(record, known)
            writes = {each: known[id(tensor)] for each, tensor in given.items()}
            writes = {source: value for source, value in writes.items() if value is not self._current[source]}
        else:
            raise _NotUnderstood
        if node.meta.get("unbacked_bindings") and getattr(result, "op", None) is not aten.index.Tensor:
            raise _NotUnderstood
        for alias, value in [(alias, value) for target, value in writes.items() for alias in self._aliases(target)]:
            self._bind(alias, value)
        self._bind(node, result)

    def _give_up(self, node: fx.Node) -> None:
        written = overwritten_by([node])
        aliases = list(dict.fromkeys(each for storage in written for each in self._sharing[storage]))
        operands = [self._current[each] for each in (*node.all_input_nodes, *aliases)]
        for each in (*aliases, node):
            value = self._add(None, {"operands": operands}, fake(each))
            value.learns, value.is_given = any(t.requires_grad for t in tensors_in(value.fake)), True
            self._bind(each, value)
        if not tensors_in(fake(node)):
            self._current[node] = fake(node)

    def _aliases(self, target: fx.Node) -> list[fx.Node]:
        """The nodes that are `target` by another name. Nothing may read any other view of its memory later."""
        sharing, own = [each for storage in storages(target) for each in self._sharing[storage]], self._current[target]
        others = [each for each in sharing if self._current[each] is not own]
        is_seen = any(user > self._node for each in others for user in each.users)
        is_outside = any(each.op in ("placeholder", "get_attr") for each in sharing)
        if is_seen or is_outside or (own.learns and not mode_of(self._node).grad):
            raise _NotUnderstood
        for each in others:
            self._release(each)
        return [each for each in sharing if each not in others]

    def _release(self, node: fx.Node) -> None:
        for value in values_in(self._current[node]):
            if value.holder is node and value.overwritten_at is None:
                value.overwritten_at = self._node

    def _bind(self, node: fx.Node, value: Any) -> None:
        if node in self._current:
            self._release(node)
        else:
            for storage in storages(node):
                self._sharing[storage].append(node)
        self._current[node] = self.bound[self._node][node] = value
        if isinstance(value, Value) and value.holder is None:
            value.holder, value.fake = node, fake(node)

    def _inline(self, record: Replay, known: dict[int, Any]) -> Any:
        """The result of a recorded call. `known` has the value of each tensor by its `id`, and is kept up to date."""
        tensors = [each for each, _ in record.inputs]

        def value_of(tensor: Tensor) -> Value:
            return known.get(id(tensor)) or _give_up()

        for step in record.steps:
            op, args, kwargs, result = _without_constants(step)
            if schema_of(op).is_mutable and any(
                each is not result and memory(each) == memory(result) for each in tensors
            ):
                raise _NotUnderstood
            value = self._call(op, tree_map_only(Tensor, value_of, bind(op, args, kwargs)), result)
            if isinstance(value, Value) and not isinstance(result, Tensor):
                value = [self._add(part, {"parts": value, "place": at}, each) for at, each in enumerate(result)]
            known |= zip(map(id, tensors_in(result)), [value] if isinstance(value, Value) else value, strict=True)
            tensors += tensors_in(result)
        return tree_map_only(Tensor, value_of, record.result)

    def _call(self, op: Any, arguments: dict[str, Any], result: Any) -> Any:
        results = result if isinstance(result, tuple | list) else [result]
        if op.namespace != "aten" or not all(isinstance(each, Tensor) for each in results):
            raise _NotUnderstood
        if "running_mean" in arguments or arguments.get("generator") is not None:
            raise _NotUnderstood
        if schema_of(op).is_mutable:
            if not isinstance(result, Tensor) or sum(bool(each.alias_info) for each in schema_of(op).arguments) > 1:
                raise _NotUnderstood
            changed = self._call(spellings.out_of_place(op) or _give_up(), arguments, result)
            is_promoted = any(each.tensor.dtype not in (result.dtype, torch.bool) for each in values_in(arguments))
            return self._add(aten._to_copy.default, _cast(changed, result), result) if is_promoted else changed
        if slot := SHAPE_SLOTS.get(op.overloadpacket):
            arguments[slot] = self._blank(arguments[slot].tensor)
        if (source := spellings.unchanged(op, arguments, result)) and (mode_of(self._node).grad or not source.learns):
            return source
        if function := spellings.simpler(op, arguments):
            return self._respell(function, Value(self._node, op, arguments, result))
        return self._add(op, arguments, result)

    def _respell(self, function: Any, call: Value) -> Any:
        tensors = {operand: stand_in(operand.tensor) for operand in call.operands}
        arguments = call.given(lambda _, operand: tensors[operand])
        record = replay_function(lambda: call.apply(arguments, function), fake_mode_of(self._node.graph.nodes))
        return self._inline(record or _give_up(), {id(tensor): operand for operand, tensor in tensors.items()})

    def _blank(self, like: Tensor) -> Value:
        options = {"dtype": like.dtype, "device": like.device}
        return self._add(aten.empty.memory_format, bind(aten.empty.memory_format, [list(like.shape)], options), like)

    def _add(self, op: Any, arguments: dict[str, Any], result: Any) -> Value:
        value, mode = Value(self._node, op, arguments, result), mode_of(self._node)
        is_float = any(each.is_floating_point() for each in tensors_in(result))
        passes_gradients = is_float and mode.grad and value.family is not aten.detach
        value.learns = passes_gradients and any(each.learns for each in value.operands)
        value.is_computed = value.family in _COSTLY or any(each.is_computed for each in value.operands)
        value.is_given = any(each.is_given for each in value.operands)
        is_mask = op not in (None, returned) and not (value.learns or value.is_computed or value.is_random)
        if is_mask and (first := self._masks.setdefault(repr((op, arguments, mode)), value)) is not value:
            return first
        self._all.append(value)
        return value


def _give_up() -> Any:
    raise _NotUnderstood


def _cast(value: Value, like: Tensor) -> dict[str, Any]:
    return bind(aten._to_copy.default, [value], {"dtype": like.dtype})


def _without_constants(step: Step) -> Step:
    """A number that torch has wrapped in a tensor is made by `full` instead."""
    if step.op is not aten.lift_fresh.default or step.result.dim() or step.result.constant is None:
        return step
    with without_modes():
        number = step.result.constant.item()
    return Step(
        aten.full.default, ([], number), {"dtype": step.result.dtype, "device": step.result.device}, step.result
    )


def _needed(values: list[Value]) -> list[Value]:
    needed = []
    for value in reversed(values):
        if value.users or value.op in (None, returned):
            needed.append(value)
            for operand in value.operands:
                operand.users.append(value)
    return needed[::-1]
