"""The settings under which `torch.export` traces."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def exporting() -> contextlib.AbstractContextManager[Any]:
    """Makes `torch.compiler.is_exporting()` true."""
    return mock.patch.object(torch.compiler, "_is_exporting_flag", True)


def with_sizes_from_zero() -> contextlib.AbstractContextManager[None]:
    """By default a trace takes each dynamic size to be 2 at least, and leaves 0 and 1 to another trace."""
    return symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


@contextlib.contextmanager
def without_guards_on(is_idle: Callable[[Any], bool]) -> Iterator[None]:
    """A question about sizes is answered from the examples. If the answer `is_idle`, it is not kept as a guard."""
    evaluate = ShapeEnv.evaluate_expr

    def answer(shape_env: ShapeEnv, question: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_dropped = type(hint) is bool and is_idle(question if hint else ~question)
        with shape_env.suppress_guards() if is_dropped else contextlib.nullcontext():
            return evaluate(shape_env, question, hint, *args, **kwargs)

    with mock.patch.object(ShapeEnv, "evaluate_expr", answer):
        yield
