"""Keeps the gradient mode out of what eager does without any operator.

Putting a tensor in a list, taking it out again and choosing it in a branch keep its history in any mode. The trace
does these with operators, which lose it under `no_grad`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.capture.tracing.audit.trace import Trace
from jagfuse.ir import body_ops
from jagfuse.ir.compat.targets import set_grad_enabled
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.effects import name_of
from jagfuse.ir.symbols import fake


def current() -> tuple[Any, ...]:
    casts = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    return torch.is_grad_enabled(), *casts


def check_switches(body: Iterable[fx.Node]) -> None:
    """Batched operators all run in the mode that the loop began in, which is the present one."""
    for node in body:
        enables = node.target is set_grad_enabled and node.args[0] and not torch.is_grad_enabled()
        if enables or name_of(node) == "_enter_inference_mode":
            raise Declined("the loop turns gradients or inference mode on", "switch the mode outside the loop")


@dataclass(frozen=True)
class _Row:
    node: fx.Node
    base: Tensor
    base_version: int


class Modes:
    def __init__(self) -> None:
        self._cut: dict[int, Tensor] = {}
        """The stand-ins that have lost a history which eager keeps."""
        self._rows: list[_Row] = []

    def note_move(self, result: Tensor, sources: Sequence[Tensor]) -> None:
        if not torch.is_grad_enabled() and any(each.requires_grad or id(each) in self._cut for each in sources):
            self._cut[id(result)] = result

    def has_lost_history(self, trace: Trace) -> Tensor | None:
        """A stand-in that was made under `no_grad`, and is used or handed on with gradients."""
        switches = [node for node in trace.nodes if node.target is set_grad_enabled]
        is_enabled = bool(switches) and not switches[0].args[0]
        for node in [*trace.nodes, trace.output] if switches and self._cut else ():
            if node in switches:
                is_enabled = bool(node.args[0])
            elif (is_enabled and name_of(node) != "size") or node is trace.output:
                for tensor in map(fake, trace.tensor_inputs(node)):
                    if id(tensor) in self._cut:
                        return tensor
        return None

    def note_row(self, row: fx.Node, base: Tensor, base_version: int) -> None:
        """`row` is one of the views that eager made of `base` all at once, with gradients on."""
        self._rows.append(_Row(row, base, base_version))

    def uses_a_changed_row(self) -> bool:
        """Autograd refuses such a view once its base is changed. Ask at the end of each body."""
        rows, self._rows = self._rows, []
        changed = [row.node for row in rows if row.base.requires_grad and version_of(row.base) != row.base_version]
        users = [user for node in changed for user in node.users]
        return any(user.target is body_ops.assign or getattr(fake(user), "requires_grad", False) for user in users)
