"""Reads the sizes of all features from the device at once.

    before:  a = sizes[0].item();  b = sizes[1].item();  c = sizes[2].item()      # three synchronisations
    after:   a, b, c = read_integers(sizes)                                       # one

It applies to integers that are used to cut a tensor, read from one vector that does not change.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import SequenceKey

from jagfuse.ir.diagnostics import Journal, Location
from jagfuse.ir.effects import name_of
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake
from jagfuse.passes.nodes import insert, is_scalar, is_view


def read_sizes_together(module: fx.GraphModule, journal: Journal) -> None:
    reads: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in module.graph.nodes:
        if name_of(node) == "item" and isinstance(fake(node), torch.SymInt) and _place(node.args[0]) is not None:
            reads[node.all_input_nodes[0].all_input_nodes[0]].append(node)
    for vector, items in reads.items():
        if len(items) > 1 and not fake(vector)._version and any(map(_cuts_a_tensor, items)):
            journal.rewrote("scalars", Location.of(items[0]), f"{len(items)} sizes are read in one synchronisation")
            _merge(vector, items)


def _place(element: Any) -> int | None:
    """`k`, if `element` is `vector[k]`."""
    if name_of(element) not in ("getitem", "select") or getattr(fake(element.args[0]), "ndim", None) != 1:
        return None
    return element.args[-1] if type(element.args[-1]) is int else None


def _cuts_a_tensor(number: fx.Node) -> bool:
    pending, seen = [number], set[fx.Node]()
    while pending:
        for user in pending.pop().users.keys() - seen:
            if is_view(user) and name_of(user) in ("getitem", "slice", "narrow", "split", "split_with_sizes"):
                return True
            seen.add(user)
            pending += [user] * is_scalar(user)
    return False


def _merge(vector: fx.Node, items: list[fx.Node]) -> None:
    places = [_place(item.args[0]) for item in items]
    numbers = insert(items[0], "call_function", ops.read_integers.default, (vector, places), {}, [*map(fake, items)])
    numbers.meta["unbacked_bindings"] = {
        symbol: (SequenceKey(at),) for at, item in enumerate(items) for symbol in item.meta.get("unbacked_bindings", ())
    }
    for at, item in enumerate(items):
        element = item.all_input_nodes[0]
        item.replace_all_uses_with(insert(item, "call_function", operator.getitem, (numbers, at), {}, fake(item)))
        item.graph.erase_node(item)
        if not element.users:
            item.graph.erase_node(element)
