"""Calls that need help inside a loop body, where numbers and sizes depend on the row."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import ListVariable, TupleVariable

from jagfuse.capture.tracing import groups, values
from jagfuse.capture.tracing.calls.table import Handler, handles
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.values import Value, call, example, method, plain
from jagfuse.ir import body_ops, row_loop, stand_ins
from jagfuse.ir.compat.dispatch import enable_python_dispatcher
from jagfuse.ir.compat.trees import tree_map_only
from jagfuse.ir.diagnostics import Declined, log
from jagfuse.ir.symbols import fake, same


def _in_body(stand_in: Callable[..., Any]) -> Handler:
    return lambda context, *args, **kwargs: call(stand_in, *args, **kwargs) if context.body.is_open else NotImplemented


def _with_matching_target(loss: Callable[..., Any]) -> Handler:
    """These compare the two shapes in Python. Broadcasting one to the other leaves that to run time."""

    def handler(context: Context, input: Value, target: Value, *args: Value, **kwargs: Value) -> Any:
        if not (context.body.is_open and values.is_tensor(input) and values.is_tensor(target)):
            return NotImplemented
        pairs = list(zip(example(input).shape, example(target).shape, strict=False))
        unknown = [all(map(row_loop.is_data_dependent, pair)) and not same(*pair) for pair in pairs]
        if example(input).dim() != example(target).dim() or not any(unknown):
            return NotImplemented
        shape = [values.size(input, dim) if differs else -1 for dim, differs in enumerate(unknown)]
        return call(loss, input, method(target, "expand", shape), *args, **kwargs)

    return handler


for _name in (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
):
    handles(getattr(F, _name))(_with_matching_target(getattr(F, _name)))
handles(F.scaled_dot_product_attention)(_in_body(body_ops.attention))
handles("expand")(_in_body(body_ops.expand))
handles("narrow", torch.narrow)(_in_body(body_ops.narrow))
handles("logsumexp", torch.logsumexp, torch.special.logsumexp)(_in_body(body_ops.logsumexp))


@handles("nonzero", torch.nonzero, torch.where, torch.argwhere)
def _places(context: Context, mask: Value, *, as_tuple: Value = False) -> Any:
    groups.note_selection(context, mask)
    return NotImplemented


_TAKE_SIZES = (
    "repeat",
    "expand",
    "view",
    "reshape",
    "select",
    "topk",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
)

TAKE_SIZES = {
    *_TAKE_SIZES,
    torch.zeros,
    torch.ones,
    torch.empty,
    torch.full,
    torch.arange,
    torch.eye,
    torch.rand,
    torch.randn,
    torch.randint,
    torch.randperm,
    torch.select,
    torch.topk,
    torch.reshape,
    torch.nn.functional.pad,
}
"""These accept a 0-d tensor for an integer, but not while they are traced."""


def with_integers(value: Value) -> Value:
    if type(value) in (ListVariable, TupleVariable):
        return type(value)([values.variable(with_integers(plain(item))) for item in value.items])
    return call(body_ops.item, value) if values.is_tensor(value) and values.is_integer(value) else value


def public_name(callee: Any, operands: list[Value]) -> str | None:
    """That of a function of torch, or of the method called `callee` if it is a tensor's."""
    if isinstance(callee, str):
        return f"torch.Tensor.{callee}" if values.is_tensor(operands[0]) else None
    if getattr(torch, own := getattr(callee, "__name__", ""), False) is callee:
        return f"torch.{own}"
    name = torch.overrides.resolve_name(callee)
    return name if name and name.startswith("torch.") else None


def has_stand_in(callee: Any, operands: list[Value], options: dict[str, Value]) -> bool:
    """Whether `ir/stand_ins/` can take the call. It would not follow the casts of autocast."""
    if not (name := public_name(callee, operands)) or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return False
    try:
        args, kwargs = tree_map_only(fx.Proxy, lambda each: fake(each.node), proxy_args_kwargs(operands, options))
        with values.translator().output.fake_mode, enable_python_dispatcher():
            stand_ins.torch_call(name, *args, **kwargs)
    except (Declined, RuntimeError, ValueError, IndexError):  # How torch refuses arguments. Others are our bugs.
        log.debug("%s has no stand-in", name, exc_info=True)
        return False
    return True


@handles("quantile", torch.quantile)
def _quantile(context: Context, *args: Value, **kwargs: Value) -> Any:
    """Torch can trace this, but only into operators that reshape a tensor in place."""
    return call(stand_ins.torch_call, "torch.quantile", *args, **kwargs) if context.body.is_open else NotImplemented


def _recurrent(name: str) -> Handler:
    """Torch would unroll a layer, and spell a cell with writes."""

    def handler(context: Context, *args: Value, **kwargs: Value) -> Any:
        if not context.body.is_open:
            if not (name.endswith("_cell") or torch._dynamo.config.allow_rnn):
                values.variable(torch._dynamo.graph_break).call_function(values.translator(), [], {})
            return NotImplemented
        if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise Declined("the loop calls a recurrent layer under autocast", "turn autocast off around it")
        return call(stand_ins.torch_call, f"torch.{name}", *args, **kwargs)

    return handler


for _name in (each + ending for each in stand_ins.recurrent.CELLS for ending in ("", "_cell")):
    handles(getattr(torch, _name))(_recurrent(_name))


@handles(F.embedding_bag)
def _embedding_bag(context: Context, input: Value, *args: Value, **kwargs: Value) -> Any:
    """Newer versions of torch can trace a ragged matrix of ids, but into a range whose step differs by row."""
    is_matrix = context.body.is_open and values.is_tensor(input) and example(input).dim() == 2
    if not (is_matrix and row_loop.is_data_dependent(example(input).shape[1])):
        return NotImplemented
    return call(stand_ins.torch_call, "torch.nn.functional.embedding_bag", input, *args, **kwargs)
