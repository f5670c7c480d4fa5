"""Chooses the one device on which all the work of a batched loop runs.

Lengths, offsets and ids often stay on the CPU beside values on a GPU. They are uploaded once, ahead of the loop.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.diagnostics import Declined
from jagfuse.passes.batching.tape import Step


def device_of(operands: Sequence[Any], steps: Sequence[Step]) -> torch.device:
    given = [each for each in operands if isinstance(each, Tensor)]
    made = [each for each in tree_leaves([step.result for step in steps]) if isinstance(each, Tensor)]
    device, *others = {each.device for each in (*given, *made) if not each.is_cpu} or [torch.device("cpu")]
    if others:
        raise Declined(f"the loop works on both {device} and {others[0]}", "keep each loop to one GPU")
    # Eager would move only the rows that it needs, and the whole of such a tensor may not fit on the device.
    if any(each.device != device and each.is_floating_point() and each.dim() > 1 for each in given):
        raise Declined(f"the loop works on values both on the CPU and on {device}", "move them before the loop")
    return device
