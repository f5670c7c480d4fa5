"""Merges independent all-to-alls and reduce-scatters into one all-to-all.

    a: f32[R * B, 16] = all_to_all_single(partial_a)
    b: f32[B, 8] = reduce_scatter_tensor(partial_b, "sum")
->
    (both,) = exchange_all(protocol, [cat([partial_a, partial_b], -1)], ...)
    a = both[:, :16]
    b = both[:, 16:].unflatten(0, (R, B)).sum(0)

The table pass then has the lookups write straight into the `cat`, and Inductor fuses the slices with the user's
sums and divisions. Exchanges merge if they share a group and a type and none needs another's result.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.ir.calls import call_of
from jagfuse.ir.diagnostics import Journal, Location
from jagfuse.ir.editor import Editor, erase_unused, replace
from jagfuse.ir.effects import overwritten_by
from jagfuse.ir.exchange import Protocol, exchange_all, merges
from jagfuse.ir.modes import mode_of
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import fake, fake_result, same_sizes
from jagfuse.passes.exchanges.lengths import warn_of_overwritten_lengths
from jagfuse.passes.exchanges.recognize import Exchange, collective, recognize
from jagfuse.passes.exchanges.wrappers import drop_spare_results
from jagfuse.passes.shared.independence import candidates, gather

PASS = "exchanges"


def merge_exchanges(module: fx.GraphModule, journal: Journal) -> None:
    drop_spare_results(module)
    graph = module.graph
    exchanges = {exchange.node: exchange for exchange in candidates(graph, recognize, PASS, journal)}
    if not exchanges:
        return
    warn_of_overwritten_lengths(graph, exchanges, journal)
    keys = {node: (each.group, _kind(each)) for node, each in exchanges.items()}
    # If any merge, all go through the same call: the ranks then agree on their order before the first is sent.
    if not (groups := gather(graph, keys, lambda groups: groups if len(groups) < len(keys) else [])):
        return
    merges.count += 1
    signature = "; ".join(
        f"{len(nodes)} of {_kind(exchanges[nodes[0]])} at lines {sorted({Location.of(node).line for node in nodes})}"
        for nodes in groups
    )
    for nodes in reversed(groups):
        for place in dict.fromkeys(map(Location.of, nodes)) if len(nodes) > 1 else ():
            journal.rewrote(PASS, place, f"{len(nodes)} exchanges became one all-to-all")
        _replace([exchanges[node] for node in nodes], Protocol(exchanges[nodes[0]].group, signature))


def _kind(exchange: Exchange) -> str:
    """What a merged exchange has one of. All its members get a gradient if one does, where eager's might be None."""
    value = fake(exchange.result)
    gradients = " with gradients" if _is_differentiated(exchange.result) else " with unused gradients"
    return f"{value.dtype} on {value.device.type}" + gradients * value.requires_grad


def _is_differentiated(node: fx.Node) -> bool:
    """Whether a gradient can come back to it from outside the graph."""
    seen, pending = {node}, [node]
    while pending:
        for user in pending.pop().users.keys() - seen:
            if user.op == "output" or overwritten_by([user]):
                return True
            learns = call_of(user).steps is None or any(each.requires_grad for each in tensors_in(fake(user)))
            if learns and mode_of(user).grad:
                seen.add(user)
                pending.append(user)
    return False


def _replace(group: Sequence[Exchange], protocol: Protocol) -> None:
    like, tensors = group[0].result, [exchange.sent for exchange in group]
    splits = [exchange.splits or ([fake(exchange.result).shape[0]] * exchange.ranks,) * 2 for exchange in group]
    aligned = len(group) > 1 and all(
        _aligns(*pair, tensors[0], splits[0]) for pair in zip(tensors, splits, strict=True)
    )
    edit = Editor(group[0].node, like)
    edit.learn_earlier_sizes()
    if aligned:
        tensors, splits = [edit.call(torch.cat, tensors, -1)], splits[:1]
    values = tuple(
        fake_result(value, (sum(rows), *value.shape[1:]), value.dtype, fake(like).requires_grad)
        for value, (rows, _) in zip(map(fake, tensors), splits, strict=True)
    )
    received, sent = ([edit.shape(side) for side in sides] for sides in zip(*splits, strict=True))
    results = edit.parts(edit.call(exchange_all, protocol, tensors, received, sent, value=values))
    if aligned:
        whole, widths = results.pop(), [fake(exchange.sent).shape[-1] for exchange in group]
        for start, width in zip(itertools.accumulate(widths, initial=0), widths, strict=False):
            columns = edit.call(torch.narrow, whole, -1, *edit.shape([start, width]))
            results.append(edit.call(torch.clone, columns, memory_format=torch.contiguous_format))
    for exchange, result in zip(group, results, strict=True):
        if exchange.reduction:
            by_rank = edit.call(torch.reshape, result, edit.shape([exchange.ranks, *fake(exchange.result).shape]))
            result = edit.call(torch.sum if exchange.reduction == "sum" else torch.mean, by_rank, 0)
        exchange.result.replace_all_uses_with(result)
        _drop_waits(result)
    erase_unused(node for exchange in group for node in (exchange.node, exchange.result))


def _aligns(tensor: fx.Node, splits: Sequence[list[Any]], other: fx.Node, others: Sequence[list[Any]]) -> bool:
    shape = fake(tensor).shape
    return len(shape) > 1 and same_sizes(shape[:-1], fake(other).shape[:-1]) and all(map(same_sizes, splits, others))


def _drop_waits(result: fx.Node) -> None:
    while waits := [user for user in result.users if collective(user, "wait_tensor")]:
        for wait in waits:
            replace(wait, result)
