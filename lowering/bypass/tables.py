"""Keeps grouped lookups and merged exchanges out of Inductor, between the compiled parts of a graph.

Inductor's wrapper is slow for an op with hundreds of tensors, and AOTAutograd would have to know at compile time
whether a gradient is sparse. Cutting the graph acts like a graph break that needs no guards.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.ir.effects import REPLAYABLE_SWITCHES, name_of
from jagfuse.ir.exchange import exchange_all, lookup_shards
from jagfuse.ir.options import Options
from jagfuse.ir.symbols import fake
from jagfuse.ir.tables import Plan, lookup_tables
from jagfuse.kernels.tables.lookup import GroupedLookup
from jagfuse.lowering.bypass.parts import CompileRest, Parts

_CALLS = (lookup_tables, lookup_shards, exchange_all)


def compile_around_tables(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, compile_rest: CompileRest
) -> Callable[..., Any]:
    nodes = list(module.graph.nodes)
    if not any(node.target in _CALLS for node in nodes):
        return compile_rest(module, example_inputs)

    parts = Parts(module, example_inputs, compile_rest)
    switches = _switches_around_calls(nodes)
    with _replaying() as replay:
        for node in nodes:
            if node.target in _CALLS:
                parts.keep(node, *_bind(node, options))
            elif node in switches:
                parts.keep(node)
                replay(node)
            elif node.op == "output" or (node.target is operator.getitem and _is_call(node.args[0])):
                parts.keep(node)
            elif node.op != "placeholder":
                parts.add(node)
    return parts.finish()


def _is_call(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in _CALLS


def _bind(node: fx.Node, options: Options) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """What runs a call, and the arguments that are not settled at compile time."""
    first: Any = node.args[0]
    device = fake(node)[0].device
    if node.target is lookup_tables:
        return GroupedLookup(Plan.of(first), options, device).run, node.args[1:]
    # Imported late: a model that is not distributed loads no code that uses torch.distributed.
    if node.target is lookup_shards:
        from jagfuse.kernels.distributed.lookup import ShardedLookup

        return ShardedLookup(Plan.of(first), node.args[1], options, device).run, node.args[2:]  # type: ignore[arg-type]
    from jagfuse.kernels.distributed.exchange import MergedExchange

    return MergedExchange(first).run, node.args[1:]


def _switches_around_calls(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """If any call lies inside `no_grad`, autocast or inference mode, all changes of mode stay outside the parts."""
    switches = [node for node in nodes if name_of(node) in REPLAYABLE_SWITCHES]
    depth, grad = 0, torch.is_grad_enabled()
    for node in nodes:
        if node.target in _CALLS and (depth or grad != torch.is_grad_enabled()):
            return set(switches)
        if (name := name_of(node)) == "_set_grad_enabled":
            grad = bool(node.args[0])
        elif name in REPLAYABLE_SWITCHES:
            depth += 1 if name.startswith("_enter") else -1
    return set()


@contextlib.contextmanager
def _replaying() -> Iterator[Callable[[fx.Node], None]]:
    """Makes changes of mode for real, so that each part is compiled in the mode that it will run in."""
    entered: dict[fx.Node, Any] = {}

    def replay(node: Any) -> None:
        result = node.target(*fx.node.map_arg(node.args, entered.pop))
        if name_of(node).startswith("_enter"):
            entered[node] = result

    with torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield replay
        finally:
            for context in reversed(entered.values()):
                context.__exit__(None, None, None)
