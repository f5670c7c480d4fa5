"""What happens when a trace is complete: the passes run, and what they refuse is traced again as written."""

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from torch import fx
from torch._dynamo import exc

from jagfuse.capture import records
from jagfuse.capture.entry import lists, retry
from jagfuse.capture.entry.generators import generators_of
from jagfuse.capture.entry.unreached import dropping_unreached
from jagfuse.capture.tracing import faults, packing, weighing
from jagfuse.capture.tracing.audit import numpy_scalars
from jagfuse.capture.tracing.audit.trace import Trace
from jagfuse.capture.tracing.session import Session
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.tracer import Tracer
from jagfuse.ir.compat.inductor import autograd_config
from jagfuse.ir.diagnostics import Declined, Location, log
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.row_loop import LoopDeclined
from jagfuse.ir.symbols import fake


def audit(tracer: Tracer, module: fx.GraphModule) -> None:
    """Starts the trace again, with less lifted, if the program could tell one of its stand-ins from eager's value."""
    if not tracer.has_lifted:
        return
    session, book, trace = tracer.session, tracer.ledger, Trace(module)
    if copy := book.copies.detectable(trace):
        sites = book.copies.sites(copy.tensor)
        if copy.repeats and (unchecked := (copy.sites & tracer.finished) - session.ordered):
            session.ordered |= unchecked
            session.restart(tracer.output)
        reason = "the loop keeps views, or one tensor twice, and the code after it could tell them from copies"
        if copy.sites & session.packed_sites:
            reason = "the function changes or returns items of a list argument"
        _leave(tracer, copy.sites or sites, Declined(reason, "work on a `.clone()` of each"))
    if (sources := book.containers.changed()) is not None:
        _leave(
            tracer,
            sources,
            Declined("a dict, a list or an object that is an item of rows is changed", "make a new one"),
        )
    if book.numpy_scalars.can_be_told(trace):
        sites = session.handovers.choose_loops(book.numpy_scalars.sites)  # Stock Dynamo has the wrong types too.
        _leave(tracer, sites, Declined(*numpy_scalars.SHOWS))
    if (tensor := book.modes.has_lost_history(trace)) is not None:
        reason = "a tensor that is only passed on under `no_grad` keeps its history, which is used later"
        _leave(tracer, book.copies.sites(tensor), Declined(reason, "`.detach()` it, or pass it on with gradients on"))
    if site := book.reach.mark(trace):
        _leave(tracer, [site], Declined("it is not known which items of a list get a gradient"))
    is_unchecked = bool(retry.written_inputs(module)) and not retry.may_retry(module, True)
    if session.packed_sites and (is_unchecked or packing.changes_a_container(tracer.output, session.packing)):
        _leave(tracer, session.packed_sites, Declined("the function may change a list argument by another name"))
    has_rival = tracer.finished and not session.client.exports
    if has_rival and (loss := weighing.loses_to_eager(trace, _packed_tensors(tracer), session.packed_sites)):
        _leave(tracer, session.handovers.choose_loops(loss[0]), loss[1])
    if cause := book.reach.flag(module):
        reason = "only some rows are kept, and it is not known whether they use each tensor that needs a gradient"
        sites = {site for each in tensors_in(fake(cause)) for site in book.copies.sites(each)}
        _leave(tracer, sites, Declined(reason, "`torch.stack` the results, and pick from that"))


def _packed_tensors(tracer: Tracer) -> list[Any]:
    """The fakes of those that the graph uses, and the others as they are."""
    fakes = {id(each.example): each.fake_tensor for each in tracer.output.graphargs if each.is_tensor}
    return [fakes.get(id(leaf), leaf) for leaf in packing.leaves(tracer.output) if hasattr(leaf, lists.ITEMS)]


def _leave(tracer: Tracer, sites: Iterable[Site], declined: Declined) -> NoReturn:
    if tracer.unrollable:
        tracer.restart(tracer.unrollable)
    sites = set(sites) or tracer.finished
    for site in sites & (tracer.finished | tracer.session.packed_sites) | tracer.session.handovers.loops_over(sites):
        tracer.session.leave_loop(site, declined)
    tracer.restart(sites)


