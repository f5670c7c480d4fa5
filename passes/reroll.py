"""Finds a loop over rows that tracing has unrolled, and batches it like one that was lifted.

    before:  stack([x[0].softmax(0) @ w, x[1].softmax(0) @ w, x[2].softmax(0) @ w])
    after:   row_loop(x, w), with the body `collect(x[i].softmax(0) @ w)`, and then that batched

It starts from what a loop leaves behind: a list given to `stack` or `cat`, or a series of writes. Then it
walks back through all iterations at once. They must agree in everything but their integers, and nothing else
may touch a tensor that changes while they run.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, fx

from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined, Journal, Location
from jagfuse.ir.effects import is_opaque, is_switch, name_of
from jagfuse.ir.symbols import SYMBOLIC, fake, memory
from jagfuse.passes.assumptions import refuse_false_assumptions
from jagfuse.passes.batching import batch_loop
from jagfuse.passes.nodes import JOINS, calls, dim_of, is_view, is_write
from jagfuse.passes.template import NotALoop, Series, Template

# Two of anything, such as the directions of an RNN, are seldom rows.
MIN_ROWS = 3


@dataclass(frozen=True)
class _Seed:
    """One node for each iteration. `sink` is the `stack` or `cat` that takes them, unless they are writes."""

    series: Series
    sink: fx.Node | None = None


def reroll(module: fx.GraphModule, journal: Journal) -> None:
    tried: set[fx.Node] = set()
    while group := next(_loops(module.graph, tried), None):
        tried.update(seed.sink or seed.series[0] for seed in group)
        where = Location.of(group[0].series[0])
        template = Template(module.graph, len(group[0].series))
        try:
            _reroll(template, group)
        except NotALoop:
            continue
        except Declined as declined:
            if template.picks_rows and not any(
                known.file == where.file and known.line <= where.line for known in journal.declined
            ):
                journal.left("reroll", where, declined.reason, declined.hint)
        else:
            journal.rewrote("reroll", where, f"{template.count} unrolled iterations became batched operators")
        finally:
            template.discard_unused()


def _loops(graph: fx.Graph, tried: set[fx.Node]) -> Iterator[list[_Seed]]:
    """Seeds of one length whose iterations are interleaved."""
    seeds, writes = [], defaultdict(list)
    for node in graph.nodes:
        items = node.args[0] if node.args else None
        if calls(node, *JOINS) and isinstance(items, list | tuple) and len(set(items)) == len(items):
            seeds.append(_Seed(tuple(items), node))
        elif is_write(node) and not is_opaque(node):
            writes[node.target, node.stack_trace].append(node)
    seeds += [_Seed(tuple(series)) for series in writes.values()]
    seeds = [seed for seed in seeds if len(seed.series) >= MIN_ROWS and (seed.sink or seed.series[0]) not in tried]
    for seed in sorted(seeds, key=lambda seed: seed.series[0]):
        first, *_, last = seed.series
        yield [
            each
            for each in seeds
            if len(each.series) == len(seed.series) and each.series[0] <= last and first <= each.series[-1]
        ] or [seed]


def _reroll(template: Template, seeds: Sequence[_Seed]) -> None:
    for seed in seeds:
        template.add(seed.series)
    template.verify()
    sinks = [seed.sink for seed in seeds if seed.sink]
    asserts = template.find_asserts()
    place = max(template.members).next
    _check_order(template, sinks, place, asserts)
    items = template.build([seed.series for seed in seeds if seed.sink])
    results = [_gathered(template, sink, item) for sink, item in zip(sinks, items, strict=True)]
    body, operands = template.finish(results)

    graph = place.graph
    with graph.inserting_before(place):
        loop = graph.call_function(row_loop.row_loop, tuple(operands))
        outputs = [graph.call_function(operator.getitem, (loop, position)) for position in range(len(sinks))]
    loop.meta["body"], loop.stack_trace = body, seeds[0].series[0].stack_trace
    for output, sink in zip(outputs, sinks, strict=True):
        output.meta = {key: sink.meta[key] for key in ("example_value", "val") if key in sink.meta}
    try:
        batched = batch_loop(loop, lambda nodes: refuse_false_assumptions([*template.tables, *nodes]))
    except Declined:
        for node in (*outputs, loop):
            graph.erase_node(node)
        raise
    for sink, result in zip(sinks, batched, strict=True):
        sink.replace_all_uses_with(result)
    for node in sorted({*sinks, *asserts, *template.members, *template.splits}, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _gathered(template: Template, sink: fx.Node, item: fx.Node) -> fx.Node:
    """The body's node for what `sink` makes of the items."""
    dim = dim_of(sink, 1) % fake(sink).dim()
    if name_of(sink) == "stack":
        item = template.body.call_method("unsqueeze", (item, dim))
    # A slice with computed bounds is ragged as far as tracing can tell, even where all were as long.
    sizes = [size if isinstance(size, int) and at != dim else -1 for at, size in enumerate(fake(sink).shape)]
    total = size if isinstance(size := fake(sink).shape[dim], int) else None
    item = template.body.call_method("expand", (item, sizes))
    return template.body.call_function(row_loop.concatenate, (item, template.index, dim, total))


def _check_order(template: Template, sinks: Sequence[fx.Node], place: fx.Node, asserts: set[fx.Node]) -> None:
    """The whole loop is to run at `place`."""
    members = template.members
    tensors = [fake(node) for member in members for node in (member, *member.all_input_nodes)]
    changing = {memory(each) for each in tensors if isinstance(each, Tensor) and (each.is_inference() or each._version)}
    work = sorted(member for member in members if not is_view(member))
    if any(sink < place for sink in sinks) or not work:
        raise NotALoop
    node, end = work[0], max([place, *sinks])
    while node is not end:
        is_foreign = node not in members and node not in asserts and node not in sinks and not is_view(node)
        touches = any(memory(fake(source)) in changing for source in node.all_input_nodes)
        if is_foreign and (is_switch(node) or (touches and (is_write(node) or any(map(is_write, work))))):
            raise Declined("other code between the iterations uses a tensor that changes")
        node = node.next
    if any(map(is_write, work)):
        iterations = [members[node] for node in work if not isinstance(fake(node), SYMBOLIC)]
        if iterations != sorted(iterations):
            raise Declined("the iterations are interleaved, and they write to a tensor")
        inner = {*members, *asserts, *sinks}
        if any(user not in inner for node in work for user in node.users):
            raise Declined("a value from inside a loop that writes is used after it")
