"""Turns a rewritten graph into a callable."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from jagfuse.ir.options import Options
from jagfuse.lowering.bypass.tables import compile_around_tables
from jagfuse.lowering.inductor import compile_with_inductor


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, mode: str | None
) -> Callable[..., Any]:
    return compile_around_tables(
        module, example_inputs, options, lambda part, inputs: compile_with_inductor(part, inputs, options, mode)
    )
