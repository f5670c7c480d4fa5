"""Keeps each frame's journal beside the code that runs for it, so that a report is whole on a cache hit."""

import contextlib
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch._dynamo.eval_frame import skip_code

from jagfuse.ir.diagnostics import Journal

_journals: dict[int, Journal] = {}
_retries: list[list[tuple[Journal, str]]] = []


def keep(code: types.CodeType, journal: Journal) -> None:
    if id(code) not in _journals:
        weakref.finalize(code, _journals.pop, id(code), None)
    _journals[id(code)] = journal


@contextlib.contextmanager
def watching() -> Iterator[list[Journal]]:
    """The journals of the frames that this thread runs in the block."""
    seen: dict[int, Journal] = {}
    journals: list[Journal] = []

    def notice(frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call" and id(frame.f_code) in _journals and id(frame.f_code) not in seen:
            seen[id(frame.f_code)] = _journals[id(frame.f_code)]
            journals.append(seen[id(frame.f_code)])

    skip_code(notice.__code__)
    with _profiler(notice):
        yield journals


@contextlib.contextmanager
def retries() -> Iterator[list[tuple[Journal, str]]]:
    """The frames that ran as written in the block because their batched code gave up, each with the cause."""
    _retries.append(found := [])  # type: ignore[var-annotated]
    try:
        yield found
    finally:
        _retries[:] = [each for each in _retries if each is not found]


def retried(journal: Journal, cause: str) -> None:
    for found in _retries:
        found.append((journal, cause))


def paused() -> contextlib.AbstractContextManager[None]:
    """Compiling makes a great many calls, and none of them is of interest."""
    is_ours = getattr(sys.getprofile(), "__module__", None) == __name__
    return _profiler(None) if is_ours else contextlib.nullcontext()


@contextlib.contextmanager
def _profiler(function: Any) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(before)
