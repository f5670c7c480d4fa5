"""Runs some statements of a function as plain Python, and then the rest of it as a new frame for Dynamo to compile.

    h = self.encode(x)              compiled, as the frame itself
    for row in h.split(sizes):      Python
        print(row)
    return self.decode(h)           compiled, as the continuation

Each part is a copy of the function's code that takes its locals as arguments, and begins with a jump.
"""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import bytecode_transformation as assembler
from torch._dynamo.bytecode_analysis import remove_dead_code
from torch._dynamo.bytecode_transformation import Instruction, create_instruction
from torch._dynamo.eval_frame import skip_code

from jagfuse.capture.entry.lists import HIDDEN

_CALLBACK = "jagfuse_callback"
"""The last parameter of each part: Dynamo's hook for new frames."""


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Statements to run as Python. Instructions are known by their position."""

    start: int
    ends: frozenset[int]
    """Where the statements after them begin."""
    unwatched: frozenset[int] = frozenset()
    """From these Dynamo is off, or it would compile each function that a loop calls, for each length of row."""
    watched: frozenset[int] = frozenset()
    """From these it is on again."""
    unused_lists: frozenset[str] = frozenset()
    """Any list among these is empty, and unused by the end. The rest makes its own, for its loops to collect in."""


class _Onward(NamedTuple):
    place: int
    variables: dict[str, Any]


def is_continuation(code: types.CodeType) -> bool:
    return _CALLBACK in code.co_varnames


def cells_of(code: types.CodeType) -> tuple[str, ...]:
    return *code.co_cellvars, *code.co_freevars


def runner(code: types.CodeType, namespace: dict[str, Any], stretch: Stretch) -> Callable[..., Any]:
    """A function of the frame's `locals()` and cells at the start of `stretch`, which gives the frame's result."""
    names = [name for name in code.co_varnames if name not in (HIDDEN, _CALLBACK, *cells_of(code))]
    parts = functools.cache(functools.partial(_part, code, stretch))

    def run(variables: dict[str, Any], cells: tuple[Any, ...]) -> Any:
        result, callback = _Onward(stretch.start, variables), set_eval_frame(None)
        try:
            for _ in range(2):
                place, variables = result
                bound = tuple(filter(variables.__contains__, names))
                fresh = tuple(name for name in stretch.unused_lists if type(variables.get(name)) is list)
                part = types.FunctionType(parts(place, bound, fresh), namespace, None, None, cells)
                arguments = [*map(variables.get, bound), callback if place == stretch.start else None]
                set_eval_frame(callback)
                result = part(*arguments)
                set_eval_frame(None)
                if type(result) is not _Onward:
                    break
            return result
        finally:
            set_eval_frame(callback)

    skip_code(run.__code__)
    return run


def call_of(function: Callable[..., Any], *arguments: Sequence[Instruction]) -> list[Instruction]:
    """Each of `arguments` is the instructions that push one."""
    pushes = [instruction for argument in arguments for instruction in argument]
    return [
        *assembler.add_push_null(_constant(function)),
        *pushes,
        *assembler.create_call_function(len(arguments), False),
    ]


def _constant(value: Any) -> list[Instruction]:
    return [create_instruction("LOAD_CONST", argval=value)]


def _part(
    code: types.CodeType, stretch: Stretch, start: int, parameters: tuple[str, ...], fresh: tuple[str, ...]
) -> types.CodeType:
    cells, is_python = cells_of(code), start == stretch.start

    def cut(instructions: list[Instruction], options: dict[str, Any]) -> None:
        first = instructions[start]
        head = [create_instruction("COPY_FREE_VARS", arg=len(cells))] if cells else []
        head.append(create_instruction("RESUME", arg=0))
        for name in () if is_python else fresh:
            head += [create_instruction("BUILD_LIST", arg=0), create_instruction("STORE_FAST", argval=name)]
        head.append(assembler.create_jump_absolute(first))
        for instruction in head:
            instruction.positions = first.positions
        instructions[:] = remove_dead_code([*head, *_with(_additions(stretch) if is_python else {}, instructions)])
        names = dict.fromkeys([*parameters, _CALLBACK, *(name for name in code.co_varnames if name not in cells)])
        names.pop(HIDDEN, None)
        options |= {
            "co_varnames": tuple(names),
            "co_argcount": 1 + len(parameters),
            "co_posonlyargcount": 0,
            "co_kwonlyargcount": 0,
            "co_cellvars": (),
            "co_freevars": cells,
            "co_flags": code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
            # Dynamo keeps what it has learnt of a function's sizes under its first line.
            "co_firstlineno": first.starts_line or code.co_firstlineno,
        }

    part = assembler.transform_code_object(code, cut)[0]
    if is_python:
        skip_code(part)
    return part


def _additions(stretch: Stretch) -> dict[int, list[Instruction]]:
    def switch(callback: list[Instruction]) -> list[Instruction]:
        return [*call_of(set_eval_frame, callback), create_instruction("POP_TOP")]

    def leave(place: int) -> list[Instruction]:
        onward = call_of(_Onward, _constant(place), call_of(locals))
        return [*switch(_constant(None)), *onward, create_instruction("RETURN_VALUE")]

    additions = {place: switch([create_instruction("LOAD_FAST", argval=_CALLBACK)]) for place in stretch.watched}
    additions |= {place: switch(_constant(None)) for place in stretch.unwatched}
    return additions | {place: leave(place) for place in stretch.ends}


def _with(additions: Mapping[int, list[Instruction]], instructions: list[Instruction]) -> list[Instruction]:
    """Puts each addition ahead of its instruction, so that jumps to that run it too."""
    result = []
    for place, old in enumerate(instructions):
        if place in additions:
            result += assembler.overwrite_instruction(old, [*additions[place], dataclasses.replace(old)])
        else:
            result.append(old)
    return result
