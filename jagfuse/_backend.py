"""The `torch.compile` backend. Importing this hooks into Dynamo, so it is imported only to compile."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from jagfuse import capture
from jagfuse._verify import Verifier
from jagfuse.capture.client import Client
from jagfuse.capture.unhooked import compile_unhooked
from jagfuse.ir.compat.inductor import inductor_config
from jagfuse.ir.diagnostics import warn_once
from jagfuse.ir.options import Options
from jagfuse.kernels.tables.claims import is_claimed
from jagfuse.lowering import probes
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
        with inductor_config.patch(fallback_random=True) if parsed.verify else contextlib.nullcontext():
            return compile_graph(module, example_inputs, parsed, mode)

    if capture.is_hooked():
        return compile_it()
    if parsed.lift and (problem := capture.lifting_problem()):
        warn_once(f"loops cannot be lifted on torch {torch.__version__} ({problem}), so only unrolled ones are batched")
    return compile_unhooked(module, client_for(parsed), compile_it)


def _client_of(compiler: Any) -> Client | None:
    """None unless `compiler` is this backend, or what `torch.compile` wraps it in."""
    if compiler is not backend and getattr(compiler, "compiler_fn", None) is not backend:
        return None
    probes.start()
    return client_for(_parse(getattr(compiler, "kwargs", {}).get("options")))


def client_for(options: Options) -> Client:
    return Client(
        options,
        functools.partial(run_passes, options=options),
        lambda module, journal: Verifier(module, journal, options) if options.verify else None,
        is_claimed,
    )


def _parse(given: Mapping[str, Any] | Options | None) -> Options:
    chosen_passes(options := Options.parse(given))
    return options


capture.install(_client_of)
