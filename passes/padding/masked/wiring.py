"""The operators that treat each position on its own, and which dimensions of their operands they carry to the result.

Such an operator gives the same on a batch of one row, `[1, total, ...]`, that holds only some of the positions.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import Tensor

from jagfuse.ir.calls import part
from jagfuse.ir.compat.inductor import inductor_config
from jagfuse.passes.padding.masked.axes import NOWHERE, Layout
from jagfuse.passes.padding.masked.values import Value, values_in
from jagfuse.passes.shared.forms import acts_pointwise

aten = torch.ops.aten

Wiring = dict[str, dict[int, int]]
"""For each slot: its dimension that runs along each dimension of the result. Both count from the end."""
Uses = dict[tuple[str, Value], Layout]
"""The layout of each operand that has one, by its slot."""

RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
COPIES = (aten.to, aten._to_copy, aten.clone, aten.contiguous, aten.alias, aten.detach)
LOSSES = (aten.cross_entropy_loss, aten.nll_loss_nd)
SOFTMAXES = (aten.softmax, aten._softmax)
_TURNS = (aten.permute, aten.transpose)
_POINTWISE_LOSSES = (aten.mse_loss, aten.l1_loss, aten.smooth_l1_loss, aten.huber_loss)
_ALONG_A_DIMENSION = (
    *(*SOFTMAXES, aten.log_softmax, aten._log_softmax, aten.glu, aten.cumsum, aten.topk, aten.sort),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, aten.cat, aten.stack),
    *(aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin, aten.logsumexp),
    *(aten.var, aten.std, aten.var_mean, aten.linalg_vector_norm, aten.norm, aten.any, aten.all),
)
_NO_REDUCTION = 0


def _dims(value: Value) -> range:
    return range(-len(value.shape), 0)


def _same(dims: Iterable[int]) -> dict[int, int]:
    return {dim: dim for dim in dims}


def _pointwise(value: Value) -> Wiring:
    return {slot: _same(_dims(value)) for slot, argument in value.arguments.items() if values_in(argument)}


def _first(value: Value) -> Wiring:
    return {value.first_slot: _same(_dims(value))}


def _along(value: Value) -> Wiring | None:
    """It works across `dim`, which it may drop or add."""
    given, source = value.arguments.get("dim"), value.operands[0]
    across = given if isinstance(given, list | tuple) else [given]
    if not across or not all(isinstance(dim, int) for dim in across) or not source.shape:
        return None
    if any(len(each.shape) != len(source.shape) for each in value.operands):
        return None
    rank = max(len(source.shape), len(value.shape))
    others = [dim for dim in range(-rank, 0) if dim not in across and dim + rank not in across]
    own, theirs = (others if len(each.shape) == rank else _dims(each) for each in (value, source))
    return {value.first_slot: dict(zip(own, theirs, strict=True))}


def _turn(value: Value) -> Wiring:
    dims = _dims(value)
    if value.family is aten.permute:
        return {"self": {dim: dims[source] for dim, source in zip(dims, value["dims"], strict=True)}}
    first, second = (dims[value[slot]] if dims else 0 for slot in ("dim0", "dim1"))
    return {"self": _same(dims) | {first: second, second: first}}


def _norm(value: Value) -> Wiring:
    return {"input": _same(_dims(value)[: -len(value["normalized_shape"])])}


def _linear(value: Value) -> Wiring | None:
    return {"input": _same(_dims(value)[:-1])} if len(value["weight"].shape) == 2 else None


def _matmul(value: Value) -> Wiring | None:
    left, right = (len(value[slot].shape) for slot in ("self", "other"))
    if left == 1 or right == 1:
        return {"self": {dim: dim - 1 for dim in _dims(value)}} if right == 1 else None
    return {"self": _same(_dims(value)[:-1]), "other": _same([*_dims(value)[:-2], -1])}


def _embedding(value: Value) -> Wiring | None:
    is_plain = not (value["scale_grad_by_freq"] or value["sparse"])
    return {"indices": {dim: dim + 1 for dim in _dims(value)[:-1]}} if is_plain else None


def _gather(value: Value) -> Wiring | None:
    dims, source = _dims(value), value["self"]
    if not dims or value["sparse_grad"]:
        return None
    others = [dim for dim in dims if dim != dims[value["dim"]] and source.shape[dim] == value.shape[dim]]
    return {"self": _same(others), "index": _same(others)}


def loss_wiring(value: Value) -> Wiring | None:
    """From the loss of each position, before any reduction."""
    is_plain = value["target"].tensor.dtype == torch.long and len(value["self"].shape) == 2
    return {"self": {-1: -2}, "target": {-1: -1}} if is_plain else None


def _unreduced(rule: Callable[[Value], Wiring | None]) -> Callable[[Value], Wiring | None]:
    return lambda value: rule(value) if value["reduction"] == _NO_REDUCTION else None


def _dropout(value: Value) -> Wiring | None:
    """Fewer positions draw fewer numbers, so they cannot be eager's."""
    return None if inductor_config.fallback_random else _first(value)


