"""Makes a graph compute the conditions of `dependence.py`, and return them beside its results."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.capture.entry.unreached import Flags
from jagfuse.capture.tracing.audit.dependence import ALWAYS, Condition, Ran, Sources
from jagfuse.capture.tracing.audit.trace import Trace
from jagfuse.ir import row_loop
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake, fake_mode_of


def return_flags(trace: Trace, conditions: Sources, results: Sequence[Sources]) -> Flags | None:
    """`conditions` are those of the inputs that are not always used, and `results` has the sources of each result."""
    inputs, writer = trace.graph.find_nodes(op="placeholder"), _Writer(trace)
    outputs = list(trace.output.args[0])  # type: ignore[arg-type]
    flags = Flags({}, set())

    def places(condition: Condition, source: fx.Node) -> tuple[int, ...]:
        nodes = writer.flags(condition, fake(source).device)
        outputs.extend(node for node in nodes if node not in outputs)
        return tuple(map(outputs.index, nodes))

    for source, condition in conditions.items():
        flags.inputs.setdefault(places(condition, source), []).append(inputs.index(source))
    for sources in results:
        known = frozenset(term for terms in sources.values() for term in terms if isinstance(term, Ran))
        if known and ALWAYS not in sources.values():
            flags.results.add(places(known, next(iter(sources))))
    trace.output.args = (tuple(outputs),)
    return flags if any(flags) else None


def require_flags(trace: Trace, conditions: Sources) -> None:
    """For a subgraph, whose results are fixed by its caller."""
    writer = _Writer(trace)
    for nodes in dict.fromkeys(writer.flags(each, fake(source).device) for source, each in conditions.items()):
        with trace.graph.inserting_before(trace.output):
            some = _call(trace.graph, torch.any, _call(trace.graph, torch.stack, nodes))
            message = "in a checkpointed region, no row uses a tensor that needs a gradient"
            _call(trace.graph, ops.require.default, some, "AssumptionFailed", message)


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._made: dict[Ran, fx.Node] = {}

    def flags(self, condition: Any, device: torch.device) -> tuple[fx.Node, ...]:
        """One for each term. The order is fixed, so that equal programs give equal graphs."""
        return tuple(self._flag(term, device) for term in sorted(condition, key=self._order))

    def _order(self, term: Any) -> list[Any]:
        inner = [] if term.condition == ALWAYS else sorted(map(self._order, term.condition))
        return [self._trace.nodes.index(term.scope), inner]

    def _flag(self, term: Ran, device: torch.device) -> fx.Node:
        if term not in self._made:
            inner = () if term.condition == ALWAYS else self.flags(term.condition, device)
            self._made[term] = self._ran(term.scope, inner, device)
        return self._made[term]

    def _ran(self, scope: fx.Node, inner: tuple[fx.Node, ...], device: torch.device) -> fx.Node:
        body, loop = scope.graph, self._trace.loops[scope.graph]
        operands = [each if each.graph is body else self._trace.operand(body, each) for each in inner]
        place = next(user for user in scope.users if user.target is row_loop.close).next
        while place.target is row_loop.ran:
            place = place.next
        with body.inserting_before(place), fake_mode_of(self._trace.nodes):
            flag = body.call_function(row_loop.ran, (scope, device, *operands))
            flag.meta["example_value"] = row_loop.ran(None, device)
        loop.meta["body"].recompile()
        if len(self._trace.scopes[scope]) > 1:
            return flag
        body.output_node().args = ((*body.output_node().args[0], flag),)  # type: ignore[misc]
        loop.meta["example_value"] += (fake(flag),)
        with loop.graph.inserting_after(loop):
            return _call(loop.graph, operator.getitem, loop, len(fake(loop)) - 1)


def _call(graph: fx.Graph, function: Any, *args: Any) -> fx.Node:
    node = graph.call_function(function, args)
    node.meta["example_value"] = function(*fx.map_arg(args, fake))
    return node
