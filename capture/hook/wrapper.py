"""The one lasting patch: a wrapper of Dynamo's frame compiler. It changes nothing for other backends."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch._dynamo import convert_frame

from jagfuse.capture.hook.exchange_guard import ExchangeGuard

Compile = Callable[[Callable[[], Any], Mapping[str, Any]], Any]
"""Is given a function that compiles one frame as Dynamo would, and that function's arguments by name."""


def wrap_frame_compiler(compile_frame: Compile) -> None:
    stock, guard = convert_frame._compile, ExchangeGuard()
    signature = inspect.signature(stock)
    signature.bind_partial(code=None, globals=None, compiler_fn=None)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        return guard.compile(
            arguments["code"],
            lambda is_whole: compile_frame(lambda: stock(*args, **kwargs), {**arguments, "must_stay_whole": is_whole}),
        )

    convert_frame._compile = wrapper
