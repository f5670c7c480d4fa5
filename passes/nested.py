"""Does pointwise work on a jagged nested tensor on its values, so that a dense operand is never padded.

    before:  out = nested * scale + shift                    # [B, *, D] with [B, 1, D]
    after:   values = nested.values() * broadcast(scale[:, 0], lengths) + broadcast(shift[:, 0], lengths)
             out = <a nested view of values, on the offsets of nested>

It is legal when the nested tensor is ragged in dimension 1 and has no holes, and each dense operand has size 1
there. The offsets are the same tensor, so the result has the same ragged size. That they cover the values is checked.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.calls import match
from jagfuse.ir.compat.tensors import nested_values, nested_view_from_values_offsets_lengths, ragged_dim
from jagfuse.ir.diagnostics import Declined, Journal, Location
from jagfuse.ir.editor import Editor, replace
from jagfuse.ir.effects import overwritten_by, storages
from jagfuse.ir.errors import AssumptionFailed
from jagfuse.ir.jagged import ops
from jagfuse.ir.modes import mode_of
from jagfuse.ir.symbols import fake, is_one, same
from jagfuse.passes.shared.emit import Emitter, faking
from jagfuse.passes.shared.forms import is_pointwise
from jagfuse.passes.shared.nodes import is_plain

aten = torch.ops.aten

_VALUES = {aten._nested_get_values: "self", aten.values: "self"}
_QUERIES = (
    aten._nested_get_jagged_dummy.default,
    aten._nested_get_min_seqlen.default,
    aten._nested_get_max_seqlen.default,
)
_MADE = {nested_view_from_values_offsets_lengths: "values offsets min_seqlen max_seqlen"}


@dataclass(frozen=True)
class _Unwrapped:
    values: fx.Node
    offsets: fx.Node
    model: fx.Node
    """A nested tensor of the same structure."""


def broadcast_nested(module: fx.GraphModule, journal: Journal) -> None:
    if not any(map(_is_jagged, module.graph.nodes)):
        return
    unwrapped: dict[fx.Node, _Unwrapped] = {}
    changed = overwritten_by(module.graph.nodes)
    for node in list(module.graph.nodes):
        if (call := match(node, _VALUES)) and _is_at_hand(call["self"], node, unwrapped):
            node.replace_all_uses_with(unwrapped[call["self"]].values)
            module.graph.erase_node(node)
        elif _is_jagged(node) and is_pointwise(node):
            has_dense_rows = any(_has_rows(operand, node) for operand in node.all_input_nodes)
            if not (has_dense_rows or any(operand in unwrapped for operand in node.all_input_nodes)):
                continue
            try:
                _check_operands(node, changed)
            except Declined as declined:
                journal.left("nested", Location.of(node), declined.reason, declined.hint)
                continue
            _rewrite(node, unwrapped)
            if has_dense_rows:
                journal.rewrote(
                    "nested", Location.of(node), "a dense operand is broadcast over nested rows without padding"
                )
    for node in reversed(unwrapped):
        _erase_if_unused(node)


def _is_at_hand(nested: fx.Node, place: fx.Node, unwrapped: dict[fx.Node, _Unwrapped]) -> bool:
    """Values that are taken under `no_grad` have no gradient, though those that were wrapped have."""
    return nested in unwrapped and mode_of(nested) == mode_of(place)


def _is_jagged(node: Any) -> bool:
    return getattr(fake(node), "layout", None) == torch.jagged


def _has_rows(operand: fx.Node, node: fx.Node) -> bool:
    return isinstance(fake(operand), Tensor) and not _is_jagged(operand) and fake(operand).dim() == fake(node).dim()


def _check_operands(node: fx.Node, changed: set[int]) -> None:
    result = fake(node)
    if changed & storages(node):
        raise Declined("the nested result is changed in place")
    for operand in node.all_input_nodes:
        tensor = fake(operand)
        if _is_jagged(operand):
            if tensor.lengths() is not None or ragged_dim(tensor) != 1 or tensor.dim() != result.dim():
                raise Declined(
                    "the nested tensor has holes, or is not ragged in dimension 1", "call .contiguous() on it"
                )
        elif _has_rows(operand, node):
            if not is_plain(tensor) or tensor.is_complex():
                raise Declined("the dense operand is complex, or not a plain tensor")
            if not (is_one(tensor.shape[1]) and (is_one(tensor.shape[0]) or same(tensor.shape[0], result.shape[0]))):
                raise Declined(
                    "the dense operand does not have one entry for each row", "give it the shape [B, 1, ...]"
                )
        elif isinstance(tensor, Tensor) and tensor.dim() == result.dim() - 1 and not is_one(tensor.shape[0]):
            raise Declined("the dense operand reaches into the ragged dimension")


def _rewrite(node: fx.Node, unwrapped: dict[fx.Node, _Unwrapped]) -> None:
    parts = {
        operand: unwrapped[operand] if _is_at_hand(operand, node, unwrapped) else _unwrap(operand, node)
        for operand in node.all_input_nodes
        if _is_jagged(operand)
    }
    first = next(iter(parts.values()))
    emitter = Emitter(node.graph)
    with faking(node.graph), emitter.before(node):
        offsets, total = emitter.tensor(first.offsets).long(), fake(first.values).shape[0]
        spread = {}
        for operand in filter(lambda each: _has_rows(each, node), node.all_input_nodes):
            starts, stops = ops.rows(offsets[:-1]), ops.rows(offsets[1:])
            covered = (stops >= starts) & (ops.starts(stops - starts) == starts)
            is_last = torch.arange(starts.shape[0], device=starts.device) == starts.shape[0] - 1
            ops.require(
                covered & (~is_last | (stops == total)),
                AssumptionFailed.__name__,
                "a nested tensor's offsets do not cover its values",
            )
            per_row = emitter.tensor(operand).squeeze(1)
            spread[operand] = emitter.node(
                ops.broadcast(per_row.expand(starts.shape[0], *per_row.shape[1:]), stops - starts, total)
            )
    spread |= {operand: part.values for operand, part in parts.items()}
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: spread.get(operand, operand))
    edit = Editor(node)
    values = edit.add(node.op, node.target, args, kwargs, nested_values(fake(node)))

    dummy, *extremes = (edit.call(query, first.model, value=None) for query in _QUERIES)
    arguments = (values, first.offsets, dummy, None, 1, *extremes)
    result = edit.call(aten._nested_view_from_jagged.default, *arguments, value=fake(node))
    if fake(node).dim() == 2:
        # AOTAutograd views a result that is a view once more, which torch cannot do to a nested tensor of two dims.
        result = edit.call("clone", result, value=fake(node))
    replace(node, result)
    unwrapped[result] = _Unwrapped(values, first.offsets, first.model)


def _unwrap(nested: fx.Node, place: fx.Node) -> _Unwrapped:
    if (made := match(nested, _MADE)) and mode_of(nested) == mode_of(place):
        return _Unwrapped(made["values"], made["offsets"], nested)
    edit = Editor(place)
    values = edit.call("values", nested, value=nested_values(fake(nested)))
    offsets = edit.call("offsets", nested, value=fake(nested).offsets())
    return _Unwrapped(values, offsets, nested)


def _erase_if_unused(node: fx.Node) -> None:
    """Takes with it the view that it copies, and the queries that made that view."""
    if not node.users:
        sources = [each for each in node.all_input_nodes if node.target == "clone" or each.target in _QUERIES]
        node.graph.erase_node(node)
        for source in sources:
            _erase_if_unused(source)
