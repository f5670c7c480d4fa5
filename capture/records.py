"""Keeps each frame's journal beside the code that runs for it, so that a report is whole on a cache hit."""

import contextlib
import json
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch._dynamo import eval_frame

from jagfuse.ir.compat.runtime import trace_artifact
from jagfuse.ir.diagnostics import Journal, log

_journals: dict[int, Journal] = {}
_retries: list[list[tuple[Journal, str]]] = []
_compilations: list[list[Journal]] = []

skip_code = getattr(eval_frame, "skip_code", lambda code: None)
"""Keeps Dynamo out of a function. Where it is missing, loops are not lifted, but the backend must still load."""


def keep(code: types.CodeType, journal: Journal) -> None:
    if id(code) not in _journals:
        weakref.finalize(code, _journals.pop, id(code), None)
    _journals[id(code)] = journal
    announce(journal)


def announce(journal: Journal) -> None:
    """Tells `logging`, `TORCH_TRACE` and `compilations` of a journal that is complete."""
    for found in _compilations:
        found.append(journal)
    events = [("rewritten", each) for each in journal.rewrites] + [("left", each) for each in journal.declined]
    for verdict, finding in events:
        log.info("%s %s", verdict, finding, extra={"finding": finding})
    if events:
        fields = ("file", "line", "pass_name", "reason", "hint")
        rows = [{"verdict": verdict} | {name: getattr(each, name) for name in fields} for verdict, each in events]
        trace_artifact("jagfuse_findings", "json", json.dumps(rows))
        for code, stage in {stage.code: stage for stage in reversed(journal.stages)}.items():
            trace_artifact(f"jagfuse_graph_{stage.name}", "string", code)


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


def retries() -> contextlib.AbstractContextManager[list[tuple[Journal, str]]]:
    """The frames that ran as written in the block because their batched code gave up, each with the cause."""
    return _collecting(_retries)


def compilations() -> contextlib.AbstractContextManager[list[Journal]]:
    """The journals of the frames that are compiled in the block, on any thread."""
    return _collecting(_compilations)


@contextlib.contextmanager
def _collecting(collectors: list[list[Any]]) -> Iterator[list[Any]]:
    collectors.append(found := [])  # type: ignore[var-annotated]
    try:
        yield found
    finally:
        collectors[:] = [each for each in collectors if each is not found]


def retried(journal: Journal, cause: str) -> None:
    for found in _retries:
        if all(known is not journal for known, _ in found):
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
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # cProfile's cannot be set from Python
            before.enable()  # type: ignore[union-attr]
