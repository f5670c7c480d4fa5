"""The gradient and autocast mode that each node of a graph runs in.

A graph changes mode with calls of its own, its switches. A node is stamped with its mode when that is first asked
for, and no pass moves a node into another mode, so a stamp stays true.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from jagfuse.ir.compat.operators import OpOverload, OpOverloadPacket, schema_of
from jagfuse.ir.compat.targets import (
    CHECKS,
    enter_autocast,
    enter_inference_mode,
    exit_autocast,
    exit_inference_mode,
    log_api_usage,
    set_grad_enabled,
)
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.symbols import fake

_STAMP = "jagfuse_mode"
_CHECKS = (
    *CHECKS,
    *(torch.sym_constrain_range, torch.sym_constrain_range_for_size),
)
_ARITHMETIC = ("_operator", "builtins", "math")
KNOWN_SWITCHES = (
    *(set_grad_enabled, enter_autocast, exit_autocast),
    *(enter_inference_mode, exit_inference_mode),
)


class Mode(NamedTuple):
    grad: bool
    inference: bool = False
    autocast: tuple[Any, ...] = ()
    """The arguments of each autocast region that the graph has open."""
    others: int = 0
    """How many switches of unknown meaning came before."""


def mode_of(node: fx.Node) -> Mode:
    """A graph starts in the gradient mode of whoever first asks."""
    unstamped, known = [], node
    while known.op != "root" and _STAMP not in vars(known):
        unstamped.append(known)
        known = known.prev
    for each in reversed(unstamped):
        vars(each)[_STAMP] = Mode(torch.is_grad_enabled()) if known.op == "root" else _mode_after(known)
        known = each
    return vars(node)[_STAMP]


def _mode_after(node: Any) -> Mode:
    mode: Mode = vars(node)[_STAMP]
    if node.target is set_grad_enabled:
        return mode._replace(grad=bool(node.args[0]))
    if node.target is enter_autocast:
        return mode._replace(autocast=(*mode.autocast, node.args))
    if node.target is exit_autocast:
        return mode._replace(autocast=mode.autocast[:-1])
    if node.target is enter_inference_mode:
        return mode._replace(grad=not node.args[0], inference=bool(node.args[0]))
    if node.target is exit_inference_mode:
        outside = mode_of(node.args[0])
        return mode._replace(grad=outside.grad, inference=outside.inference)
    return mode._replace(others=mode.others + 1) if is_switch(node) else mode


def is_switch(node: fx.Node) -> bool:
    """Whether it changes how later nodes run. So may any call that takes no tensor, gives nothing and is no check."""
    if node.op not in ("call_function", "call_method"):
        return False
    if node.target in KNOWN_SWITCHES:
        return True
    module = getattr(node.target, "__module__", None) or ""
    if fake(node) is not None or is_check(node) or module in _ARITHMETIC or module.startswith("jagfuse"):
        return False
    operands = tree_leaves([fake(source) for source in node.all_input_nodes])
    return node.target is not log_api_usage and not any(isinstance(each, Tensor) for each in operands)


def is_check(node: fx.Node) -> bool:
    """Whether all that it may do is to raise."""
    op: Any = node.target
    if isinstance(op, OpOverloadPacket):
        op = getattr(op, op.overloads()[0])
    if isinstance(op, OpOverload):
        return op.namespace in ("aten", "jagfuse") and not schema_of(op).returns and not schema_of(op).is_mutable
    return op in _CHECKS
