"""Lookups in quantized tables. Only the rows that are read get dequantized."""

from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.table_rows import dequantize, pool_rows
from jagfuse.lowering.portable.jagged import require


def _embedding(weight: Tensor, input: Tensor, bits: int, width: int) -> Tensor:
    require((input >= 0) & (input < weight.shape[0]), "", "an id is out of range for its quantized table")
    return dequantize(weight.index_select(0, input.flatten()), bits, width).view(*input.shape, width)


def _bag(
    weight: Tensor,
    input: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    bits: int,
    width: int,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    if offsets is None:
        rows = _embedding(weight, input.flatten(), bits, width)
        return pool_rows(rows, input, None, per_sample_weights, mode, False, padding_idx)
    bounds = torch.cat([offsets, offsets.new_full((1,), input.shape[0])])
    is_sound = (bounds[1:] >= bounds[:-1]).all() & ((bounds[0] == 0) | (offsets.shape[0] == 0))
    require(is_sound, "", "the offsets of a quantized bag do not start at 0, fall, or overrun its ids")
    if (
        include_last_offset
    ):  # The ids past the last offset are never looked at, and make one more bag, which is dropped.
        input = input.where(torch.arange(input.shape[0], device=input.device) < offsets[-1], 0)
    rows = _embedding(weight, input, bits, width)
    pooled = pool_rows(rows, input, offsets.long(), per_sample_weights, mode, False, padding_idx)
    return pooled.narrow(0, 0, offsets.shape[0] - 1) if include_last_offset else pooled


SPELLINGS: dict[str, Any] = {"quantized_bag": _bag, "quantized_embedding": _embedding}
