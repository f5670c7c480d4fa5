"""The decisions about one frame, which last through Dynamo's restarts of its trace."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import RestartAnalysis

from jagfuse.capture.client import Client
from jagfuse.capture.tracing import causes
from jagfuse.capture.tracing.faults import Fault, is_refusal
from jagfuse.capture.tracing.handover import Handovers
from jagfuse.capture.tracing.sites import Site
from jagfuse.ir.diagnostics import Declined, Finding, Journal, Location

_FLAGS = {
    "capture_scalar_outputs": "allow_scalar_outputs",
    "capture_dynamic_output_shape_ops": "allow_dynamic_output_shape_ops",
}


class Session:
    def __init__(self, client: Client, packing: Any, versions: int, may_hand_over: bool) -> None:
        """`versions` is how often the function has been compiled before."""
        self.client, self.packing, self._versions = client, packing, versions
        self.journal = Journal()
        self.handovers = Handovers(packing.lengths, versions, may_hand_over)
        self.disabled: set[Site] = set()
        self.reasons: dict[Site, Declined] = {}
        """Why a call no longer gives rows. That is the true cause if a loop then fails at that call."""
        self.tail_readers: set[Site] = set()
        """The loops that were seen to read a list that they append to."""
        self.carried_lists: set[tuple[Site, str]] = set()
        """The loops that were seen to replace items of a list at fixed places, each with the list's name."""
        self.ordered: set[Site] = set()
        """The loops that must check that the slices they collect do not overlap."""
        self.stood_in: set[Site] = set()
        """The calls in loops that torch could not trace."""
        self.peeled: set[Site] = set()
        """The loops whose first row gives a variable its first value."""
        self.routed: set[Location] = set()
        """The loops that were seen to pick items by a mask while they were unrolled."""
        self.lifts = client.options.lift
        self.reads_scalars = client.options.lift
        """Whether `.item()` stays in the graph outside a lifted loop too. It does until that is seen to be useless."""
        self.runs_passes = True
        self.faults: list[Fault] = []
        self.is_compiled = False
        self.may_retry = False
        """Whether the graph can give up at run time, and ask for the original code to run."""
        self.draws_in_python = self.draws_in_graph = False
        """Whether the compiled frame calls Python's `random` before its graph."""
        self.causes: list[Any] = []
        """Guards on what the traces had read when they left a loop."""
        self.is_given_up = False
        """Whether Dynamo has given the frame up, so that one more trace is only to install `causes`."""
        self.check: Callable[..., None] | None = None
        """Under the option `verify`, what compares the compiled frame with the original before a call."""
        self.wants_packing = False
        self.packed_sites: set[Site] = set()
        self._disabled_before: set[Site] = set()
        self._left: dict[Site, Finding] = {}
        self._on_trial: dict[Site, set[Site]] = {}
        self._retried: set[Site] = set()
        self._stock_flags = {name: getattr(torch._dynamo.config, name) for name in _FLAGS}

    def begin_attempt(self, output: Any) -> None:
        self.handovers.begin_attempt(self.disabled, self.lifts)
        left = [finding for site, finding in self._left.items() if not self.handovers.is_reported_later(site)]
        self.journal = Journal(declined=list(dict.fromkeys(left)))
        for site in self.handovers.bystanders():
            reason = "the loop shares a statement or a block with one that runs as Python"
            self.journal.left("capture", site.where, reason, "move it into a function of its own")
        self.is_compiled = self.may_retry = False
        self.check = None
        self.packed_sites = set()
        self._disabled_before = set(self.disabled)
        self.allow_data_dependence(output, self.reads_scalars)

    def has_news(self) -> bool:
        """Whether another trace would go differently from this one."""
        return self.disabled != self._disabled_before

    def allow_data_dependence(self, output: Any, allowed: bool) -> None:
        flags = {name: allowed or stock for name, stock in self._stock_flags.items()}
        for name, value in flags.items():
            setattr(torch._dynamo.config, name, value)
        if output is not None:
            settings = {_FLAGS[name]: value or output.root_tx.one_graph for name, value in flags.items()}
            output.shape_env.settings = dataclasses.replace(output.shape_env.settings, **settings)

    def leave_loop(self, site: Site, declined: Declined, outer: Site | None = None) -> None:
        """Reports a row loop, and turns lifting off for it. An inner loop gets another try if its outer one goes."""
        cause = declined.where if declined.where and declined.where != site.where and declined.where.line else None
        at = "" if cause is None else f" (line {cause.line})" if cause.file == site.where.file else f" ({cause})"
        self._left[site] = Finding(*site.where, declined.reason + at, "capture", declined.hint)
        for inner in self._on_trial.get(site, ()):  # The outer loop only stumbles over what was left of this one.
            self._left[site] = dataclasses.replace(self._left[inner], file=site.where.file, line=site.where.line)
        self.disabled.add(site)
        self.reads_scalars = False
        if outer is not None and site not in self._retried:
            self._on_trial.setdefault(outer, set()).add(site)
        for inner in self._on_trial.pop(site, ()):
            self._retried.add(inner)
            self.disabled.discard(inner)
            self._left.pop(inner, None)

    def route(self, where: Location, output: Any) -> None:
        """Starts the trace again with the loop at `where` taken for one over rows, unless it has been refused."""
        self.routed.add(where)
        if all(site.where != where for site in self._left):
            self.disabled = {site for site in self.disabled if site.where != where}
            self.restart(output)

    def report(self, site: Site, reason: str, hint: str) -> None:
        """For a loop that was never lifted."""
        if all(each.where != site.where for each in self._left):
            self._left[site] = Finding(*site.where, reason, "capture", hint)
            self.journal.left("capture", site.where, reason, hint)

    def note_fault(self, error: Exception, doing: str, places: Iterable[Location]) -> bool:
        """Keeps `error` for the report if it is not a refusal, and says whether it did."""
        if not is_refusal(error):
            self.faults.append(Fault(getattr(error, "inner_exception", error), doing, tuple(places)))
        return not is_refusal(error)

    def restart(self, output: Any, disable: Iterable[Site] = ()) -> NoReturn:
        self.disabled.update(disable)
        if self._left.keys() - self._disabled_before:
            self.causes += causes.settings_read(output, self._versions < causes.MAX_VERSIONS)
        # Dynamo's notes on where the graph breaks hold only for a trace that goes the same way.
        output.root_tx.speculation_log.clear()
        raise RestartAnalysis(restart_reason="jagfuse traces the frame again, with less of it lifted")
