"""Stand-ins for torch's layers, and for the fused ones that its modules call when no gradient is needed."""

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.body_ops import fresh
from jagfuse.ir.compat.targets import fused_encoder_layer
from jagfuse.ir.stand_ins.table import stands_for

_PADDING_MASK = 1  # ATen's number for a mask of `[batch, keys]`

# Its own code, with the one call in it that cannot be traced replaced.
_original: Any = F.multi_head_attention_forward
_names = _original.__globals__ | {"scaled_dot_product_attention": body_ops.attention}
stands_for(_original)(types.FunctionType(_original.__code__, _names, None, _original.__defaults__))


@stands_for(F.embedding_bag)
def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    is_plain = all(each is None for each in (offsets, max_norm, per_sample_weights)) and not scale_grad_by_freq
    if not is_plain or input.dim() != 2 or mode not in ("sum", "mean") or weight.dtype.itemsize < 4:
        return NotImplemented
    row_loop.assume(input.shape[1] > 0, True, "AssumptionFailed", "a matrix of ids has no columns")
    counts = (input != (-1 if padding_idx is None else padding_idx % weight.shape[0])).unsqueeze(2)
    sums = torch.where(counts, F.embedding(input, weight, padding_idx, sparse=sparse), 0).sum(1)
    return sums if mode == "sum" else sums / counts.sum(1).clamp(min=1)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_kind: int | None = None,
) -> tuple[Tensor, Tensor]:
    row_loop.assume(query.numel() > 0, True, "AssumptionFailed", "attention is given an empty row")
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = (F.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    scores = query * (width // heads) ** -0.5 @ key.mT
    if mask is not None:
        hidden = mask[:, None, None] != 0 if mask_kind == _PADDING_MASK else mask != 0
        row_loop.assume(hidden.all(-1).any(), False, "AssumptionFailed", "a mask hides every key")
        scores = scores.masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1)
    result = fresh(F.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias))
    return result, (weights.mean(1) if averages_weights else weights) if needs_weights else result.new_empty(0)


@stands_for(fused_encoder_layer)
def encoder_layer(tokens: Tensor, *args: Any) -> Tensor:
    attention, (uses_gelu, norms_first, eps), norms, feed = args[:6], args[6:9], args[9:13], args[13:17]
    mask, mask_kind = (*args[17:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return fused_attention(x, x, x, *attention, mask, False, True, mask_kind)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *feed[:2])
        return F.linear(F.gelu(hidden) if uses_gelu else hidden.relu(), *feed[2:])

    for block, (weight, bias) in zip((attend, feed_forward), (norms[:2], norms[2:]), strict=True):
        if norms_first:
            tokens = tokens + block(F.layer_norm(tokens, weight.shape, weight, bias, eps))
        else:
            tokens = F.layer_norm(tokens + block(tokens), weight.shape, weight, bias, eps)
    return fresh(tokens)
