"""A stack of weights that kernels read where they lie."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.library import custom_op


@custom_op("jagfuse::stacked", mutates_args=())
def stacked(members: Sequence[Tensor]) -> Tensor:
    """`torch.stack(members)`. It is never made if only row kernels read it."""
    return torch.stack(list(members)).contiguous()


stacked.register_fake(lambda members: members[0].new_empty(len(members), *members[0].shape))
stacked.register_autograd(lambda ctx, gradient: list(gradient.unbind(0)))
