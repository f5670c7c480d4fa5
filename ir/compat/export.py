"""The settings under which `torch.export` traces."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from sympy.logic.boolalg import Boolean
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols


def exporting() -> contextlib.AbstractContextManager[Any]:
    """Makes `torch.compiler.is_exporting()` true."""
    return mock.patch.object(torch.compiler, "_is_exporting_flag", True)


def with_sizes_from_zero() -> contextlib.AbstractContextManager[Any]:
    """By default a trace takes each dynamic size to be 2 at least, and leaves 0 and 1 to another trace."""
    return symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def without_guards_on(is_idle: Callable[[Any], bool]) -> contextlib.AbstractContextManager[Any]:
    """A question about sizes is answered from the examples. If the answer `is_idle`, it is not kept as a guard."""
    evaluate = ShapeEnv.evaluate_expr

    def answer(shape_env: ShapeEnv, question: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(question, Boolean) and not question.is_Atom and not free_unbacked_symbols(question):
            with shape_env.suppress_guards():
                holds = evaluate(shape_env, question, *args, **kwargs)
            if is_idle(question if holds else ~question):
                return holds
        return evaluate(shape_env, question, *args, **kwargs)

    return mock.patch.object(ShapeEnv, "evaluate_expr", answer)
