"""A `torch.compile` backend that batches loops over ragged rows and embedding tables into fused kernels."""

from jagfuse import ops
from jagfuse._backend import backend
from jagfuse._explain import Report, explain
from jagfuse.capture import exchange_guard as _exchange_guard
from jagfuse.ir.diagnostics import UnbatchedLoopError
from jagfuse.ir.options import Options

__all__ = ["Options", "Report", "UnbatchedLoopError", "backend", "explain", "ops"]

_exchange_guard.install()
