"""Stochastic rounding to half precision in plain PyTorch. `rounding.h` and `triton/rounding.py` give the same bits.

The noise is a hash of a seed and of the element's row and column in the whole table. So replicas stay equal, no
generator is advanced, and neither threads nor shards change a result.
"""

import torch
from torch import Tensor

_LOW_WORD = 0xFFFF_FFFF
_LEAST_NORMAL_HALF = 2.0**-14


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int, rows: Tensor, first_column: int) -> Tensor:
    """Each float32 becomes one of its two neighbours in `dtype`, the nearer one more often, and on average itself."""
    columns = torch.arange(first_column, first_column + values.shape[1], device=values.device)
    noise = _scrambled(_scrambled(_scrambled(torch.full_like(rows, seed)) + rows)[:, None] + columns)
    dropped = 16 if dtype == torch.bfloat16 else 13
    # Raised among the least normal numbers, a float16 subnormal keeps its spacing and loses as many bits as the rest.
    lift = torch.zeros_like(values)
    if dtype == torch.float16:
        lift = lift.masked_fill(values.abs() < _LEAST_NORMAL_HALF, _LEAST_NORMAL_HALF).copysign(values)
    bits = (values + lift).view(torch.int32) + (noise >> 32 - dropped).int()
    return values.where(values.isnan(), (bits >> dropped << dropped).view(torch.float32) - lift)


def _scrambled(words: Tensor) -> Tensor:
    for _ in range(2):
        words = words & _LOW_WORD
        words = (words ^ words >> 16) * 0x45D9F3B
    words = words & _LOW_WORD
    return words ^ words >> 16
