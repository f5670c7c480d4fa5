"""The `torch.compile` backend."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import fx

from jagfuse import capture
from jagfuse.ir.options import Options
from jagfuse.lowering.compile import compile_graph
from jagfuse.passes.pipeline import chosen_passes, run_passes


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | Options | None = None,
) -> Callable[..., Any]:
    """The callable behind `torch.compile(model, backend="jagfuse")`."""
    parsed = _parse(options)

    def compile_it() -> Callable[..., Any]:
        # Inductor's own random numbers are not those of eager, and so could not be compared.
        with torch._inductor.config.patch(fallback_random=True) if parsed.verify else contextlib.nullcontext():
            return compile_graph(module, example_inputs, parsed, mode)

    if capture.has_run_passes():
        return compile_it()
    return capture.without_hook(module, parsed, functools.partial(run_passes, options=parsed), compile_it)


def options_of(compiler: Any) -> Options | None:
    """The options, if `compiler` is this backend or what `torch.compile` wraps it in."""
    if compiler is backend:
        return Options()
    return _parse(compiler.kwargs.get("options")) if getattr(compiler, "compiler_fn", None) is backend else None


def _parse(given: Mapping[str, Any] | Options | None) -> Options:
    chosen_passes(options := Options.parse(given))
    return options


capture.install(options_of, run_passes)
# Where the Dynamo internals that it needs have moved, there is no hook either, and that is warned of.
with contextlib.suppress(AttributeError, ImportError):
    from jagfuse.capture import exchange_guard

    exchange_guard.install()
