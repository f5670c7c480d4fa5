"""Computes on the items of a padded tensor, so that the padding is never made.

    before:  grid = <items, padded to [B, L, D]>;  mask = arange(L) < lengths[:, None]
             out = (grid * mask[..., None]).sum(1)
    after:   out = reduce(items * True, lengths, "sum") + (L - lengths) * (<the fill> * False)

Each tensor over `[B, L]` is held as two: its items, and the one value that fills the rest of each row. The
user's own operators are applied to both, so an empty row, an epsilon or a mask constant means what it did.
It is done only if it leaves some padded tensor with no use. That a mask's lengths are the items' is checked.
"""

from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.diagnostics import Declined, Journal, Location
from jagfuse.ir.effects import name_of, written
from jagfuse.ir.symbols import fake, is_one, memory, same
from jagfuse.passes.batching.loops import PADDING, declining
from jagfuse.passes.emit import Emitter, faking
from jagfuse.passes.nodes import argument, is_pointwise, is_scalar, is_view, is_write
from jagfuse.passes.padded import Evaluator
from jagfuse.passes.unpad import sized_by_scalars, unneeded

_FILLS = {"zeros": 0, "new_zeros": 0, "ones": 1, "new_ones": 1}
_MASKS = {"lt": (0, True), "gt": (1, True), "ge": (0, False), "le": (1, False)}
"""For each comparison: the operand that must count positions, and whether it is then true on the items."""


def remove_padding(module: fx.GraphModule, journal: Journal) -> None:
    graph = module.graph
    writes = [node for node in graph.nodes if PADDING in node.meta]
    sources = {write: fill for write in writes if (fill := _fill(write)) is not None}
    if sources:
        emitter = Emitter(graph)
        try:
            with declining(), emitter.all_or_nothing(), faking(graph):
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


def _fill(write: fx.Node) -> Any:
    """The number that the tensor held before `write`, which must be all that ever happens to it."""
    grid = write.all_input_nodes[0]
    name, others = name_of(grid), [user for user in grid.users if user is not write and not is_scalar(user)]
    fill = _FILLS.get(
        name, argument(grid, 1 + (name == "new_full"), "fill_value") if name in ("full", "new_full") else None
    )
    before = [user for user in others if user < write and not _only_feeds(user, write)]
    targets = (target for node in write.graph.nodes if node is not write and is_write(node) for target in written(node))
    changed = any(memory(fake(target)) == memory(fake(grid)) for target in targets)
    return fill if isinstance(fill, int | float) and not before and not changed else None


def _only_feeds(node: fx.Node, write: fx.Node) -> bool:
    return node is write or (node < write and bool(node.users) and all(_only_feeds(user, write) for user in node.users))


def _evaluate(graph: fx.Graph, emitter: Emitter, sources: dict[fx.Node, Any]) -> Evaluator:
    first = next(iter(sources))
    grid, row_dim = fake(first), first.meta[PADDING].row_dim
    rows, length = grid.shape[row_dim], grid.shape[1 - row_dim]
    evaluator = Evaluator(emitter, grid.device, _masks(graph, sources, rows, length))
    later = [node for node in graph.nodes if node > first and node.op != "output"]
    for node in [first, *(node for node in graph.nodes if node < first and node not in sources), *later]:
        if node in sources:
            padding, shape = node.meta[PADDING], fake(node).shape
            if same(shape[padding.row_dim], rows) and same(shape[1 - padding.row_dim], length):
                evaluator.add_source(node, padding, sources[node])
        elif not is_scalar(node) and not any(_only_feeds(node, write) for write in sources):
            evaluator.evaluate(node, max(node, first))
    return evaluator


def _masks(
    graph: fx.Graph, sources: dict[fx.Node, Any], rows: Any, length: Any
) -> dict[fx.Node, tuple[fx.Node, int, int, bool]]:
    """The comparisons of positions with lengths that meet a padded tensor: the lengths, two dimensions, the sense."""
    reached = {write.all_input_nodes[0] for write in sources}
    for node in graph.nodes:
        if not is_scalar(node) and any(source in reached for source in node.all_input_nodes):
            reached.add(node)
    masks, seen = {}, set()
    pending = [source for node in reached for source in node.all_input_nodes if source not in reached]
    while pending:
        if (node := pending.pop()) in seen or not isinstance(fake(node), Tensor):
            continue
        seen.add(node)
        if name_of(node) in _MASKS and len(node.all_input_nodes) == len(node.args) == 2:
            side, sense = _MASKS[name_of(node)]
            counting, limits = node.all_input_nodes[side], node.all_input_nodes[1 - side]
            item_dim, row_dim = _varying_dim(counting, fake(node).dim()), _varying_dim(limits, fake(node).dim())
            if item_dim is None or row_dim is None or row_dim == item_dim or not _counts_from_zero(counting):
                continue
            if same(fake(node).shape[item_dim], length) and same(fake(node).shape[row_dim], rows):
                masks[node] = (limits, row_dim, item_dim, sense)
        if is_view(node) or is_pointwise(node) or name_of(node) in ("to", "type_as", "long", "int", "bool", "repeat"):
            pending += node.all_input_nodes
    return masks


def _varying_dim(node: fx.Node, rank: int) -> int | None:
    """The one dimension, among `rank`, along which a tensor's values differ."""
    tensor = fake(node)
    if not isinstance(tensor, Tensor):
        return None
    dims = [dim for dim in range(tensor.dim()) if not is_one(tensor.shape[dim]) and not same(tensor.stride(dim), 0)]
    return dims[0] + rank - tensor.dim() if len(dims) == 1 else None


def _counts_from_zero(node: fx.Node) -> bool:
    while name_of(node) in ("unsqueeze", "view", "reshape", "expand", "expand_as", "to", "long") or _only_adds_dims(
        node
    ):
        node = node.all_input_nodes[0]
    return (
        name_of(node) == "arange"
        and tuple(node.args[:-1]) in ((), (0,))
        and not {"start", "step"} & node.kwargs.keys()
        and not fake(node)._version
    )


def _only_adds_dims(node: fx.Node) -> bool:
    keys: Any = node.args[1] if name_of(node) == "getitem" else 0
    return all(key in (None, Ellipsis, slice(None)) for key in (keys if isinstance(keys, tuple) else [keys]))


def _unused(evaluator: Evaluator, sources: dict[fx.Node, Any]) -> set[fx.Node]:
    """The padded nodes, and the writes that make them, that nothing needs once the reductions are replaced."""
    unused = set(evaluator.results)
    for node in sorted([*evaluator.padded, *evaluator.pairs], reverse=True):
        writes = [user for user in node.users if user in sources]
        readers = [user for user in node.users if user not in unused and not is_scalar(user)]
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
        emitter.replace(node, result)
    emitter.sweep()
    for node in sorted(unused, reverse=True):
        for query in [user for user in node.users if is_scalar(user)]:
            _answer(query, node)
    _erase_unused(sorted(unused))
    for node in reversed(unneeded(sized_by_scalars(graph))):
        graph.erase_node(node)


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
        if not node._erased and not node.users and (node in forced or is_pure) and node.op != "placeholder":
            pending += node.all_input_nodes
            node.graph.erase_node(node)
