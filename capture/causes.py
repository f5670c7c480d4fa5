"""Ties a refusal to what caused it.

Where a loop that was left breaks the graph, Dynamo gives its whole function up, for every later call. So the
function is instead compiled to itself, under guards on the settings that the refused trace had read. A call with
other settings, such as `eval()` after training, is traced anew.
"""

import re
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource

from jagfuse.capture.lists import HIDDEN

# Names and attributes only. An item of a list is data, and a guard on it would fail at each call.
_SETTING = re.compile(rf"[LG]\['(?!__|{HIDDEN})[^']+'\](\.\w+|\['[^']*'\])*")


def settings_read(output: Any) -> list[Any]:
    """Guards on the constants, the types and the kinds of tensors that a trace has depended on. None is on a size."""
    guards = []
    for guard in (each for each in output.guards if _SETTING.fullmatch(each.name)):
        source, kind = guard.originating_source, guard.create_fn_name()
        guards.append(source.make_guard(GuardBuilder.TYPE_MATCH))
        if kind in ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH"):
            guards.append(source.make_guard(guard.create_fn))
        elif kind == "TENSOR_MATCH":
            names = ("dtype", "ndim", "requires_grad")
            guards += [AttrSource(source, name).make_guard(GuardBuilder.EQUALS_MATCH) for name in names]
    return guards


def install(guards: list[Any]) -> None:
    if guards:
        install_guard(*guards)
