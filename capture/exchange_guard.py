"""Keeps a frame that has merged its exchanges from ever running them unmerged.

Dynamo answers the recompile limit, or a graph break in a loop, by running the frame eagerly. The other ranks would
take those separate exchanges for the merged one, so here that is an error instead.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import convert_frame, exc
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

from jagfuse import capture
from jagfuse.ir.exchange import ProtocolError, merges


class _CannotMerge(ProtocolError, exc.UncapturedHigherOrderOpError):
    """Dynamo passes its second base on to the caller even under `suppress_errors`."""

    def __init__(self, code: types.CodeType, cause: str) -> None:
        where = f"{code.co_filename}:{code.co_firstlineno}: {code.co_name}"
        message = f"{where} merges exchanges, as the other ranks expect, but cannot be compiled that way again: {cause}"
        exc.UncapturedHigherOrderOpError.__init__(self, message)


@torch.compiler.assume_constant_result
def is_traced_for_jagfuse() -> bool:
    return capture.has_run_passes()


def install() -> None:
    compile_frame: Callable[..., Any] = convert_frame._compile
    merging: weakref.WeakSet[types.CodeType] = weakref.WeakSet()

    @functools.wraps(compile_frame)
    def guarded(code: types.CodeType, *args: Any, **kwargs: Any) -> Any:
        if code in merging and not _debug_get_cache_entry_list(code):
            merging.discard(code)  # The compiler was reset.
        before = merges.count
        try:
            result = compile_frame(code, *args, **kwargs)
        except Exception as error:
            falls_back = isinstance(error, exc.Unsupported | exc.UserError) or torch._dynamo.config.suppress_errors
            if code in merging and falls_back:
                raise _CannotMerge(code, str(error).strip().partition("\n")[0]) from error
            raise
        is_compiled = result.guarded_code is not None and result.guarded_code.code != code
        if merges.count > before and is_compiled:
            merging.add(code)  # Whether it merged what the others did is settled before anything is sent.
        elif code in merging and (not is_compiled or _resumes(result.guarded_code.code)):
            raise _CannotMerge(code, "it has a new graph break, or has reached the recompile limit")
        return result

    convert_frame._compile = guarded


def _resumes(code: types.CodeType) -> bool:
    return any(name.startswith("__resume_at") for name in code.co_names)
