"""The families of calls that several passes look for, each with the arguments that they understand."""

from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.calls import Forms, call_of, match, subscript
from jagfuse.ir.symbols import fake

aten = torch.ops.aten

CREATION = "dtype layout device pin_memory"
ITEM: Forms = {aten.item: "self", aten._local_scalar_dense: "self"}
STACK: Forms = {aten.stack: "tensors dim"}
JOINS: Forms = {**STACK, **dict.fromkeys((aten.cat, aten.concat, aten.concatenate), "tensors dim")}
SPLITS: Forms = {
    aten.unbind: "self dim",
    aten.split: "self split_size dim",
    aten.split_with_sizes: "self split_sizes dim",
}
CUTS: Forms = {
    aten.select: "self dim index",
    aten.slice: "self dim start end step",
    aten.narrow: "self dim start length",
}
EXPANDS: Forms = {aten.expand: "self size implicit", aten.expand_as: "self other", aten.broadcast_to: "self size"}

_COPIES: Forms = {
    **dict.fromkeys((aten.to, aten._to_copy), f"self other {CREATION} non_blocking copy memory_format"),
    **dict.fromkeys((aten.alias, aten.clone, aten.contiguous), "self memory_format"),
    aten.type_as: "self other",
}
_RESHAPES: Forms = {
    **dict.fromkeys((aten.view.default, aten._unsafe_view, aten.reshape), "self size shape"),
    **dict.fromkeys((aten.view_as, aten.reshape_as), "self other"),
    **dict.fromkeys((aten.unsqueeze, aten.squeeze, aten.unflatten), "self dim sizes"),
    aten.flatten: "self start_dim end_dim",
    subscript: "self keys",
}
_LIKES = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.sym_size, aten.sym_numel),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
)
SHAPE_SLOTS = {
    **dict.fromkeys(_LIKES, "self"),
    **dict.fromkeys((aten.expand_as, aten.view_as, aten.reshape_as, aten.type_as), "other"),
    aten._assert_tensor_metadata: "a",
}
"""The argument of which each reads only the shape and the type."""

_BY_ADDRESS = (aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter)
_UNTAGGED_POINTWISE = {
    *(aten.multiply, aten.subtract, aten.divide, aten.floor_divide, aten.negative, aten.absolute, aten.log_sigmoid),
    *(aten.__and__, aten.__or__, aten.less, aten.less_equal, aten.greater, aten.greater_equal, aten.not_equal),
    *(aten.gelu, aten.silu, aten.rsub, aten.masked_fill, aten.where, aten.true_divide, aten.clip),
}


def copied(node: Any) -> fx.Node | None:
    """The tensor that `node` is, or is a copy of, perhaps in another type or on another device."""
    return call["self"] if (call := match(node, _COPIES)) else None


def reshaped(node: Any) -> fx.Node | None:
    """The tensor whose elements `node` has, in the same order."""
    call = match(node, _RESHAPES)
    if call is None or any(key not in (None, Ellipsis, slice(None)) for key in call.arguments.get("keys", ())):
        return None
    return call["self"]


def is_pointwise(node: fx.Node) -> bool:
    """Whether it makes a new tensor, each element from the same element of its operands, with no randomness."""
    call, result = call_of(node), fake(node)
    if not call.steps or call.writes or not isinstance(result, Tensor):
        return False
    if match(node, {aten.to.dtype: "self dtype"}):
        return fake(call["self"]).dtype != result.dtype
    return all(map(acts_pointwise, call.steps))


def acts_pointwise(op: Any) -> bool:
    is_tagged = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    is_torchs = op.namespace == "aten" and op is not aten.clone.default
    return is_torchs and (is_tagged or op.overloadpacket in _UNTAGGED_POINTWISE)


def reads_by_address(node: fx.Node) -> bool:
    """Whether it can see the memory around a view."""
    return any(op.overloadpacket in _BY_ADDRESS for op in call_of(node).steps or ())


def reads_only_shape(user: fx.Node, node: fx.Node) -> bool:
    """Whether any tensor of the shape and type of `node` would serve `user` as well."""
    if user.op == "call_method" and user.target in ("size", "dim", "numel"):
        return True
    if user.target is getattr:
        return user.args[1] in ("shape", "dtype", "device", "ndim")
    call = call_of(user)
    slot = SHAPE_SLOTS.get(call.family)
    return slot is not None and all(value is not node for name, value in call.arguments.items() if name != slot)
