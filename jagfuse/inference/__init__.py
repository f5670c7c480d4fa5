"""Serving: row-wise quantized tables, whose compiled lookups are one kernel with the dequantisation inside."""

from jagfuse.inference._modules import QuantizedEmbedding, QuantizedEmbeddingBag
from jagfuse.inference._quantize import quantize

__all__ = ["QuantizedEmbedding", "QuantizedEmbeddingBag", "quantize"]
