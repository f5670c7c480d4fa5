"""The table of stand-ins."""

from collections.abc import Callable
from typing import Any

STAND_INS: dict[Any, Callable[..., Any]] = {}


def stands_for(*functions: Any) -> Callable[[Any], Any]:
    return lambda stand_in: STAND_INS.update(dict.fromkeys(functions, stand_in)) or stand_in
