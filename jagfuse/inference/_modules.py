"""Embedding modules whose rows are quantized."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from jagfuse.inference._read_only import ReadOnly
from jagfuse.ir.table_rows import dequantize, quantized_bag, quantized_embedding, row_bytes
from jagfuse.ir.tables import Feature, Plan, Result, Table
from jagfuse.kernels import targets
from jagfuse.kernels.tables.lookup import launcher_for

FORMAT_VERSION = 1


class _QuantizedTable(nn.Module):
    """The `state_dict` holds `weight`, the packed rows, and `format`: the version, the bits and the width."""

    format: Tensor
    table_name = "weight"

    def __init__(self, weight: Tensor, embedding_dim: int, bits: int, dtype: torch.dtype) -> None:
        super().__init__()
        if bits not in (4, 8) or weight.dtype != torch.uint8 or weight.shape[1:] != (row_bytes(embedding_dim, bits),):
            raise ValueError(f"{tuple(weight.shape)} {weight.dtype} is not rows of {embedding_dim} {bits}-bit values")
        self.num_embeddings, self.embedding_dim, self.bits, self.result_type = len(weight), embedding_dim, bits, dtype
        self._buffers["weight"] = weight
        self.register_buffer("format", torch.tensor([FORMAT_VERSION, bits, embedding_dim]))

    @property
    def packed(self) -> Tensor:
        """The stored rows. Their buffer is named `weight`, which is their key in a checkpoint."""
        return self._buffers["weight"]  # type: ignore[return-value]

    @property
    def weight(self) -> Tensor:
        """The table's values, for code that was written for the float table. Each read dequantizes all of it."""
        if is_compiling():
            return self.dequantize().to(self.result_type)
        with torch.inference_mode(False):  # A write is found by the version counter, which that mode leaves out.
            return self.dequantize().to(self.result_type).as_subclass(ReadOnly)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, Tensor) and (value.dtype, value.shape) == (torch.uint8, self.packed.shape):
            self._buffers["weight"] = value  # As `load_state_dict(assign=True)` does.
        else:
            raise TypeError(f"{self.table_name!r} is quantized, so it takes only packed rows; set it, then quantize")

    def dequantize(self) -> Tensor:
        """The whole table as float32."""
        return dequantize(self.packed, self.bits, self.embedding_dim)

    def _alone(self, feature: Feature, *given: Tensor | None) -> Tensor:
        """Uncompiled, a lookup is a group of one."""
        table = Table(self.table_name, self.embedding_dim, torch.float32, self.bits)
        plan, target = (
            Plan((table,), (feature,), (Result(1, self.result_type),)),
            targets.resolve("auto", self.packed.device),
        )
        operands = [self.packed, *(tensor.resolve_neg() for tensor in given if tensor is not None)]
        return launcher_for(plan, target, False).pool(operands, False)[0][0]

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
        if input.dim() != 1 + (offsets is None) or (per_sample_weights is not None and self.mode != "sum"):
            raise ValueError("a bag takes 1-D ids with offsets or 2-D ids without, and sample weights only for a sum")
        factors = None if per_sample_weights is None else per_sample_weights.detach()
        if is_compiling():
            settings = self.bits, self.embedding_dim, self.mode, self.include_last_offset, self.padding_idx
            return quantized_bag(self.packed, input, offsets, factors, *settings).to(self.result_type)
        feature = Feature.of_bag(self.mode, offsets, self.include_last_offset, factors, self.padding_idx)
        return self._alone(feature, input, offsets, factors)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class QuantizedEmbedding(_QuantizedTable):
    """Called like `nn.Embedding`."""

    def __init__(self, weight: Tensor, embedding_dim: int, bits: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(weight, embedding_dim, bits, dtype)

    def forward(self, input: Tensor) -> Tensor:
        if is_compiling():
            return quantized_embedding(self.packed, input, self.bits, self.embedding_dim).to(self.result_type)
        return self._alone(Feature(0), input.flatten()).view(*input.shape, self.embedding_dim)
