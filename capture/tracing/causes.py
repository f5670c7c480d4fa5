"""Ties a refusal to what caused it.

Where a loop that was left breaks the graph, Dynamo gives its whole function up, for every later call. So the
function is instead compiled to itself, under guards on the settings that the refused trace had read. A call with
other settings, such as `eval()` after training, is traced anew.
"""

import contextlib
import re
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource

from jagfuse.capture.entry.lists import HIDDEN

# A number that changes at each call, such as a step count, would use up Dynamo's recompiles. So once a function has
# this many compiled versions, numbers are no longer settings.
MAX_VERSIONS = 3
# Names and attributes only. An item of a list is data, and a guard on it would fail at each call.
_SETTING = re.compile(rf"[LG]\['(?!__|{HIDDEN})[^']+'\](\.\w+|\['[^']*'\])*")


def settings_read(output: Any, with_numbers: bool) -> list[Any]:
    """Guards on the constants, the types and the kinds of tensors that a trace has depended on. None is on a size."""
    guards, scope = [], {"L": output.local_scope, "G": output.global_scope}
    for guard in (each for each in output.guards if _SETTING.fullmatch(each.name)):
        source, kind = guard.originating_source, guard.create_fn_name()
        guards.append(source.make_guard(GuardBuilder.TYPE_MATCH))
        if kind == "TENSOR_MATCH":
            names = ("dtype", "ndim", "requires_grad")
            guards += [AttrSource(source, name).make_guard(GuardBuilder.EQUALS_MATCH) for name in names]
        elif kind in ("CONSTANT_MATCH", "EQUALS_MATCH") and (with_numbers or not _is_number(guard.name, scope)):
            guards.append(source.make_guard(guard.create_fn))
    return guards


def _is_number(name: str, scope: dict[str, Any]) -> bool:
    """A guard's name is the expression that gives its value."""
    with contextlib.suppress(AttributeError, LookupError):
        return type(eval(name, scope)) in (int, float)
    return False


def install(guards: list[Any]) -> None:
    if guards:
        install_guard(*guards)
