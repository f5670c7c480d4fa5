"""Runs a loop body on fake tensors, and lists the ATen calls and markers that it makes.

The many Python spellings of an operation become one, and operators with no rule of their own are broken
into ones that have. Python's arithmetic leaves no steps: a symbolic number carries its own formula.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined, Location
from jagfuse.ir.symbols import memory
from jagfuse.passes.emit import is_query

aten = torch.ops.aten

Decomposer = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
SHARES_MEMORY = "shares memory"
"""The `op` of a step that precedes a write. It holds the target, an operand, and whether the two may be the same."""


@dataclass(eq=False)
class Step:
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    where: Location


def record(body: fx.GraphModule, operands: Sequence[Any], decompose: Decomposer) -> tuple[list[Step], Any]:
    """The steps, and the body's result. `decompose` calls other ops in place of one, or gives NotImplemented."""
    with sdpa_kernel(SDPBackend.MATH), Tape(decompose) as tape:
        return tape.steps, _Runner(body, tape).run(*operands)


class Tape(TorchDispatchMode):
    def __init__(self, decompose: Decomposer) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.where = Location()
        self.differentiable = True
        self._decompose, self._in_marker = decompose, False

    def __enter__(self) -> "Tape":
        row_loop.listeners.append(self._marker)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        row_loop.listeners.remove(self._marker)
        super().__exit__(*exception)

    def _marker(self, marker: Any, args: Sequence[Any]) -> Any:
        outermost, self._in_marker = not self._in_marker, True
        try:
            result = marker.__wrapped__(*args)
        finally:
            self._in_marker = not outermost
        if outermost:
            self.steps.append(Step(marker, args, {}, result, self.where))
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_marker or is_query(op):
            return op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Declined(
                f"{op} draws random numbers, which depend on the order of the rows", "draw them before the loop"
            )
        if op._schema.is_mutable:
            self._before_write(op, args, kwargs)
        with _Reentry(self):
            result = self._decompose(op, args, kwargs)
        if result is NotImplemented:
            result = op(*args, **kwargs)
            self.steps.append(Step(op, args, kwargs, result, self.where))
        return result if self.differentiable else tree_map_only(Tensor, self._detached, result)

    def _before_write(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not self.differentiable:
            raise Declined("the loop changes a tensor in place under no_grad")
        target, *operands = tree_leaves((kwargs.get("out", ()), args))
        is_pointwise = op is aten.copy_.default or torch.Tag.pointwise in op.tags
        for operand in operands:
            if memory(operand) == memory(target):
                self.steps.append(Step(SHARES_MEMORY, (target, operand, is_pointwise), {}, None, self.where))

    def _detached(self, tensor: Tensor) -> Tensor:
        self.steps.append(Step(aten.detach.default, (tensor,), {}, aten.detach.default(tensor), self.where))
        return self.steps[-1].result


class _Reentry(TorchDispatchMode):
    """A mode is off while it handles a call. This one sends the calls of a decomposition back to it."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tape.__torch_dispatch__(op, types, args, kwargs)


class _Runner(fx.Interpreter):
    def __init__(self, body: fx.GraphModule, tape: Tape) -> None:
        super().__init__(body)
        self._tape, self.extra_traceback = tape, False

    def run_node(self, node: fx.Node) -> Any:
        if node.stack_trace:
            self._tape.where = Location.of(node)
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch._C._set_grad_enabled:
            self._tape.differentiable = args[0]
            return None
        if target in (torch._check, torch._assert, torch._assert_async, aten._assert_scalar.default):
            return row_loop.assume(args[0], True, "RuntimeError", "an assertion in a batched loop failed")
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise Declined(f"the loop calls {target.name()}, which has no batching rule")
        return super().call_function(target, args, kwargs)
