"""The `torch.compile` backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from jagfuse.ir.diagnostics import Journal
from jagfuse.ir.options import Options
from jagfuse.lowering.compile import compile_graph
from jagfuse.passes.pipeline import run_passes


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | Options | None = None,
) -> Callable[..., Any]:
    """The callable behind `torch.compile(model, backend="jagfuse")`."""
    run_passes(module, Journal())
    return compile_graph(module, example_inputs, Options.parse(options), mode)
