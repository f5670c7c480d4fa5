"""`jagfuse.as_written`. In a trace it marks the nodes of its region, for capture and the passes to leave alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import traceback

from jagfuse.capture.records import skip_code
from jagfuse.ir.diagnostics import AS_WRITTEN


def as_written(function: Callable[..., Any] | None = None, /) -> Any:
    """A context manager and decorator: nothing in the region is rewritten, and `strict` ignores its loops."""
    return _region() if function is None else _region()(function)


@contextlib.contextmanager
def _region() -> Iterator[None]:
    if torch.compiler.is_compiling():
        with traceback.annotate({AS_WRITTEN: True}):
            yield
    else:
        # After a graph break the region runs here, and the functions that it calls would be compiled unmarked.
        callback = torch._C._dynamo.eval_frame.set_eval_frame(None)
        try:
            yield
        finally:
            torch._C._dynamo.eval_frame.set_eval_frame(callback)


def is_tracing_a_region() -> bool:
    return AS_WRITTEN in traceback.get_current_meta().get("custom", ())


skip_code(as_written.__code__)
skip_code(_region.__wrapped__.__code__)  # type: ignore[attr-defined]
