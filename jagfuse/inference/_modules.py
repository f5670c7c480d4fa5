"""Embedding modules whose rows are quantized."""

from typing import Any

import torch
from torch import Tensor, nn

from jagfuse.ir.table_rows import dequantize, quantized_bag, quantized_embedding, row_bytes

FORMAT_VERSION = 1


class _QuantizedTable(nn.Module):
    """The `state_dict` holds `weight`, the packed rows, and `format`: the version, the bits and the width."""

    weight: Tensor
    format: Tensor

    def __init__(self, weight: Tensor, embedding_dim: int, bits: int, dtype: torch.dtype) -> None:
        super().__init__()
        if bits not in (4, 8) or weight.dtype != torch.uint8 or weight.shape[1:] != (row_bytes(embedding_dim, bits),):
            raise ValueError(f"{tuple(weight.shape)} {weight.dtype} is not rows of {embedding_dim} {bits}-bit values")
        self.num_embeddings, self.embedding_dim, self.bits, self.result_type = len(weight), embedding_dim, bits, dtype
        self.register_buffer("weight", weight)
        self.register_buffer("format", torch.tensor([FORMAT_VERSION, bits, embedding_dim]))

    def dequantize(self) -> Tensor:
        """The whole table as float32."""
        return dequantize(self.weight, self.bits, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        table, weight, format = prefix.rstrip("."), state_dict.get(prefix + "weight"), state_dict.get(prefix + "format")
        if format is not None:
            version, *layout = format.tolist()
            if version > FORMAT_VERSION:
                raise RuntimeError(f"table {table!r} has format version {version}; this jagfuse reads {FORMAT_VERSION}")
            if layout != [self.bits, self.embedding_dim]:
                raise RuntimeError(
                    f"table {table!r} was saved with [bits, width] {layout}, but has {[self.bits, self.embedding_dim]}"
                )
        if weight is not None and (weight.dtype != torch.uint8 or format is None):
            raise RuntimeError(f"table {table!r} was not saved quantized; load the checkpoint first, then quantize")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class QuantizedEmbeddingBag(_QuantizedTable):
    """Called like `nn.EmbeddingBag`. Mean and max stay mean and max."""

    def __init__(
        self,
        weight: Tensor,
        embedding_dim: int,
        bits: int,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(weight, embedding_dim, bits, dtype)
        self.mode, self.include_last_offset, self.padding_idx = mode, include_last_offset, padding_idx

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        settings = self.bits, self.embedding_dim, self.mode, self.include_last_offset, self.padding_idx
        factors = None if per_sample_weights is None else per_sample_weights.detach()
        return quantized_bag(self.weight, input, offsets, factors, *settings).to(self.result_type)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class QuantizedEmbedding(_QuantizedTable):
    """Called like `nn.Embedding`."""

    def __init__(self, weight: Tensor, embedding_dim: int, bits: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(weight, embedding_dim, bits, dtype)

    def forward(self, input: Tensor) -> Tensor:
        rows = quantized_embedding(self.weight, input, self.bits, self.embedding_dim)
        return rows.to(self.result_type)
