"""A `torch.compile` backend that batches loops over ragged rows and embedding tables into fused kernels."""

from jagfuse._backend import backend
from jagfuse._explain import Report, explain
from jagfuse.ir.diagnostics import UnbatchedLoopError
from jagfuse.ir.options import Options

__all__ = ["Options", "Report", "UnbatchedLoopError", "backend", "explain"]
