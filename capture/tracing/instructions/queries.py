"""Questions about a tensor's identity, layout or history, which a stand-in cannot answer for eager's tensor."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker

from jagfuse.capture.entry import objects
from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.audit.doubts import Trait
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.instructions.table import handles, is_rows, replace, top
from jagfuse.capture.tracing.members import Member
from jagfuse.capture.tracing.values import Value
from jagfuse.capture.tracing.variables import Opaque
from jagfuse.ir import body_ops, row_loop

_OF_ONE_TENSOR = {
    *("stride", "is_contiguous", "dim_order", "storage_offset", "data_ptr", "untyped_storage", "storage"),
    *("as_strided", "is_set_to", "is_pinned", "is_shared", "is_conj", "is_neg", "is_inference", "_base", "_is_view"),
    *("is_leaf", "grad", "grad_fn", "retains_grad", "retain_grad", "register_hook", "requires_grad_", "detach_"),
    *("backward", "_version", "__dict__"),
}


def check_attribute(context: Context, owner: Value, name: str) -> None:
    if not values.is_tensor(owner):
        return
    if name == "requires_grad" and context.ledger.doubts.differs(Trait.LEARNS, owner):
        context.refuse_tensor(owner, "`requires_grad` is read of a tensor for which it differs from row to row")
    needs_strides = name in ("view", "view_as") and context.ledger.copies.has_other_strides(values.example(owner))
    if needs_strides or name in _OF_ONE_TENSOR or not hasattr(Tensor, name):
        context.refuse_stand_in(owner, f"`{name}`")


def check_call(context: Context, callee: Any, operands: list[Any]) -> None:
    """`callee` is a function, or the name of a method whose owner is the first of `operands`."""
    if callee in (getattr, hasattr) and len(operands) > 1 and isinstance(name := values.plain(operands[1]), str):
        check_attribute(context, values.plain(operands[0]), name)
    if callee in (id, hash, operator.is_, operator.is_not, setattr, torch.as_strided, "get", "setdefault", "is_set_to"):
        for operand in operands:
            if operand.is_realized():
                context.refuse_stand_in(values.plain(operand), "the identity")


def _is_traced(context: Context, tx: Any, depth: int = 1) -> bool:
    """A lazy variable comes from outside, and realising it would add a guard."""
    return context.has_lifted and tx.stack[-depth].is_realized()


@handles("LOAD_ATTR", "LOAD_METHOD")
def _load_attribute(context: Context, tx: Any, place: int) -> None:
    if _is_traced(context, tx) and isinstance(owner := top(tx), Member):
        # Dynamo goes on to load the attribute, in whichever way this version of Python does that.
        name = tx.instructions[place].argval
        tx.stack[-1] = values.inline(objects.holder, name, owner.attribute(name))
    elif _is_traced(context, tx):
        check_attribute(context, top(tx), name := tx.instructions[place].argval)
        number = values.example(top(tx))
        if name == "item" and context.body.is_open and context.ledger.numpy_scalars.is_one(number):
            # Python's numbers have no such method, and a tensor's gives the same.
            tx.stack[-1] = values.call(body_ops.tensor_of, top(tx), row_loop.SCALAR_DTYPES[row_loop.kind_of(number)])


@handles("STORE_ATTR", "DELETE_ATTR")
def _store_attribute(context: Context, tx: Any, place: int) -> bool | None:
    instruction = tx.instructions[place]
    if _is_traced(context, tx):
        context.refuse_stand_in(top(tx), f"`{instruction.argval}`")
    if context.scopes and instruction.opname == "STORE_ATTR" and _holds(tx, top(tx), instruction.argval, top(tx, 2)):
        return replace(tx, 2)
    return None


def _holds(tx: Any, owner: Value, name: str, tensor: Value) -> bool:
    """Whether storing `tensor` changes nothing, as when a getter stores what it has cached on every call."""
    if type(owner) is not UserDefinedObjectVariable or not values.is_tensor(tensor):
        return False
    kind = type(owner.value)
    if kind.__setattr__ is not object.__setattr__ or hasattr(kind, name) or hasattr(kind, "__getattr__"):
        return False
    held = values.plain(values.variable(getattr).call_function(tx, [owner, *map(values.variable, (name, None))], {}))
    return values.is_tensor(held) and values.node_of(held) is values.node_of(tensor)


@handles("IS_OP")
def _is(context: Context, tx: Any, place: int) -> None:
    if not (_is_traced(context, tx) or _is_traced(context, tx, 2)) or top(tx) is top(tx, 2):
        return
    for one, other in ((1, 2), (2, 1)):
        if values.is_tensor(top(tx, other)):
            context.refuse_stand_in(top(tx, one), "the identity")
        sites = context.ledger.containers.sites(tx.stack[-one])
        if sites is not None and isinstance(top(tx, other), VariableTracker):
            Opaque(sites, "the code needs the identity of an item of a list").refuse()
        if is_rows(tx.stack[-one]) and tx.stack[-other].python_type() is top(tx, one).kind:
            top(tx, one).refuse()


@handles("CONTAINS_OP")
def _contains(context: Context, tx: Any, place: int) -> None:
    if _is_traced(context, tx, 2) and not values.is_tensor(top(tx)):
        context.refuse_stand_in(top(tx, 2), "the identity")
