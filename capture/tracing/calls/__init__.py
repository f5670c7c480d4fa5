"""The calls that make rows, pass them on, or consume them; and those that need help inside a loop body.

A handler returns the call's result, or `NotImplemented` to leave the call to Dynamo.
"""

from jagfuse.capture.tracing.calls import consumers, numbers, reductions
from jagfuse.capture.tracing.calls.in_body import TAKE_SIZES, has_stand_in, public_name, with_integers
from jagfuse.capture.tracing.calls.producers import drained
from jagfuse.capture.tracing.calls.table import HANDLERS

__all__ = [
    "HANDLERS",
    "TAKE_SIZES",
    "consumers",
    "drained",
    "has_stand_in",
    "numbers",
    "public_name",
    "reductions",
    "with_integers",
]
