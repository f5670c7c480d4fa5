"""Works out when a graph's results are computed from each input that needs a gradient.

    for row in rows:                                      values:  always
        out.append(row.sum(0) if len(row) else default)   default: if, in some row, the second arm ran

Eager gives no gradient to an input that no result came from, and an optimizer then skips it. Batched code computes
both arms, and would give zeros.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from jagfuse.capture.tracing.audit.doubts import may_gain_a_history
from jagfuse.capture.tracing.audit.trace import Scopes, Trace, learns, write_targets
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.symbols import fake, memory


@dataclass(frozen=True)
class Ran:
    """The loop or branch `scope` ran at least once with `condition` true, or else `times` on end."""

    scope: fx.Node
    condition: "Condition"
    times: int = 1


@dataclass(frozen=True)
class Chosen:
    """Outside all loops, the flag `test` was `expected`, and `condition` is true."""

    test: fx.Node
    expected: bool
    condition: "Condition"


@dataclass(frozen=True)
class InSomeRow:
    """Holds in at least one row of `loop` if `condition` is true. In which rows is not known."""

    loop: fx.Node
    condition: "Condition"
    cause: fx.Node


@dataclass(frozen=True)
class Picked:
    """The marker `member` picks the input in question."""

    member: fx.Node


@dataclass(frozen=True)
class Unknown:
    cause: fx.Node


Condition = frozenset[Ran | Chosen | InSomeRow | Picked | Unknown | bool]
"""A condition holds if one of its terms does."""
Sources = dict[fx.Node, Condition]
"""When a value is computed from each input. A `carried` marker stands for what earlier rows left in its
variable, and a loop's own marker says that one of its variables is read after it."""

ALWAYS: Condition = frozenset([True])

IS_A_CHOICE = "jagfuse_is_a_choice"
"""In the `meta` of a `torch.where` that stands for Python's choice between two tensors, as `max` makes."""


def merged(parts: Iterable[Sources]) -> Sources:
    def either(first: Sources, second: Sources) -> Sources:
        both = {key: first[key] | second[key] for key in first.keys() & second.keys() if first[key] is not second[key]}
        return first | second | {key: ALWAYS if True in terms else terms for key, terms in both.items()}

    return functools.reduce(either, filter(None, parts), {})


def _split(left: Sources, right: Sources) -> tuple[Sources, Sources, Sources]:
    """The terms that both have, and then the rest of each."""
    common = {key: terms for key in left.keys() & right.keys() if (terms := left[key] & right[key])}

    def rest(sources: Sources) -> Sources:
        return {key: own for key, terms in sources.items() if (own := terms - common.get(key, frozenset()))}

    return common, rest(left), rest(right)


def _unknown(sources: Sources, cause: fx.Node) -> Sources:
    return dict.fromkeys(sources, frozenset([Unknown(cause)]))


