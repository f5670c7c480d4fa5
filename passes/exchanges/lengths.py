"""Warns of code that overwrites `lengths`, as to build a divisor, before a lookup or an exchange reads them.

The result stays eager's. But it is rarely what was meant: the later bags are cut in the wrong places.
"""

import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import fx

from jagfuse.ir.calls import call_of
from jagfuse.ir.diagnostics import Journal, Location
from jagfuse.ir.effects import storages
from jagfuse.ir.symbols import fake
from jagfuse.passes.exchanges.recognize import Exchange
from jagfuse.passes.shared.forms import reads_only_shape

_REASON = "this writes to lengths or offsets that a later lookup or exchange reads"
_HINT = "build a divisor in a new tensor, as with lengths.clamp(min=1)"


def warn_of_overwritten_lengths(graph: fx.Graph, exchanges: Mapping[fx.Node, Exchange], journal: Journal) -> None:
    filled: set[int] = set()  # Memory that came in or has been read, unlike a buffer that is only being filled.
    overwritten: dict[int, fx.Node] = {}
    culprits: dict[fx.Node, fx.Node] = {}
    guilty: dict[fx.Node, None] = {}

    def culprit_among(nodes: Iterable[fx.Node]) -> fx.Node | None:
        for node in filter(_counts, nodes):
            found = [overwritten[storage] for storage in storages(node) if storage in overwritten]
            if found or node in culprits:
                return found[0] if found else culprits[node]
        return None

    for node in graph.nodes:
        if (culprit := culprit_among(_bounds_read_by(node, exchanges))) is not None:
            guilty[culprit] = None
        read = [source for source in node.all_input_nodes if not reads_only_shape(node, source)]
        if (culprit := culprit_among(read)) is not None:
            culprits[node] = culprit
        changed = {storage for target in call_of(node).writes if _counts(target) for storage in storages(target)}
        if call_of(node).family is not torch.ops.aten.copy_:  # That is how a collective fills its output.
            overwritten |= dict.fromkeys(changed & filled, node)
        own = storages(node)
        filled |= own if node.op == "placeholder" else set().union(*map(storages, read)) - own - changed

    for place in dict.fromkeys(map(Location.of, guilty)):
        journal.left("exchanges", place, _REASON, _HINT)
        warnings.warn_explicit(f"jagfuse: {place}: {_REASON}; {_HINT}", RuntimeWarning, *place)


def _bounds_read_by(node: fx.Node, exchanges: Mapping[fx.Node, Exchange]) -> list[fx.Node]:
    if node in exchanges:
        return node.all_input_nodes
    call = call_of(node)
    is_bag = call.family in (torch.nn.functional.embedding_bag, torch.ops.aten.embedding_bag)
    return [call["offsets"]] if is_bag and call["offsets"] is not None else []


def _counts(node: fx.Node) -> bool:
    """Whether the node holds integers, or several values that may be."""
    value = fake(node)
    return not (isinstance(value, torch.Tensor) and (value.is_floating_point() or value.dtype == torch.bool))
