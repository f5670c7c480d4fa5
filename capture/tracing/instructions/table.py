"""The table of instruction handlers, and their view of the stack."""

from collections.abc import Callable
from typing import Any

from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.values import Value, plain, variable
from jagfuse.capture.tracing.variables import RowsVariable

Handler = Callable[[Context, Any, int], bool | None]

HANDLERS: dict[str, Handler] = {}


class NotOverRows(Exception):
    """The innermost lifted loop has turned out to be a loop over layers, names or the like."""


def handles(*opnames: str) -> Callable[[Handler], Handler]:
    return lambda handler: HANDLERS.update(dict.fromkeys(opnames, handler)) or handler


def top(tx: Any, depth: int = 1) -> Value:
    return plain(tx.stack[-depth])


def replace(tx: Any, count: int, *results: Value) -> bool:
    tx.stack[len(tx.stack) - count :] = map(variable, results)
    return True


def is_rows(value: Any) -> bool:
    return value.is_realized() and isinstance(value.realize(), RowsVariable)
