"""Turns a rewritten graph into a callable."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx

from jagfuse.ir.options import Options


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, mode: str | None
) -> Callable[..., Any]:
    return _inductor(module, example_inputs, options, mode)


def _inductor(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, mode: str | None
) -> Callable[..., Any]:
    return compile_fx(module, example_inputs, config_patches=list_mode_options(mode) if mode else {})