_RULES: dict[Any, Callable[[Value], Wiring | None]] = {
    **dict.fromkeys((*COPIES, aten.expand, part), _first),
    **dict.fromkeys(_TURNS, _turn),
    **dict.fromkeys(_ALONG_A_DIMENSION, _along),
    **dict.fromkeys((aten.layer_norm, aten.rms_norm), _norm),
    **dict.fromkeys(LOSSES, _unreduced(loss_wiring)),
    **dict.fromkeys((*_POINTWISE_LOSSES, aten.binary_cross_entropy_with_logits), _unreduced(_pointwise)),
    aten.native_dropout: _dropout,
    aten.linear: _linear,
    aten.addmm: lambda value: {"mat1": {-2: -2}, "self": {-2: -2}},
    aten.matmul: _matmul,
    aten.embedding: _embedding,
    aten.gather: _gather,
}


def is_pointwise(value: Value) -> bool:
    """Arithmetic on integers is left out, since it may raise at a position that is dropped."""
    is_safe = isinstance(value.fake, Tensor) and (value.fake.is_floating_point() or value.fake.dtype == torch.bool)
    return is_safe and hasattr(value.op, "tags") and acts_pointwise(value.op)


def rearranges(value: Value) -> bool:
    """Whether each element is one of its first operand's, perhaps in another type."""
    return value.op in RESHAPES or value.family in (*COPIES, *_TURNS, aten.expand)


def is_cheap(value: Value) -> bool:
    """Whether it may be computed again elsewhere, with the same values and the same gradient."""
    keeps_history = value.learns == any(each.learns for each in value.operands)
    return (rearranges(value) or is_pointwise(value)) and keeps_history


def _wiring(value: Value) -> Wiring | None:
    rule = _pointwise if is_pointwise(value) and value.family not in COPIES else _RULES.get(value.family)
    if rule is None or (value.op is part and value["parts"].op is None):
        return None
    return (
        None
        if any(each.shape and each.tensor.device != value.tensor.device for each in value.operands)
        else rule(value)
    )


def is_window(value: Value, layout: Layout) -> bool:
    """Whether it is a slice of the places, such as `logits[:, :-1]`."""
    if value.op is not aten.slice.Tensor or layout.partner.varies or not layout.place.fills(value.shape):
        return False
    has_plain_bounds = value.operands == [value["self"]] and value["step"] == 1
    return has_plain_bounds and _dims(value)[value["dim"]] == layout.place.dim


def carried_by(wiring: Wiring, value: Value, layout: Layout) -> Uses:
    pairs = ((slot, operand) for slot in wiring for operand in values_in(value[slot]))
    return {(slot, operand): layout.carried(wiring[slot], operand.shape) for slot, operand in pairs}


def uses_of(value: Value, layout: Layout) -> Uses | None:
    """None if `value`, which has `layout`, mixes rows or places."""
    if value.op in RESHAPES:
        own = layout.reshaped(value.shape, value["self"].shape)
        return own and {("self", value["self"]): own}
    if is_window(value, layout):
        wider = layout.place._replace(size=value["self"].shape[layout.place.dim])
        return {("self", value["self"]): layout._replace(place=wider)}
    if (wiring := _wiring(value)) is None:
        return None
    if not all(any(axis.dim in dims for dims in wiring.values()) for axis in layout if axis.varies):
        return None
    uses = carried_by(wiring, value, layout)
    has_a_matrix_for_each_row = any(own.row.varies and own.place is NOWHERE for own in uses.values())
    return None if has_a_matrix_for_each_row and not layout.partner.varies else uses


def layout_after(value: Value, operand: Value, layout: Layout) -> Layout | None:
    """A guess at the layout of `value`, from that of one operand. Only `uses_of` proves anything."""
    if value.op in RESHAPES:
        return layout.reshaped(operand.shape, value.shape)
    if value.op is aten.slice.Tensor and _dims(value)[value["dim"]] == layout.place.dim:
        guess = layout._replace(place=layout.place._replace(size=value.shape[layout.place.dim]))
        return guess if layout.place.fills(operand.shape) and guess.place.varies else None
    wiring = _wiring(value) or {}
    maps = [
        {own: dim for dim, own in dims.items()} for slot, dims in wiring.items() if operand in values_in(value[slot])
    ]
    dims = maps[0] if maps else _same(_dims(value))
    is_kept = all(
        axis.dim in dims and value.shape[dims[axis.dim]] == operand.shape[axis.dim] for axis in layout if axis.varies
    )
    return layout.carried(dims, value.shape) if is_kept else None


def bound_on_indices(value: Value) -> tuple[str, sympy.Expr] | None:
    """The slot that holds indices, and the size that they must stay below."""
    if value.family is aten.embedding:
        return "indices", value["weight"].shape[0]
    if value.family is aten.gather:
        return "index", value["self"].shape[value["dim"]]
    return ("target", value["self"].shape[1]) if value.family in LOSSES else None


def weights_in(value: Value) -> int:
    """How many multiplications a product with a shared matrix makes for each position, roughly. 0 for anything else."""
    slot = {aten.linear: "weight", aten.addmm: "mat2", aten.matmul: "other", aten.conv1d: "weight"}.get(value.family)
    if slot is None or (value.family is aten.matmul and math.prod(value[slot].shape[:-2]) != 1):
        return 0
    return math.prod(getattr(getattr(size, "node", None), "hint", size) or 1 for size in value[slot].tensor.shape)
