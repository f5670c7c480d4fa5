"""Gets each row loop into the graph once. The only home of private Dynamo APIs.

Dynamo traces a frame by interpreting its bytecode. While it does so for this backend, the tracer here takes
over the few instructions and calls that concern rows: a loop's body is traced once on a symbolic index, and
both arms of a branch in it are traced. No source is needed, and the user's code is never replaced.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from jagfuse.capture import records, retry
from jagfuse.capture.generators import generators_of
from jagfuse.capture.verify import Verifier
from jagfuse.ir.diagnostics import Journal, Location, warn_once
from jagfuse.ir.effects import expose_writes
from jagfuse.ir.errors import report_bug
from jagfuse.ir.options import Options

Rewrite = Callable[[fx.GraphModule, Journal], None]

_state: dict[str, Any] = {"hook": None, "problem": "jagfuse.capture.install was not called"}


def install(options_of: Callable[[Any], Options | None], rewrite: Callable[..., None]) -> None:
    """Hooks into Dynamo for the compilers that `options_of` knows. It does nothing if Dynamo's internals have moved."""
    try:
        from jagfuse.capture import hook, session

        def client_of(compiler: Any) -> session.Client | None:
            options = options_of(compiler)
            return None if options is None else session.Client(options, functools.partial(rewrite, options=options))

        hook.install(client_of)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        _state["problem"] = f"{type(error).__name__}: {error}"
    else:
        _state.update(hook=hook, problem=None)


def lifting_problem() -> str | None:
    """Why loops cannot be lifted with this torch, if they cannot."""
    return _state["problem"]


def has_run_passes() -> bool:
    return _state["hook"] is not None and _state["hook"].has_run_passes()


def without_hook(module: fx.GraphModule, options: Options, rewrite: Rewrite, compile_it: Callable[[], Any]) -> Any:
    """For a graph that came by another way: only what is unrolled in it can be batched."""
    if options.lift and (problem := lifting_problem()):
        warn_once(f"loops cannot be lifted on torch {torch.__version__} ({problem}), so only unrolled ones are batched")
    expose_writes(module)
    journal, changed = Journal(), retry.written_inputs(module)
    verifier = Verifier(module, journal, options) if options.verify else None
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    try:
        rewrite(module, journal)
        compiled = compile_it() if journal.rewrites else None
    except Exception as error:
        if retry.needs_passes(module):
            raise
        declined = report_bug(error, "rewriting a graph", options.strict)
        module.graph, compiled = graph, None
        journal.rewrites.clear()
        journal.left("capture", Location.of(graph.output_node().prev), declined.reason, declined.hint)
    journal.raise_if_unbatched(options.strict)
    as_written = fx.GraphModule(module, graph) if retry.may_retry(module, False) else None
    compiled = compiled or compile_it()
    if as_written is not None:
        compiled = retry.giving_up(compiled, changed, generators_of(as_written), options.strict)
    compiled = verifier.around(compiled) if verifier else compiled

    def run(*args: Any) -> Any:
        try:
            return compiled(*args)
        except retry.Retry as signal:
            cause = signal.args[0]
        assert as_written is not None
        return retry.run_as_written(as_written.forward, args, {}, journal, cause, options.strict)

    run.__code__ = run.__code__.replace()
    records.keep(run.__code__, journal)
    return run
