"""Moves a trim ahead of the work before it, so that no work is done on padding.

    before:  real = relu(linear(padded, weight))[:n]
    after:   real = relu(linear(padded[:n], weight))

The work must treat each row by itself, be used for nothing else, and run in the trim's mode with nothing written
meanwhile. The ids of a lookup are still all checked, as eager checks them.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.calls import Call, Forms, call_of, match
from jagfuse.ir.compat.operators import schema_of
from jagfuse.ir.editor import Editor, erase_unused
from jagfuse.ir.effects import has_changed, overwritten_by, storages
from jagfuse.ir.errors import BadLookup
from jagfuse.ir.jagged import INDEX_OUT_OF_RANGE, ops
from jagfuse.ir.modes import mode_of
from jagfuse.ir.symbols import fake, is_one, same
from jagfuse.passes.shared.emit import Emitter, faking
from jagfuse.passes.shared.forms import is_pointwise, reads_by_address
from jagfuse.passes.shared.layouts import is_row_major
from jagfuse.passes.shared.nodes import between, is_plain, misdescribed

aten = torch.ops.aten

_TRIMS: Forms = {aten.slice: "self dim start end", aten.narrow: "self dim start length"}
_EMBEDDING: Forms = {aten.embedding: "weight indices padding_idx"}
_LAYERS: Forms = {
    aten.linear: "input weight bias",
    aten.layer_norm: "input normalized_shape weight bias eps cudnn_enable",
    aten.rms_norm: "input normalized_shape weight eps",
    **_EMBEDDING,
}
_DIVISIONS = (aten.div, aten.divide, aten.floor_divide, aten.remainder, aten.fmod)
_NEVER_FUSED = (aten.linear, aten.matmul, aten.embedding_bag)

Work = dict[fx.Node, list[fx.Node]]
"""Each node that is to be done on fewer rows, and the operands that have those rows."""


def move_ahead(trim: fx.Node) -> bool:
    """Whether `trim` is a trim, and was moved. That is worthwhile if some of the work is a layer."""
    call = match(trim, _TRIMS)
    if call is None or not is_plain(fake(trim)) or call["dim"] not in (0, -fake(trim).dim()) or call["start"] != 0:
        return False
    if len(call["self"].users) != 1 or same(fake(trim).shape[0], fake(call["self"]).shape[0]):
        return False
    work: Work = {}
    pending = [call["self"]]
    while pending:
        if operands := _row_operands(node := pending.pop(), trim):
            work[node] = operands
            pending += [each for each in operands if len(each.users) == 1 and not _is_also_shared(each, node)]
    if not any(match(node, _LAYERS) for node in work) or _is_disturbed(work, trim):
        return False
    lookups = list(_lookups(call["self"], work))
    if not all(match(node, _EMBEDDING) for node in lookups):
        return False
    _check_ids(lookups, trim)
    _redo(work, trim)
    return True


def _row_slot(layer: fx.Node) -> str:
    return "indices" if match(layer, _EMBEDDING) else "input"


def _row_operands(node: fx.Node, trim: fx.Node) -> list[fx.Node]:
    """The operands that have the rows of `node`, if each row of it depends on that row of them alone."""
    result = fake(node)
    tensors = [each for each in node.all_input_nodes if isinstance(fake(each), Tensor)]
    if not all(is_plain(fake(each)) for each in (node, *tensors)) or not result.dim():
        return []
    if has_changed(node) or mode_of(node) != mode_of(trim) or not is_row_major(result):
        return []
    if layer := match(node, _LAYERS):
        rows = layer[_row_slot(node)]
        if layer.family is aten.linear:
            within_a_row = 1 if layer["bias"] is None or fake(layer["bias"]).dim() <= 1 else result.dim() + 1
        else:
            within_a_row = len(layer.arguments.get("normalized_shape", ()))
        return [rows] if fake(rows).dim() > within_a_row else []
    if not is_pointwise(node) or _may_divide_by_zero(node):
        return []
    operands = [each for each in tensors if fake(each).dim() == result.dim() and not is_one(fake(each).shape[0])]
    return operands if all(same(fake(each).shape[0], result.shape[0]) for each in operands) else []


def _may_divide_by_zero(node: fx.Node) -> bool:
    """Eager raises for that even in the padding."""
    call = call_of(node)
    divides = any(op.overloadpacket in _DIVISIONS for op in call.steps or ())
    return divides and not fake(node).is_floating_point() and not isinstance(call.arguments.get("other"), int)


def _is_also_shared(operand: fx.Node, node: fx.Node) -> bool:
    """Whether `node` also reads all of `operand` for each row, as `linear(h, h)` does."""
    layer = match(node, _LAYERS)
    return layer is not None and sum(value is operand for value in layer.arguments.values()) > 1


def _is_disturbed(work: Work, trim: fx.Node) -> bool:
    """Whether an operand may change before the trim, or later code may reach past the trim by address."""
    read = set().union(*(storages(each) for node in work for each in node.all_input_nodes))
    if read & (overwritten_by(between(min(work), trim)) | misdescribed(trim.graph)):
        return True
    own = storages(trim)
    readers = (node for node in trim.graph.nodes if any(own & storages(each) for each in node.all_input_nodes))
    return any(map(reads_by_address, readers))


def _lookups(result: fx.Node, work: Work) -> Iterable[fx.Node]:
    """The lookups that only `result` needs. Inductor would fuse them with the trim, and skip the bad ids after it."""
    exclusive, pending = {result}, [result]
    while pending:
        steps = call_of(node := pending.pop()).steps or ()
        if node not in work and any(op.overloadpacket in _NEVER_FUSED for op in steps):
            continue
        declared = (each for op in steps for each in schema_of(op).arguments)
        if any(each.name in ("index", "indices") and "Tensor" in str(each.type) for each in declared):
            yield node
        sources = [each for each in node.all_input_nodes if each not in exclusive and exclusive.issuperset(each.users)]
        exclusive.update(sources)
        pending += sources


def _check_ids(lookups: Iterable[fx.Node], trim: fx.Node) -> None:
    emitter = Emitter(trim.graph)
    for lookup in map(call_of, sorted(lookups)):
        with faking(trim.graph), emitter.before(lookup.node):
            ids = emitter.tensor(lookup["indices"]).long()
            ops.require((ids >= 0) & (ids < fake(lookup["weight"]).shape[0]), BadLookup.__name__, INDEX_OUT_OF_RANGE)


def _redo(work: Work, trim: fx.Node) -> None:
    call, rows = call_of(trim), fake(trim).shape[0]
    trimmed: dict[fx.Node, fx.Node] = {}

    def trim_of(operand: fx.Node) -> fx.Node:
        if operand not in trimmed:
            whole = fake(operand)
            with whole.fake_mode:
                value = whole.as_strided((rows, *whole.shape[1:]), whole.stride())
            trimmed[operand] = Editor(trim).add("call_function", *_trim_like(call, operand), {}, value)
        return trimmed[operand]

    for node, operands in sorted(work.items()):
        if layer := match(node, _LAYERS):
            op, target = "call_function", layer.op
            args, kwargs = layer.edited({_row_slot(node): trim_of(operands[0])})
        else:  # All the slots of a pointwise call are alike.
            slots = {each: trim_of(each) if each in operands else each for each in node.all_input_nodes}
            op, target = node.op, node.target
            args, kwargs = fx.map_arg((node.args, node.kwargs), slots.__getitem__)
        whole = fake(node)
        with whole.fake_mode:
            value = whole.new_empty(rows, *whole.shape[1:], requires_grad=whole.requires_grad)
        trimmed[node] = Editor(trim, like=node).add(
            op, target, args, kwargs, fake(trim) if node is call["self"] else value
        )
    trim.replace_all_uses_with(trimmed[call["self"]])
    erase_unused([trim, *work])  # The check of a lookup reads all its ids, and so keeps them.


def _trim_like(trim: Call, operand: fx.Node) -> tuple[Any, tuple[Any, ...]]:
    """A function and its arguments. Unlike their operators, these take a 0-d tensor for the length."""
    if trim.family is aten.slice:
        return operator.getitem, (operand, slice(trim["end"]))
    return torch.narrow, (operand, 0, 0, trim["length"])
