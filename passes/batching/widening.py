"""A variable that starts as a number, as in `total = 0`, and is a tensor or a float from the second step on.

Capture traces the body with the number, and lets it meet only Python's operators, which take either. So to run the
body again with the wider value gives what the later steps do, and the first step differs from that only by rounding.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import fake, is_one

Widened = Mapping[fx.Node, Any]
"""For some `carried` markers, a value like the one that they are to give."""

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_")
_OUT_OF_PLACE = {getattr(operator, f"i{name.strip('_')}"): getattr(operator, name) for name in _ARITHMETIC}
_TAKE_TENSORS = {
    *_OUT_OF_PLACE.values(),
    operator.neg,
    operator.pos,
    operator.abs,
    abs,
    row_loop.either,
    row_loop.carried,
}
_SHOW_THE_TYPE = (body_ops.tensor_of, row_loop.collect)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_WANT_NUMBERS = (*_COMPARISONS, torch.sym_float, torch.sym_int, torch.sym_not, row_loop.when, row_loop.assume)


def can_widen(start: Any, end: Any) -> bool:
    """Whether the type of `end` holds every number of the kind of `start`."""
    kind, dtype = row_loop.kind_of(start), row_loop.as_fake_tensor(end).dtype
    holds = dtype.is_floating_point or dtype == row_loop.SCALAR_DTYPES.get(kind)
    return holds and not isinstance(start, Tensor) and kind is not row_loop.kind_of(end)


def widened_call(node: fx.Node, args: Sequence[Any], widened: Widened) -> tuple[Any, Sequence[Any]]:
    """What to call for `node`, some of whose `args` are tensors now, though they were traced as numbers."""
    if node in widened:
        end = widened[node]
        return node.target, (*args, *((end.shape, end.dtype, end.device) if isinstance(end, Tensor) else [float]))
    traced = [*map(fake, node.args)]
    grown = [k for k, each in enumerate(args) if isinstance(each, Tensor) and not isinstance(traced[k], Tensor)]
    target = _OUT_OF_PLACE.get(node.target, node.target) if 0 in grown else node.target
    is_tested = target is body_ops.tensor_of and all(user.target in (*_COMPARISONS, "abs") for user in node.users)
    gives_a_number = not isinstance(fake(node), Tensor)
    if is_tested or row_loop.IS_A_CONVERSION in node.meta or (target in _WANT_NUMBERS and gives_a_number):
        if all(is_one(args[k].numel()) for k in grown):
            return target, [body_ops.item(each) if k in grown else each for k, each in enumerate(args)]
    elif not grown or target in _TAKE_TENSORS or not (gives_a_number or target in _SHOW_THE_TYPE):
        return target, args
    raise Declined("a variable grows from a number into a tensor, and is used as a number", "start it as a tensor")
