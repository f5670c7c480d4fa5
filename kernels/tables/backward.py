"""What keeps the backward of a grouped or sharded lookup honest: copies of what forward read, and no second order."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from jagfuse.kernels.tables.operands import joined

Gradients = Sequence[Tensor | None]

_SHORT = 512


class Snapshot:
    """Copies the ids, offsets and sample weights in `slots`: autograd does not see NumPy refill such a buffer.

    With hundreds of features, a clone of each would cost more than the lookup. So all of one type go into one block.
    """

    def __init__(self, operands: Sequence[Tensor], slots: Sequence[int]) -> None:
        alike = defaultdict(list)
        for slot in slots:
            alike[operands[slot].dtype, operands[slot].ndim].append(slot)
        self.slots, self._kinds = slots, list(alike.values())

    def take(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The blocks, for operands of the types that this was made for."""
        return [joined([operands[slot] for slot in slots]) for slots in self._kinds]

    def restore(self, operands: Sequence[Tensor], blocks: Sequence[Tensor]) -> list[Tensor]:
        """`operands` as they were when `blocks` were taken."""
        restored = list(operands)
        for slots, block in zip(self._kinds, blocks, strict=True):
            tensors = [operands[slot] for slot in slots]
            # To compare short tensors is cheaper than to make a view for each, but on a GPU it would wait.
            if block.is_cpu and len(block) < _SHORT * len(slots) and torch.equal(block, joined(tensors)):
                continue
            copies = block.split_with_sizes([tensor.numel() for tensor in tensors])
            for slot, tensor, copy in zip(slots, tensors, copies, strict=True):
                restored[slot] = copy if tensor.ndim == 1 else copy.view(tensor.shape)
        return restored


def first_order(compute: Callable[[], Gradients], inputs: Gradients) -> Gradients:
    """`compute()`, whose results depend on `inputs`. Under `create_graph`, to differentiate them raises.

    torch's `once_differentiable` looks only at the incoming gradients, and so drops the terms through saved tensors.
    """
    return _FirstOrder.apply(compute, *inputs) if torch.is_grad_enabled() else compute()


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Gradients], *inputs: Tensor | None) -> Gradients:
        ctx.set_materialize_grads(False)
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> NoReturn:
        raise RuntimeError(
            "grouped and sharded table lookups have no double backward: a gradient that was taken through one with "
            "create_graph=True cannot be differentiated; run that lookup uncompiled, on a table that is not sharded"
        )
