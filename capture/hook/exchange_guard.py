"""Keeps a frame that has merged its exchanges from ever running them unmerged.

Dynamo answers the recompile limit, or a graph break in a loop, by running the frame eagerly. The other ranks would
take those separate exchanges for the merged one, so here that is an error instead.
"""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

from jagfuse.ir.exchange import ProtocolError, merges


class _CannotMerge(ProtocolError, exc.UncapturedHigherOrderOpError):
    """Dynamo passes its second base on to the caller even under `suppress_errors`."""

    def __init__(self, code: types.CodeType, cause: str) -> None:
        where = f"{code.co_filename}:{code.co_firstlineno}: {code.co_name}"
        message = f"{where} merges exchanges, as the other ranks expect, but cannot be compiled that way again: {cause}"
        exc.UncapturedHigherOrderOpError.__init__(self, message)


class ExchangeGuard:
    def __init__(self) -> None:
        self._merging: weakref.WeakSet[types.CodeType] = weakref.WeakSet()

    def compile(self, code: types.CodeType, compile_frame: Callable[[bool], Any]) -> Any:
        """`compile_frame` is told whether the frame must stay in one piece."""
        if code in self._merging and not _debug_get_cache_entry_list(code):
            self._merging.discard(code)  # The compiler was reset.
        before = merges.count
        try:
            result = compile_frame(code in self._merging)
        except Exception as error:
            falls_back = isinstance(error, exc.Unsupported | exc.UserError) or torch._dynamo.config.suppress_errors
            if code in self._merging and falls_back:
                raise _CannotMerge(code, str(error).strip().partition("\n")[0]) from error
            raise
        is_compiled = result.guarded_code is not None and result.guarded_code.code != code
        if merges.count > before and is_compiled:
            self._merging.add(code)  # Whether it merged what the others did is settled before anything is sent.
        elif code in self._merging and (not is_compiled or _resumes(result.guarded_code.code)):
            raise _CannotMerge(code, "it has a new graph break, or has reached the recompile limit")
        return result


def _resumes(code: types.CodeType) -> bool:
    return any(name.startswith("__resume_at") for name in code.co_names)
