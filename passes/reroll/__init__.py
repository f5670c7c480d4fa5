"""Finds a loop over rows that tracing has unrolled, and batches it like one that was lifted.

    before:  stack([x[0].softmax(0) @ w, x[1].softmax(0) @ w, x[2].softmax(0) @ w])
    after:   row_loop(x, w), with the body `collect(x[i].softmax(0) @ w)`, and then that batched

It starts from what a loop leaves behind: a list given to `stack` or `cat`, or a series of writes. Then it
walks back through all iterations at once. They must agree in everything but their integers, and nothing else
may touch a tensor that changes while they run. All of it must be in one gradient and autocast mode.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from jagfuse.ir import row_loop
from jagfuse.ir.calls import call_of, match
from jagfuse.ir.diagnostics import Declined, Journal, Location
from jagfuse.ir.editor import Editor, erase_unused
from jagfuse.ir.effects import evident_writes, has_changed, is_random, name_of, storages
from jagfuse.ir.modes import mode_of
from jagfuse.ir.symbols import SYMBOLIC, fake
from jagfuse.passes.batching import batch_loop, called_by_row
from jagfuse.passes.reroll.assumptions import constant_checks
from jagfuse.passes.reroll.template import NotALoop, Series, Template
from jagfuse.passes.shared.forms import JOINS, STACK, reads_by_address
from jagfuse.passes.shared.layouts import replace_keeping_layout
from jagfuse.passes.shared.nodes import between, is_view, is_write, means_the_same_in, misdescribed
from jagfuse.passes.tables.recognize import recognize

# Two of anything, such as the directions of an RNN, are seldom rows.
MIN_ROWS = 3


@dataclass(frozen=True)
class _Seed:
    """One node for each iteration. `sink` is the `stack` or `cat` that takes them, unless they are writes."""

    series: Series
    sink: fx.Node | None = None


def reroll(module: fx.GraphModule, journal: Journal) -> None:
    # Batching can leave a loop of its own, as `vmap` does for an operator with no rule. That one is not tried.
    untried = set(module.graph.nodes)
    while group := next(_loops(module.graph, untried), None):
        untried -= {seed.sink or seed.series[0] for seed in group}
        where = Location.of(group[0].series[0])
        template = Template(module.graph, len(group[0].series))
        try:
            _reroll(template, group)
        except NotALoop:
            continue
        except Declined as declined:
            is_known = any(known.file == where.file and known.line <= where.line for known in journal.declined)
            if template.picks_rows and not is_known and not _is_over_tables(group[0].series):
                journal.left("reroll", where, declined.reason, declined.hint)
        else:
            journal.rewrote("reroll", where, f"{template.count} unrolled iterations became batched operators")
        finally:
            template.discard_unused()


def _loops(graph: fx.Graph, untried: set[fx.Node]) -> Iterator[list[_Seed]]:
    """Seeds of one length whose iterations are interleaved."""
    seeds, writes = [], defaultdict(list)
    for node in graph.nodes:
        if (join := match(node, JOINS)) and isinstance(join["dim"], int) and _are_distinct(join["tensors"]):
            seeds.append(_Seed(tuple(join["tensors"]), node))
        elif evident_writes(node):
            writes[node.target, node.stack_trace].append(node)
    seeds += [_Seed(tuple(series)) for series in writes.values()]
    seeds = [seed for seed in seeds if len(seed.series) >= MIN_ROWS and (seed.sink or seed.series[0]) in untried]
    for seed in sorted(seeds, key=lambda seed: seed.series[0]):
        first, *_, last = seed.series
        yield [
            each
            for each in seeds
            if len(each.series) == len(seed.series) and each.series[0] <= last and first <= each.series[-1]
        ] or [seed]


def _is_over_tables(series: Series) -> bool:
    """A loop with a table for each iteration is over features, and is for the tables pass."""
    tables = set()
    for node in (node for node in series[0].graph.nodes if node <= series[-1]):
        with contextlib.suppress(Declined):
            tables |= {lookup.weight} if (lookup := recognize(node)) else set()
    return len(tables) >= len(series)


def _are_distinct(items: Any) -> bool:
    return isinstance(items, list | tuple) and len(set(items)) == len(items)


def _reroll(template: Template, seeds: Sequence[_Seed]) -> None:
    for seed in seeds:
        template.add(seed.series)
    template.verify()
    sinks = [seed.sink for seed in seeds if seed.sink]
    asserts = template.find_asserts()
    place = max(template.members).next
    _check_order(template, sinks, place, asserts)
    _check_calls(template, sinks)
    items = template.build([seed.series for seed in seeds if seed.sink])
    results = [_gathered(template, sink, item) for sink, item in zip(sinks, items, strict=True)]
    body, operands = template.finish(results)

    edit, passed = Editor(place, like=seeds[0].series[0]), list[fx.Node]()

    def review(nodes: list[fx.Node]) -> None:
        if names := called_by_row(nodes):  # As it stands, Inductor can at least fuse the loop.
            raise Declined(f"{names[0]} has no batching rule")
        passed.extend(constant_checks([*template.tables, *nodes]))

    with edit.all_or_nothing():
        loop = edit.call(row_loop.row_loop, *operands, value=tuple(map(fake, sinks)))
        loop.meta["body"] = body
        edit.parts(loop)
        batched = batch_loop(loop, review)
    for sink, result in zip(sinks, batched, strict=True):
        replace_keeping_layout(sink, result)
    erase_unused({*passed, *sinks, *asserts, *template.members, *template.splits})


def _gathered(template: Template, sink: fx.Node, item: fx.Node) -> fx.Node:
    """The body's node for what `sink` makes of the items."""
    dim = call_of(sink)["dim"] % fake(sink).dim()
    if match(sink, STACK):
        item = template.body.call_method("unsqueeze", (item, dim))
    # A slice with computed bounds is ragged as far as tracing can tell, even where all were as long.
    sizes = [size if isinstance(size, int) and at != dim else -1 for at, size in enumerate(fake(sink).shape)]
    total = size if isinstance(size := fake(sink).shape[dim], int) else None
    item = template.body.call_method("expand", (item, sizes))
    return template.body.call_function(row_loop.concatenate, (item, template.index, dim, total))


