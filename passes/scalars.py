"""Reads the sizes of all features from the device at once.

    before:  a = sizes[0].item();  b = sizes[1].item();  c = sizes[2].item()      # three synchronisations
    after:   a, b, c = read_integers(sizes)                                       # one

It applies to integers that are used to cut a tensor, read from one vector that does not change.
"""

import operator
from collections import defaultdict

import torch
from torch import fx

from jagfuse.ir.calls import Call, call_of, match, subscript
from jagfuse.ir.compat.trees import SequenceKey
from jagfuse.ir.diagnostics import Journal, Location
from jagfuse.ir.editor import Editor, erase_unused, replace
from jagfuse.ir.effects import has_changed
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake
from jagfuse.passes.shared.forms import CUTS, ITEM, SPLITS
from jagfuse.passes.shared.nodes import is_plain, is_scalar, is_view

aten = torch.ops.aten


def read_sizes_together(module: fx.GraphModule, journal: Journal) -> None:
    reads: dict[fx.Node, dict[fx.Node, Call]] = defaultdict(dict)
    for node in module.graph.nodes:
        if isinstance(fake(node), torch.SymInt) and (item := match(node, ITEM)) and (element := _element(item["self"])):
            reads[element["self"]][node] = element
    for vector, items in reads.items():
        if len(items) > 1 and not has_changed(vector) and any(map(_cuts_a_tensor, items)):
            journal.rewrote("scalars", Location.of(min(items)), f"{len(items)} sizes are read in one synchronisation")
            _merge(vector, items)


def _element(node: fx.Node) -> Call | None:
    """The call, if it is `vector[k]` for a constant `k`."""
    call = match(node, {aten.select.int: "self dim index"})
    is_element = call and type(call["index"]) is int and is_plain(vector := fake(call["self"])) and vector.dim() == 1
    return call if is_element else None


def _cuts_a_tensor(number: fx.Node) -> bool:
    pending, seen = [number], set[fx.Node]()
    while pending:
        for user in pending.pop().users.keys() - seen:
            if is_view(user) and (match(user, {**CUTS, **SPLITS}) or call_of(user).op is subscript):
                return True
            seen.add(user)
            pending += [user] * is_scalar(user)
    return False


def _merge(vector: fx.Node, items: dict[fx.Node, Call]) -> None:
    places = [element["index"] for element in items.values()]
    numbers = Editor(min(items)).call(ops.read_integers.default, vector, places, value=[*map(fake, items)])
    numbers.meta["unbacked_bindings"] = {
        symbol: (SequenceKey(at),) for at, item in enumerate(items) for symbol in item.meta.get("unbacked_bindings", ())
    }
    for at, item in enumerate(items):
        replace(item, Editor(item).call(operator.getitem, numbers, at, value=fake(item)))
    erase_unused(element.node for element in items.values())