def compile_graph(tracer: Tracer, module: fx.GraphModule, compile_rewritten: Callable[[], Any]) -> Callable[..., Any]:
    session, output = tracer.session, tracer.output
    journal = session.journal
    stock_graph = not (tracer.has_lifted or tracer.puts_off_logs or _reads_data(module, session, output))
    changed = retry.written_inputs(module)
    session.allow_data_dependence(output, True)
    if session.runs_passes:
        _run_passes(tracer, module)
    if not stock_graph and not (tracer.finished or journal.rewrites or tracer.selects_groups):
        session.lifts = session.reads_scalars = False
        session.restart(output)
    _raise_if_strict(session)

    reads_data = _reads_data(module, session, output)
    flags, is_ours = tracer.ledger.reach.flags, journal.rewrites or tracer.selects_groups
    has_checks = (changed and (tracer.finished or session.packed_sites)) or (reads_data and is_ours) or flags
    can_retry = retry.may_retry(module, bool(has_checks)) and not session.client.exports
    drawn = generators_of(module) if can_retry else []
    session.allow_data_dependence(output, bool(is_ours or tracer.finished))
    try:
        # Inductor may refuse a size that depends on data. That must show now, and not in the first backward.
        with autograd_config.patch(force_non_lazy_backward_lowering=True) if reads_data else contextlib.nullcontext():
            compiled = compile_rewritten()
    except exc.BackendCompilerFailed as error:
        if reads_data:
            log.info("a graph that reads sizes from data did not compile, and is traced without", exc_info=error)
            session.reads_scalars = False
            session.restart(output)
        has_wrong_target = session.client.options.target != "auto" and isinstance(error.inner_exception, ValueError)
        if has_wrong_target or not (tracer.has_lifted or journal.rewrites):
            raise
        _rewrite_less(tracer, module, error, "compiling the rewritten code")
    session.is_compiled = True
    session.may_retry, session.draws_in_python = can_retry, bool(output.random_calls)
    session.draws_in_graph = bool(drawn)
    compiled = dropping_unreached(compiled, flags, can_retry) if flags else compiled
    return retry.giving_up(compiled, changed, drawn, session.client.options.strict) if can_retry else compiled


def _run_passes(tracer: Tracer, module: fx.GraphModule) -> None:
    session = tracer.session
    try:
        session.client.rewrite(module, session.journal)
    except LoopDeclined as declined:
        log.debug("a lifted loop could not be batched", exc_info=declined)
        sites = [origin.site for origin in declined.origins if origin.site in tracer.finished]
        if tracer.unrollable.intersection(sites):
            session.restart(tracer.output, tracer.unrollable)
        if sites:
            session.leave_loop(sites[-1], declined.cause, tracer.outer_loops.get(sites[-1]))
        session.restart(tracer.output, sites[-1:] or [origin.site for origin in declined.origins])
    except Exception as error:
        _rewrite_less(tracer, module, error, "rewriting a graph")


def _rewrite_less(tracer: Tracer, module: fx.GraphModule, error: Exception, doing: str) -> NoReturn:
    """Traces the frame again with nothing lifted, or if nothing was, with no passes."""
    session, code = tracer.session, tracer.output.root_tx.f_code
    has_lifted = tracer.has_lifted or session.reads_scalars
    if not has_lifted and retry.needs_passes(module):
        raise error
    places = [site.where for site in tracer.finished] or [Location(code.co_filename, code.co_firstlineno)]
    if not session.note_fault(error, doing, places):
        cause = str(getattr(error, "inner_exception", error)).partition("\n")[0]
        for site in tracer.finished:
            session.leave_loop(site, Declined(f"the batched code could not be compiled: {cause}"))
    session.lifts = session.reads_scalars = False
    session.runs_passes = has_lifted
    session.restart(tracer.output)


def _reads_data(module: fx.GraphModule, session: Session, output: Any) -> bool:
    """Whether the graph holds something that stock Dynamo would have broken it at."""
    is_stock = not session.reads_scalars or output.root_tx.one_graph
    return not is_stock and any("unbacked_bindings" in node.meta for node in module.graph.nodes)


def _raise_if_strict(session: Session) -> None:
    session.journal.raise_if_unbatched(session.client.options.strict)


@contextlib.contextmanager
def reporting(session: Session, code: types.CodeType) -> Iterator[None]:
    """Reports the loops that were left in the block, also if Dynamo gives the frame up."""
    try:
        yield
    except Exception as error:
        session.journal.rewrites.clear()
        faults.report(session.faults, session.journal, session.client.options.strict, error)
        records.keep(code, session.journal)
        _raise_if_strict(session)
        raise
    if not session.is_compiled:
        session.journal.rewrites.clear()
    faults.report(session.faults, session.journal, session.client.options.strict)
    _raise_if_strict(session)