def _check_order(template: Template, sinks: Sequence[fx.Node], place: fx.Node, asserts: set[fx.Node]) -> None:
    """The whole loop is to run at `place`."""
    members = template.members
    tensors = [node for member in members for node in (member, *member.all_input_nodes)]
    changing = set[int]().union(*map(storages, filter(has_changed, tensors)))
    work = sorted(member for member in members if not is_view(member))
    if any(sink < place for sink in sinks) or not work:
        raise NotALoop
    if not changing.isdisjoint(misdescribed(place.graph)):
        raise Declined("a tensor of the loop changes its shape in place")
    writes = any(map(is_write, work))
    for node in between(work[0], max([place, *sinks])):
        is_foreign = node not in members and node not in asserts and node not in sinks and not is_view(node)
        touches = any(changing & storages(source) for source in node.all_input_nodes)
        if is_foreign and touches and (writes or is_write(node)):
            raise Declined("other code between the iterations uses a tensor that changes")
    if writes:
        iterations = [members[node] for node in work if not isinstance(fake(node), SYMBOLIC)]
        if iterations != sorted(iterations):
            raise Declined("the iterations are interleaved, and they write to a tensor")
        inner = {*members, *asserts, *sinks}
        if any(user not in inner for node in work for user in node.users):
            raise Declined("a value from inside a loop that writes is used after it")
        if any(changing & storages(node) for node in template.repeated.intersection(work)):
            raise Declined("the iterations share a tensor that the loop makes and writes")


def _check_calls(template: Template, sinks: Sequence[fx.Node]) -> None:
    """The loop is to run in the mode of its last node, and to be traced again."""
    mode = mode_of(max(template.members))
    for node in (*template.members, *template.splits, *sinks):
        if call_of(node).steps is None:
            raise Declined(f"the loop calls {name_of(node) or node.target}, whose effects are not known")
        if is_random(node):
            raise Declined("the loop draws random numbers")
        if reads_by_address(node):
            raise Declined(f"the loop calls {name_of(node)}, which depends on where a row lies in memory")
        if not means_the_same_in(mode, node):
            raise Declined("the loop is not all in one gradient and autocast mode")
