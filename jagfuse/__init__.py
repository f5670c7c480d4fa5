"""A `torch.compile` backend that batches loops over ragged rows and embedding tables into fused kernels."""

from typing import TYPE_CHECKING, Any

from jagfuse import ops
from jagfuse._deploy import export, package
from jagfuse._explain import explain, rewrite
from jagfuse._extend import Rows, batching_rule
from jagfuse._report.report import Report
from jagfuse.capture.as_written import as_written
from jagfuse.ir.diagnostics import UnbatchedLoopError, VerificationError
from jagfuse.ir.options import Options

if TYPE_CHECKING:
    from jagfuse._backend import backend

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
    "export",
    "ops",
    "package",
    "rewrite",
]


def __getattr__(name: str) -> Any:
    """Dynamo is left untouched until something asks for the backend, as `torch.compile` does."""
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jagfuse._backend import backend

    return backend
