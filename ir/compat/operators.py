"""Torch's operators, and what it knows about them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._higher_order_ops.while_loop import while_loop_op
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes


def schema_of(op: OpOverload) -> Any:
    return op._schema


def operator_behind(function: Any) -> Any:
    """The operator that `torch.library.custom_op` defined for `function`. Anything else stands for itself."""
    return getattr(function, "_opoverload", function)


@contextlib.contextmanager
def without_vmap_fallback() -> Iterator[None]:
    """Makes `vmap` raise for an operator that it would otherwise call in a loop."""
    functorch: Any = torch._C._functorch
    had_fallback = functorch._is_vmap_fallback_enabled()
    functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_enabled(had_fallback)
