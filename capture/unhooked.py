"""Compiles a graph that the hook did not see being traced. Only the loops that are unrolled in it can be batched."""

from collections.abc import Callable
from typing import Any

from torch import fx

from jagfuse.capture import records
from jagfuse.capture.client import Client
from jagfuse.capture.entry import retry
from jagfuse.capture.entry.generators import generators_of
from jagfuse.ir.diagnostics import Journal, Location
from jagfuse.ir.effects import expose_writes
from jagfuse.ir.errors import report_bug


def compile_unhooked(module: fx.GraphModule, client: Client, compile_it: Callable[[], Any]) -> Any:
    expose_writes(module)
    options, journal, changed = client.options, Journal(), retry.written_inputs(module)
    verifier = client.verifier_for(module, journal)
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    try:
        client.rewrite(module, journal)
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
