"""Keeps a call of a logger from breaking the graph, by making it after the graph instead.

A library may log between its model and its loss. A break there would hand every padded position to the caller.
"""

from typing import Any

from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.misc import LoggingLoggerVariable

_LEVELS = ("debug", "info", "warning", "error", "critical")


def put_off(output: Any, method: Any, name: Any, operands: list[Any]) -> bool:
    """Whether `method` writes constants to a log. If so, the frame will call it when the graph has run."""
    if not (isinstance(name, str) and name.removesuffix("_once") in _LEVELS):
        return False
    logger, *args = (each.realize() for each in operands)
    if not isinstance(logger, LoggingLoggerVariable) or not all(isinstance(arg, ConstantVariable) for arg in args):
        return False
    output.root_tx.debug_locals.append((method, args))
    return True
