"""Computes on the items of a padded tensor, so that the padding is never made.

    before:  grid = <items, padded to [B, L, D]>;  mask = arange(L) < lengths[:, None]
             out = (grid * mask[..., None]).sum(1)
    after:   out = reduce(items * True, lengths, "sum") + (L - lengths) * (<the fill> * False)

Each tensor over `[B, L]` is held as two: its items, and the one value that fills the rest of each row. The
user's own operators are applied to both, so an empty row, an epsilon or a mask constant means what it did.
It is done only if it leaves some padded tensor with no use. That a mask's lengths are the items' is checked.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from jagfuse.ir.calls import Forms, call_of, match
from jagfuse.ir.compat.graphs import is_erased
from jagfuse.ir.diagnostics import Declined, Journal, Location
from jagfuse.ir.effects import name_of, overwritten_by, storages
from jagfuse.ir.modes import mode_of
from jagfuse.ir.symbols import fake, same
from jagfuse.passes.batching.loops import PADDING, declining
from jagfuse.passes.padding.made.evaluator import Evaluator
from jagfuse.passes.padding.made.masks import masks_that_meet
from jagfuse.passes.shared.emit import Emitter, faking
from jagfuse.passes.shared.forms import CREATION, reads_only_shape
from jagfuse.passes.shared.layouts import replace_keeping_layout
from jagfuse.passes.shared.nodes import is_scalar, is_write, misdescribed
from jagfuse.passes.shared.numbers import is_assert, sized_by_scalars, unneeded

aten = torch.ops.aten

_FILLS = {aten.zeros: 0, aten.new_zeros: 0, aten.ones: 1, aten.new_ones: 1, aten.full: None, aten.new_full: None}
_FILLED: Forms = dict.fromkeys(_FILLS, f"self size fill_value {CREATION}")


def leave_unmade(module: fx.GraphModule, journal: Journal) -> None:
    graph = module.graph
    writes = [node for node in graph.nodes if PADDING in node.meta]
    sources = {write: fill for write in writes if (fill := _fill(write)) is not None}
    if sources:
        emitter = Emitter(graph)
        try:
            with declining(), emitter.editor.all_or_nothing(), faking(graph):
                evaluator = _evaluate(graph, emitter, sources)
                unused = _unused(evaluator, sources)
        except Declined as declined:
            if declined.hint:
                journal.left("padding", Location.of(next(iter(sources))), declined.reason, declined.hint)
        else:
            for write in unused.intersection(sources):
                journal.rewrote(
                    "padding", Location.of(write), "the padded tensor is never made: its reductions run on the items"
                )
            _commit(graph, emitter, evaluator, unused)
    for write in writes:
        padding = write.meta.pop(PADDING)
        _erase_unused([padding.items, padding.lengths])


def _grid(write: fx.Node) -> fx.Node:
    return call_of(write)["self"]


def _fill(write: fx.Node) -> Any:
    """The number that the tensor held before `write`, which must be all that ever happens to it.

    Its items and their lengths are read again later, so they must not change either.
    """
    grid, padding, nodes = _grid(write), write.meta[PADDING], write.graph.nodes
    if (made := match(grid, _FILLED)) is None or fake(grid).is_complex():
        return None
    if any(user < write and not _asks_size(user, grid) and not _only_feeds(user, write) for user in grid.users):
        return None
    if storages(grid) & overwritten_by(node for node in nodes if node is not write):
        return None
    if (storages(padding.items) | storages(padding.lengths)) & overwritten_by(node for node in nodes if node > write):
        return None
    fill = made.arguments.get("fill_value", _FILLS[made.family])
    return fill if isinstance(fill, int | float) else None


def _asks_size(user: fx.Node, node: fx.Node) -> bool:
    return is_scalar(user) and reads_only_shape(user, node)


def _only_feeds(node: fx.Node, write: fx.Node) -> bool:
    return node is write or (node < write and bool(node.users) and all(_only_feeds(user, write) for user in node.users))


def _evaluate(graph: fx.Graph, emitter: Emitter, sources: dict[fx.Node, Any]) -> Evaluator:
    first = next(iter(sources))
    grid, row_dim = fake(first), first.meta[PADDING].row_dim
    rows, length = grid.shape[row_dim], grid.shape[1 - row_dim]
    masks = masks_that_meet(graph, [*map(_grid, sources)], rows, length)
    others = [node for node in graph.nodes if node not in sources]
    changes = overwritten_by(others), overwritten_by(node for node in others if node > first) | misdescribed(graph)
    evaluator = Evaluator(emitter, first, masks, *changes)
    later = [node for node in graph.nodes if node > first and node.op != "output"]
    for node in [first, *(node for node in others if node < first), *later]:
        if node in sources:
            padding, shape = node.meta[PADDING], fake(node).shape
            is_alike = same(shape[padding.row_dim], rows) and same(shape[1 - padding.row_dim], length)
            if is_alike and mode_of(node) == mode_of(first):
                evaluator.add_source(node, padding, sources[node])
        elif not is_scalar(node) and not any(_only_feeds(node, write) for write in sources):
            evaluator.evaluate(node, max(node, first))
    return evaluator


def _unused(evaluator: Evaluator, sources: dict[fx.Node, Any]) -> set[fx.Node]:
    """The padded nodes, and the writes that make them, that nothing needs once the reductions are replaced."""
    unused = set(evaluator.results)
    for node in sorted([*evaluator.padded, *evaluator.pairs], reverse=True):
        writes = [user for user in node.users if user in sources]
        readers = [user for user in node.users if user not in unused and not _asks_size(user, node)]
        if all(any(_only_feeds(user, write) for write in writes) for user in readers):
            unused |= {node, *writes}
    if unused.isdisjoint(sources):
        blocker = next((node for node in evaluator.refused if evaluator.results), None)
        raise Declined(
            f"the padded tensor is also used by {name_of(blocker)}", "mask and reduce it only" if blocker else ""
        )
    return unused


def _commit(graph: fx.Graph, emitter: Emitter, evaluator: Evaluator, unused: set[fx.Node]) -> None:
    for node, result in evaluator.results.items():
        replace_keeping_layout(node, emitter.node(result))
    emitter.sweep()
    sizes = [size for node in unused if PADDING in node.meta for size in fake(node).shape]
    for node in sorted(unused, reverse=True):
        for query in [user for user in node.users if _asks_size(user, node)]:
            _answer(query, node)
    _erase_unused(sorted(unused))
    numbers = sized_by_scalars(graph)
    for node in reversed(unneeded(numbers, {node for node in numbers if _says_is_a_size(node, sizes)})):
        graph.erase_node(node)


def _says_is_a_size(node: fx.Node, sizes: Collection[Any]) -> bool:
    """Whether it asserts that one of `sizes` is not negative. That each row fits into it is checked, and says more."""
    test: Any = node.all_input_nodes[0] if is_assert(node) else None
    is_sign = test is not None and test.target is operator.ge and test.args[1] == 0
    return is_sign and any(same(fake(test.args[0]), size) for size in sizes)


def _answer(query: fx.Node, tensor: fx.Node) -> None:
    """Lets a question about the shape of `tensor` be asked of a stand-in that holds no data."""
    emitter = Emitter(query.graph)
    with faking(query.graph), emitter.before(tensor if tensor.op != "placeholder" else query):
        empty = torch.empty((), device=fake(tensor).device).expand(fake(tensor).shape)
    query.replace_input_with(tensor, emitter.node(empty))


def _erase_unused(nodes: list[fx.Node]) -> None:
    """Erases those of `nodes` that have no users, and then whatever only they used."""
    forced, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        is_pure = node.op != "placeholder" and not is_write(node) and not node.is_impure()
        if not is_erased(node) and not node.users and (node in forced or is_pure) and node.op != "placeholder":
            pending += node.all_input_nodes
            node.graph.erase_node(node)