class Dependence:
    def __init__(self, trace: Trace, picks: Mapping[int, Tensor]) -> None:
        """`picks` has, by its `id`, the list behind each tensor that is an item of one."""
        inputs = [node for node in trace.graph.find_nodes(op="placeholder") if learns(node)]
        self._trace, self._picks = trace, picks
        self._values: dict[fx.Node, Sources] = {node: {node: ALWAYS} for node in inputs}
        self._writes: dict[int | None, list[tuple[Sources, Scopes]]] = {}
        self._every_item: dict[int, Sources] = {}
        """For the tensor that holds a list, what each one of its items comes from."""
        self._left_by_rows: dict[fx.Node, Sources] = {}
        self._loops_in_use: set[Any] = set()
        """Those of whose variables a result has been seen to read some."""
        self._read_in_loops: set[tuple[int | None, Scopes]] = set()
        self._read_then_written: list[fx.Node] = []
        """The tensors through which a step may hand a gradient to an earlier line of the next."""
        for node in trace.nodes:
            if node.op != "placeholder":
                self._values[node] = self._compute(node)

    def of_each_result(self) -> list[Sources]:
        """An input that is written counts as a result."""
        trace = self._trace
        written = [node for node in trace.graph.find_nodes(op="placeholder") if memory(fake(node)) in self._writes]
        return [self._resolved(self._read(node, ())) for node in (*trace.tensor_inputs(trace.output), *written)]

    def of_all(self, results: Sequence[Sources]) -> Sources:
        """When any of `results` is computed from each input, or may seem to autograd to be."""
        found = merged(results)
        overlooked = merged(self._resolved(self._read(node, ())) for node in self._read_then_written)
        found = merged([found, {key: terms for key, terms in overlooked.items() if key in found}])
        # A loop's variables share one operator, so an input that only an unused one takes in would get zeros.
        for start, left in self._left_by_rows.items():
            if start.args[0] in self._loops_in_use:
                taken_in = (key for key in left | self._values[start] if key.op == "placeholder" and key not in found)
                found = found | {key: frozenset([Unknown(start)]) for key in taken_in}
        return found

    def _resolved(self, found: Sources) -> Sources:
        """Puts inputs in place of carried variables."""
        delays = dict.fromkeys(sorted(found.keys() & self._left_by_rows.keys()), 1)
        for start in (pending := [*delays]):
            left = self._left_by_rows[start]
            found = merged([found, self._from_earlier_steps(start, delays[start], found)])
            pending += (new := sorted(left.keys() & self._left_by_rows.keys() - delays.keys()))
            delays |= dict.fromkeys(new, delays[start] + 1)
        self._loops_in_use |= {
            *(start.args[0] for start in delays),
            *(key for key in found if key.target is row_loop.each),
        }
        return {source: found[source] for source in sorted(found) if source.op == "placeholder"}

    def _from_earlier_steps(self, start: fx.Node, delay: int, found: Sources) -> Sources:
        """What a result gains, beyond `found`, by reading the variable of `start` as it was `delay` steps before."""
        *outer, loop = self._trace.scopes[start]

        def outside(condition: Condition, scopes: Sequence[fx.Node] = (*outer, loop)) -> Condition:
            for scope in reversed(scopes):
                condition = self._leave(scope, {start: condition})[start]
            return condition

        is_always_read = found[start] in (outside(ALWAYS), outside(frozenset([Ran(loop, ALWAYS, delay)]), outer))
        gained: Sources = {}
        for key, terms in self._left_by_rows[start].items():
            known = found.get(key, frozenset())
            if not (known == ALWAYS or found[start] <= known or outside(terms) <= known):
                is_sure = is_always_read and terms == ALWAYS
                gained[key] = outside(frozenset([Ran(loop, ALWAYS, delay + 1) if is_sure else Unknown(start)]), outer)
        return gained

    def _compute(self, node: Any) -> Sources:
        scopes = self._trace.scopes[node]
        if node.target is row_loop.either:
            return self._either(*node.args)
        if node.target in (row_loop.collect, row_loop.concatenate):
            return self._collect(node, *node.args[:2])
        if node.target is row_loop.carried:
            return self._carried(node, *node.args[:2])
        if node.target is row_loop.carry_out:
            return self._carry_out(node, *node.args[:3])
        if node.target is row_loop.last:
            return self._last(node, node.args[0], self._read_in(*node.args[:2]))
        if node.target is row_loop.member:
            return self._member(node, scopes)
        if IS_A_CHOICE in node.meta:
            return self._choice(*node.args)
        sources = merged(self._read(each, scopes) for each in node.all_input_nodes)
        for target in write_targets(node):
            self._writes.setdefault(memory(fake(self._trace.source(target))), []).append((sources, scopes))
            if (memory(fake(target)), scopes[:1]) in self._read_in_loops:
                self._read_then_written.append(target)
        if scopes and node.target is body_ops.subscript:
            self._read_in_loops.add((memory(fake(node.args[0])), scopes[:1]))
        if id(fake(node)) in self._picks:
            return self._pick(node, sources)
        if learns(node):
            return sources
        # A carried tensor is traced as it began, and may have gained a history since.
        carried = {key: terms for key, terms in sources.items() if key.target is row_loop.carried}
        return carried if may_gain_a_history(node) else {}

    def _read(self, value: Any, scopes: Scopes) -> Sources:
        """What `value` comes from, as seen from within `scopes`."""
        if not isinstance(value, fx.Node):
            return {}
        node, parts = self._trace.source(value), []
        own = self._values.get(node, {}), self._trace.scopes.get(node, ())
        for sources, inner in (own, *self._writes.get(memory(fake(node)), ())):
            for scope in (each for each in reversed(inner) if each not in scopes):
                sources = self._leave(scope, sources)
            parts.append(sources)
        return merged(parts)

    def _read_in(self, scope: fx.Node, value: Any) -> Sources:
        return self._read(value, self._trace.scopes[scope])

    def _leave(self, scope: fx.Node, sources: Sources) -> Sources:
        """What holds after `scope`, of values that it made from `sources`."""

        @functools.cache
        def after(condition: Condition) -> Condition:
            terms: set[Any] = set()
            for term in condition:
                if isinstance(term, InSomeRow):
                    terms |= term.condition if term.loop is scope else {Unknown(term.cause)}
                elif isinstance(term, Unknown) or (self._trace.always_runs(scope) and not self._varies(term, scope)):
                    terms.add(term)
                else:
                    terms.add(Ran(scope, frozenset([term])))
            return ALWAYS if True in terms else frozenset(terms)

        return {key: after(condition) for key, condition in sources.items()}

    def _varies(self, term: Any, scope: fx.Node) -> bool:
        """Whether `term` may hold in one run of `scope` and not in another."""
        match term:
            case Ran(inner) | InSomeRow(inner) | Picked(inner):
                return scope in self._trace.scopes[inner]
        return False

    def _member(self, node: Any, scopes: Scopes) -> Sources:
        inputs = {self._trace.source(each) for each in node.args[1]}
        sources = merged(self._read(each, scopes) for each in node.args[1])
        return {key: frozenset([Picked(node) if key in inputs else Unknown(node)]) for key in sources}

    def _in_every_run(self, scope: fx.Node, sources: Sources) -> Sources:
        return {key: terms for key, terms in sources.items() if not any(self._varies(each, scope) for each in terms)}

    def _either(self, first: fx.Node, chosen: Any, second: fx.Node, other: Any) -> Sources:
        common, left, right = _split(self._read_in(first, chosen), self._read_in(second, other))
        return merged([common, self._leave(first, left), self._leave(second, right)])

    def _choice(self, test: fx.Node, chosen: fx.Node, other: fx.Node) -> Sources:
        def only_if(expected: bool, sources: Sources) -> Sources:
            return {
                key: frozenset(
                    each if isinstance(each, Unknown) else Chosen(test, expected, frozenset([each])) for each in terms
                )
                for key, terms in sources.items()
            }

        common, left, right = _split(self._read(chosen, ()), self._read(other, ()))
        return merged([common, only_if(True, left), only_if(False, right)])

    def _collect(self, node: fx.Node, item: Any, scope: fx.Node) -> Sources:
        sources = self._read_in(scope, item)
        items = self._every_item.get(id(fake(item)), sources)
        self._every_item[id(fake(node))] = self._in_every_run(scope, items)
        return self._leave(scope, sources)

    def _pick(self, node: fx.Node, whole: Sources) -> Sources:
        every = self._every_item.get(id(self._picks[id(fake(node))]), {})
        if whole.keys() <= every.keys():
            self._every_item[id(fake(node))] = every
            return every
        loop = self._trace.loop_over_all(node)[0]
        return {
            key: every.get(key) or frozenset([Unknown(node) if loop is None else InSomeRow(loop, terms, node)])
            for key, terms in whole.items()
        }

    def _carried(self, node: fx.Node, loop: fx.Node, initial: Any) -> Sources:
        first = self._read_in(loop, initial)
        if self._trace.is_replaced(node):
            first = {key: frozenset([InSomeRow(loop, terms, node)]) for key, terms in first.items()}
        return first | {node: ALWAYS}

    def _carry_out(self, node: fx.Node, loop: fx.Node, start: fx.Node, end: Any) -> Sources:
        sources = self._left_by_rows[start] = self._read_in(loop, end)
        if self._trace.is_replaced(start):
            return self._last(node, loop, sources)
        first, added = (
            self._read_in(loop, start.args[1]),
            {key: terms for key, terms in sources.items() if key is not start},
        )
        if sources.get(start) != ALWAYS:
            first, added = _unknown(first, node), _unknown(added, node) | self._never_lost(start, end, added)
        return merged([first, self._leave(loop, added), {loop: ALWAYS}])

    def _never_lost(self, start: fx.Node, end: Any, added: Sources) -> Sources:
        """Some steps replace the variable. These are the sources that every such step gives it again."""
        arms = zip(end.args[::2], end.args[1::2], strict=True) if end.target is row_loop.either else ()
        replacing = [each for arm in arms if (each := self._read_in(*arm)).get(start) != ALWAYS] or [added]
        return {key: terms for key, terms in added.items() if all(each.get(key) == ALWAYS for each in replacing)}

    def _last(self, node: fx.Node, loop: fx.Node, sources: Sources) -> Sources:
        return _unknown(sources, node) | self._leave(loop, self._in_every_run(loop, sources))
