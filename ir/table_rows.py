"""Row-wise quantized tables, in torch's own layout, and the op that looks one up.

8 bits: `[width bytes][float32 scale][float32 bias]`
4 bits: `[ceil(width / 2) bytes][float16 scale][float16 bias]`, the even column in the low nibble
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir.compat.operators import schema_of

_TORCH_OPS = torch.library.Library("quantized", "IMPL")


def row_bytes(width: int, bits: int) -> int:
    return width + 8 if bits == 8 else (width + 1) // 2 + 4


def dequantize(rows: Tensor, bits: int, width: int) -> Tensor:
    """`[n, row_bytes]` of uint8 as `[n, width]` of float32."""
    if bits == 8:
        levels, scaling = rows[:, :width], _read_as(rows[:, width:], torch.float32)
    else:
        pairs, scaling = rows[:, :-4], _read_as(rows[:, -4:], torch.float16).float()
        levels = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)[:, :width]
    return levels.float() * scaling[:, :1] + scaling[:, 1:]


def torch_rows(module: Any) -> tuple[Tensor, int]:
    """The rows and bits of a `torch.ao.nn.quantized` table. It hides its own bytes, so these are a copy."""
    weight = module.weight()
    bits, scale = 4 if weight.dtype == torch.quint4x2 else 8, weight.q_per_channel_scales()
    scaling = torch.stack([scale, -weight.q_per_channel_zero_points() * scale], 1)
    scaling = scaling.to(torch.float32 if bits == 8 else torch.float16).view(torch.uint8)
    return torch.cat([weight.int_repr().view(len(scale), -1), scaling], 1), bits


def _read_as(columns: Tensor, dtype: torch.dtype) -> Tensor:
    return columns.new_empty(columns.shape).copy_(columns).view(dtype)


@torch.library.custom_op("jagfuse::quantized_bag", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def quantized_bag(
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
    """`F.embedding_bag` on the dequantized table. Only the rows that are read get dequantized.

    It reads the offsets on the host, which a CUDA graph cannot do.
    """
    if offsets is not None and bool((offsets.diff(append=offsets.new_tensor([input.numel()])) < 0).any()):
        raise RuntimeError(f"the offsets of a quantized bag fall, or overrun its {input.numel()} ids")
    if offsets is not None and include_last_offset:
        stop = int(offsets[-1])
        input, per_sample_weights = input[:stop], None if per_sample_weights is None else per_sample_weights[:stop]
    rows = dequantize(F.embedding(input.flatten(), weight), bits, width)
    return pool_rows(rows, input, offsets, per_sample_weights, mode, include_last_offset, padding_idx)


def pool_rows(
    rows: Tensor,
    input: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    """`F.embedding_bag`, given the row of each id."""
    places = torch.arange(input.numel(), device=input.device).view(input.shape)

    def pooled(values: Tensor, mode: str, factors: Tensor | None = None) -> Tensor:
        return F.embedding_bag(places, values, offsets, None, 2.0, False, mode, False, factors, include_last_offset)

    factors = None if per_sample_weights is None else per_sample_weights.float()
    if padding_idx is None:
        return pooled(rows, mode, factors)
    # torch's own `padding_idx` would fix the number of ids in a trace.
    counts = pooled((is_kept := (input != padding_idx).flatten()[:, None]).float(), "sum")
    if mode == "max":
        return pooled(rows.where(is_kept, -torch.inf), "max").where(counts > 0, 0)
    sums = pooled(rows.where(is_kept, 0), "sum", None if factors is None else factors.where(input != padding_idx, 0))
    return sums / counts.clamp(min=1) if mode == "mean" else sums


@quantized_bag.register_fake
def _(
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
    bags = input.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)
    return weight.new_empty((bags, width), dtype=torch.float32)


@torch.library.custom_op("jagfuse::quantized_embedding", mutates_args=())
def quantized_embedding(weight: Tensor, input: Tensor, bits: int, width: int) -> Tensor:
    """`F.embedding` on the dequantized table."""
    return dequantize(F.embedding(input.flatten(), weight), bits, width).reshape(*input.shape, width)


@quantized_embedding.register_fake
def _(weight: Tensor, input: Tensor, bits: int, width: int) -> Tensor:
    return weight.new_empty((*input.shape, width), dtype=torch.float32)


def _describe_torch_bag(name: str, bits: int) -> None:
    """Without a meta kernel, Dynamo cannot put one of torch's quantized bags in a graph."""
    operator = getattr(torch.ops.quantized, name).default
    if operator.has_kernel_for_dispatch_key("Meta"):
        return
    names = [argument.name for argument in schema_of(operator).arguments]

    def describe(*args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(names, args, strict=False)) | kwargs
        weight, offsets = given["weight"], given.get("offsets")
        closed = int(given.get("include_last_offset", False))
        bags = given["indices"].shape[0] if offsets is None else offsets.shape[0] - closed
        width = (weight.shape[1] - row_bytes(0, bits)) * (8 // bits)
        return weight.new_empty((bags, width), dtype=torch.float32)

    _TORCH_OPS.impl(name, describe, "Meta")


_describe_torch_bag("embedding_bag_byte_rowwise_offsets", 8)
_describe_torch_bag("embedding_bag_4bit_rowwise_offsets", 4)
