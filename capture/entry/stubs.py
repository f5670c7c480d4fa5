"""The code that runs in place of a frame, around its compiled code: it packs lists, or runs the original.

Batched code checks what it assumes about the data. If a check fails, nothing has happened yet that the
caller could see, and the frame's own code runs instead. So errors, too, are exactly those of eager.
"""

import inspect
import random
import traceback
import types
from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.bytecode_transformation import transform_code_object
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.eval_frame import skip_code

from jagfuse.capture.entry.backoff import Backoff
from jagfuse.capture.entry.lists import HIDDEN
from jagfuse.capture.entry.retry import Retry, run_as_written
from jagfuse.capture.tracing.packing import Packing
from jagfuse.capture.tracing.session import Session
from jagfuse.ir.errors import AssumptionFailed

_TEMPLATE = """
def outer():
    {cells} = None
    def entry({parameters}):
        {body}
        {padding} = None
    return entry
"""


def _entry(code: types.CodeType, body: str, **constants: Any) -> types.CodeType:
    """Code with the parameters and free variables of `code`.

    `body` may use `{arguments}`, `{locals}`, `{closure}`, and the names of `constants` in braces.
    """
    names = code.co_varnames[: _parameter_count(code)]
    slots = [f"a{place}" for place in range(len(names))]
    positional, rest = slots[: code.co_argcount], slots[code.co_argcount :]
    keywords, rest = rest[: code.co_kwonlyargcount], rest[code.co_kwonlyargcount :]
    star = [f"*{rest.pop(0)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{name}" for name in rest]
    passed = [f"**{{{names[slots.index(slot)]!r}: {slot}}}" for slot in keywords]
    cells = [f"c{place:04}" for place in range(len(code.co_freevars))]
    fields = {
        "arguments": ", ".join([*positional, *star, *passed, *stars, ""]),
        "locals": "{" + ", ".join(f"{name!r}: {slot}" for name, slot in zip(names, slots, strict=True)) + "}",
        "closure": f"(lambda: ({', '.join(cells)},)).__closure__" if cells else "None",
    }
    source = _TEMPLATE.format(
        cells=" = ".join(["_", *cells]),
        parameters=", ".join([*positional, *(star or ["*"] * bool(keywords)), *keywords, *stars]),
        body=body.format(
            **fields, **{name: f"({'<' + name + '>'!r} if 1 else 0).__call__" for name in constants}
        ).replace("\n", "\n        "),
        # Dynamo copies the frame's cell slots into the last locals of the code that replaces it.
        padding=" = ".join(f"p{place}" for place in range(len(code.co_cellvars) + 1)),
    )
    outer = compile(source, code.co_filename, "exec").co_consts[0]
    entry = next(each for each in outer.co_consts if isinstance(each, types.CodeType))
    values = {f"<{name}>": value for name, value in constants.items()}
    return entry.replace(
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=code.co_firstlineno,
        co_linetable=_same_line(entry),
        co_consts=tuple(values.get(each, each) if isinstance(each, str) else each for each in entry.co_consts),
    )


def _same_line(code: types.CodeType) -> bytes:
    """A line table that puts every instruction on the first line: an entry for each, with no columns."""
    return bytes([0b1_1101_000, 0]) * (len(code.co_code) // 2)


def _parameter_count(code: types.CodeType) -> int:
    return (
        code.co_argcount
        + code.co_kwonlyargcount
        + (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    )


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    skip_code(function.__code__)
    return function


@_untraced
def _without_dynamo(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    callback = set_eval_frame(None)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(callback)


def with_retry(
    original: types.CodeType, compiled: types.CodeType, namespace: dict[str, Any], session: Session
) -> types.CodeType:
    skip_code(compiled)
    journal, check, draws = session.journal, session.check, session.draws_in_python
    backoff, strict = Backoff(), session.client.options.strict
    # Batched code draws other numbers than eager, so which of them runs must follow from the arguments alone.
    may_pause = not session.draws_in_graph

    @_untraced
    def run(closure: Any, /, *args: Any, **kwargs: Any) -> Any:
        cause = paused_by = backoff.pause > 0 and _without_dynamo(backoff.reason_to_skip)
        if not paused_by:
            state = random.getstate() if draws else None
            try:
                result = types.FunctionType(compiled, namespace, None, None, closure)(*args, **kwargs)
                backoff.failures = 0
                return result
            except Retry as retry:
                cause = retry.args[0]
                traceback.clear_frames(cause.__traceback__)  # They hold the failed graph's tensors.
            if state is not None:
                random.setstate(state)
        as_written = types.FunctionType(original, namespace, None, None, closure)
        result = _without_dynamo(run_as_written, as_written, args, kwargs, journal, cause, strict)
        if may_pause and not paused_by and isinstance(cause, AssumptionFailed):
            _without_dynamo(backoff.failed, cause)
        return result

    @_untraced
    def run_checked(closure: Any, /, *args: Any, **kwargs: Any) -> Any:
        both = [types.FunctionType(code, namespace, None, None, closure) for code in (original, compiled)]
        assert check is not None
        _without_dynamo(check, *both, args, kwargs)
        return run(closure, *args, **kwargs)

    return _entry(original, "return {run}({closure}, {arguments})", run=run_checked if check else run)


def _frame_converter() -> Any:
    """Dynamo's callback for new frames, which is what is calling us."""
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code is not CatchErrorsWrapper.__call__.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def with_packing(original: types.CodeType, namespace: dict[str, Any], packing: Packing) -> types.CodeType:
    def add_parameter(instructions: Any, options: dict[str, Any]) -> None:
        place = options["co_argcount"] + options["co_kwonlyargcount"]
        names = [name for name in options["co_varnames"] if name != HIDDEN]
        options["co_varnames"] = (*names[:place], HIDDEN, *names[place:])
        options["co_kwonlyargcount"] += 1

    if packing.code is None:
        packing.code = transform_code_object(original, add_parameter)[0]

    converter = _frame_converter()

    @_untraced
    def run(closure: Any, arguments: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        callback = set_eval_frame(None)
        try:
            kwargs[HIDDEN] = packing.pack(arguments)
            # Under fullgraph=True, Dynamo turns itself off for what compiled code calls.
            set_eval_frame(converter if callback is None else callback)
            return types.FunctionType(packing.code, namespace, None, None, closure)(*args, **kwargs)
        finally:
            set_eval_frame(callback)

    return _entry(original, "return {run}({closure}, {locals}, {arguments})", run=run)
