"""The table of call handlers."""

from collections.abc import Callable
from typing import Any

Handler = Callable[..., Any]

HANDLERS: dict[Any, Handler] = {}
"""By function, or by the name of a tensor's method."""


def handles(*keys: Any) -> Callable[[Handler], Handler]:
    return lambda handler: HANDLERS.update(dict.fromkeys(keys, handler)) or handler
