"""A `torch.compile` backend that batches loops over ragged rows and embedding tables into fused kernels."""

from jagfuse import ops
from jagfuse._backend import backend
from jagfuse._explain import explain, rewrite
from jagfuse._extend import Rows, batching_rule
from jagfuse._report.report import Report
from jagfuse.capture.as_written import as_written
from jagfuse.ir.diagnostics import UnbatchedLoopError, VerificationError
from jagfuse.ir.options import Options

__all__ = [
    "Options",
    "Report",
    "Rows",
    "UnbatchedLoopError",
    "VerificationError",
    "as_written",
    "backend",
    "batching_rule",
    "explain",
    "ops",
    "rewrite",
]
