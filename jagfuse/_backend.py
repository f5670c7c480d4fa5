"""The `torch.compile` backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from jagfuse import capture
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
    parsed = Options.parse(options)
    if capture.has_run_passes():
        return compile_graph(module, example_inputs, parsed, mode)
    return capture.without_hook(module, parsed, run_passes, lambda: compile_graph(module, example_inputs, parsed, mode))


def options_of(compiler: Any) -> Options | None:
    """The options, if `compiler` is this backend or what `torch.compile` wraps it in."""
    if compiler is backend:
        return Options()
    return Options.parse(compiler.kwargs.get("options")) if getattr(compiler, "compiler_fn", None) is backend else None


capture.install(options_of, run_passes)
