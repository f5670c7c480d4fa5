"""Gets each row loop into the graph once. The only home of private Dynamo APIs.

Dynamo traces a frame by interpreting its bytecode. While it does so for this backend, the tracer here takes
over the few instructions and calls that concern rows: a loop's body is traced once on a symbolic index, and
both arms of a branch in it are traced. No source is needed, and the user's code is never replaced.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jagfuse.capture.client import Client

_MOVED = (AttributeError, ImportError, KeyError, TypeError)


@dataclass
class _Hook:
    problem: str | None = "jagfuse.capture.install was not called"
    is_compiling: Callable[[], bool] = lambda: False


_hook = _Hook()


def install(client_of: Callable[[Any], Client | None]) -> None:
    """Lifts loops for the compilers that `client_of` knows. If Dynamo's internals have moved, it does what it can."""
    try:
        from jagfuse.capture.hook.wrapper import wrap_frame_compiler

        try:
            from jagfuse.capture.hook import frames

            compile_frame = frames.FrameCompiler(client_of)
        except _MOVED:
            wrap_frame_compiler(lambda stock, arguments: stock())
            raise
        wrap_frame_compiler(compile_frame)
    except _MOVED as error:
        _hook.problem = f"{type(error).__name__}: {error}"
    else:
        _hook.problem, _hook.is_compiling = None, frames.is_compiling


def lifting_problem() -> str | None:
    """Why loops cannot be lifted with this torch, if they cannot."""
    return _hook.problem


def is_hooked() -> bool:
    """Whether this thread is compiling a frame for jagfuse, so that its graph goes through the passes."""
    return _hook.is_compiling()
