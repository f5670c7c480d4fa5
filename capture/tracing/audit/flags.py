"""Makes a graph compute the conditions of `dependence.py`, and return them beside its results."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.capture.entry.unreached import Flags, Place
from jagfuse.capture.tracing.audit.dependence import ALWAYS, Chosen, Condition, Picked, Ran, Sources
from jagfuse.capture.tracing.audit.trace import Trace
from jagfuse.ir import row_loop
from jagfuse.ir.editor import Editor, set_fake
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake, fake_mode_of


def return_flags(trace: Trace, conditions: Sources, results: Sequence[Sources]) -> Flags | None:
    """`conditions` are those of the inputs that are not always used, and `results` has the sources of each result."""
    inputs, writer = trace.graph.find_nodes(op="placeholder"), _Writer(trace)
    outputs = list(trace.output.args[0])  # type: ignore[arg-type]
    flags = Flags({}, set())

    def places(condition: Condition, source: fx.Node) -> tuple[Place, ...]:
        found = []
        for term in sorted(condition, key=writer.order):
            node = writer.flag(term, fake(source).device)
            outputs.extend([node] if node not in outputs else [])
            members = [*map(trace.source, _members_behind(term))] or [source]
            found += [(outputs.index(node), at) for at, each in enumerate(members) if each is source]
        return tuple(found)

    for source, condition in conditions.items():
        flags.inputs.setdefault(places(condition, source), []).append(inputs.index(source))
    for sources in results:
        known = {
            key: frozenset(each for each in terms if isinstance(each, Ran | Chosen)) for key, terms in sources.items()
        }
        if any(known.values()) and ALWAYS not in sources.values():
            flags.results.add(tuple(dict.fromkeys(at for key, terms in known.items() for at in places(terms, key))))
    trace.output.args = (tuple(outputs),)
    return flags if any(flags) else None


def _members_behind(term: Any) -> list[fx.Node]:
    """The flag of `term` has an element for each of these, if there are any."""
    if isinstance(term, Picked):
        return term.member.args[1]  # type: ignore[return-value]
    return [] if term is True else _members_behind(next(iter(term.condition)))


def require_flags(trace: Trace, conditions: Sources) -> None:
    """Makes a subgraph check its conditions, since its caller fixes what it returns."""
    writer, edit = _Writer(trace), Editor(trace.output)
    for nodes in dict.fromkeys(writer.flags(each, fake(source).device) for source, each in conditions.items()):
        some = edit.call(torch.any, edit.call(torch.stack, [edit.call(torch.all, each) for each in nodes]))
        message = "in a checkpointed region, no row uses a tensor that needs a gradient"
        edit.call(ops.require.default, some, "AssumptionFailed", message)


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._made: dict[Ran | Chosen | Picked, fx.Node] = {}

    def flags(self, condition: Any, device: torch.device) -> tuple[fx.Node, ...]:
        """A node for each term of `condition`. The order is fixed, so that equal programs give equal graphs."""
        return tuple(self.flag(term, device) for term in sorted(condition, key=self.order))

    def order(self, term: Any) -> list[Any]:
        if isinstance(term, Picked):
            return [self._trace.nodes.index(term.member), True, []]
        inner = [] if term.condition == ALWAYS else sorted(map(self.order, term.condition))
        node, expected = (term.scope, term.times) if isinstance(term, Ran) else (term.test, term.expected)
        return [self._trace.nodes.index(node), expected, inner]

    def flag(self, term: Any, device: torch.device) -> fx.Node:
        if isinstance(term, Picked) and term not in self._made:
            (index, members), edit = term.member.args, Editor.after(term.member)
            self._made[term] = edit.call(torch.eq, edit.call(torch.arange, len(members), device=device), index)  # type: ignore[arg-type]
        if term not in self._made:
            inner = () if term.condition == ALWAYS else self.flags(term.condition, device)
            self._made[term] = (
                self._ran(term.scope, term.times, inner, device) if isinstance(term, Ran) else self._chosen(term, inner)
            )
        return self._made[term]

    def _chosen(self, term: Chosen, inner: tuple[fx.Node, ...]) -> fx.Node:
        edit = Editor.after(max([term.test, *inner]))
        flag = edit.call(torch.eq, term.test, term.expected)
        return edit.call(torch.logical_and, flag, *inner) if inner else flag

    def _ran(self, scope: fx.Node, times: int, inner: tuple[fx.Node, ...], device: torch.device) -> fx.Node:
        body, loop = scope.graph, self._trace.loops[scope.graph]
        operands = [each if each.graph is body else self._trace.operand(body, each) for each in inner]
        place = next(user for user in scope.users if user.target is row_loop.close).next
        while place.target is row_loop.ran:
            place = place.next
        with fake_mode_of(self._trace.nodes):
            flag = Editor(place, like=scope).call(
                row_loop.ran,
                scope,
                times,
                device,
                *operands,
                value=row_loop.ran(None, times, device, *map(fake, inner)),
            )
        loop.meta["body"].recompile()
        if len(self._trace.scopes[scope]) > 1:
            return flag
        body.output_node().args = ((*body.output_node().args[0], flag),)  # type: ignore[misc]
        set_fake(loop, (*fake(loop), fake(flag)))
        return Editor.after(loop).call(operator.getitem, loop, len(fake(loop)) - 1, value=fake(flag))
