"""The hooks on a tensor, and the nodes of autograd's graph."""

from typing import Any

import torch
from torch import Tensor

next_node_number = torch.autograd._get_sequence_nr
"""What `node_number` will give for the next node that this thread makes."""


def node_number(node: Any) -> int:
    return node._sequence_nr()


def gradient_hooks(tensor: Tensor) -> list[Any]:
    """The hooks from `register_hook`, which run before the gradient is stored."""
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def allows_saved_tensor_hooks() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
