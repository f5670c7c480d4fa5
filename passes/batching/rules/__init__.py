"""The batching rules, one module for each family of operators. Importing this fills the tables."""

from jagfuse.passes.batching.rules import (
    composites,
    creation,
    draws,
    fallbacks,
    indexing,
    ordering,
    pieces,
    pointwise,
    preconditions,
    products,
    quantized,
    reductions,
    shapes,
    sharded,
    windows,
)
from jagfuse.passes.batching.rules.table import decompose, rule_for

__all__ = [
    "composites",
    "creation",
    "decompose",
    "draws",
    "fallbacks",
    "indexing",
    "ordering",
    "pieces",
    "pointwise",
    "preconditions",
    "products",
    "quantized",
    "reductions",
    "rule_for",
    "shapes",
    "sharded",
    "windows",
]
