"""Spells jagfuse's operators in ATen, for a program that must run where jagfuse is not installed."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import fx

from jagfuse.ir.compat.graphs import retarget
from jagfuse.ir.jagged import is_ours
from jagfuse.lowering.portable import jagged, recurrence, tables


def spell_in_aten(module: fx.GraphModule, only: Collection[str] | None = None) -> None:
    """Makes the calls of those operators calls of plain functions, which a trace goes into. `only` has their names."""
    for part in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in part.graph.nodes:
            if is_ours(node.target) and (only is None or _name(node.target) in only):
                retarget(node, "call_function", _callable_from_a_graph(_spelling(node.target)))
        part.recompile()


def _spelling(target: Any) -> Callable[..., Any]:
    return _SPELLINGS[_name(target)] if is_ours(target) else target


def _name(operator: Any) -> str:
    return str(operator).split(".")[1]


def _callable_from_a_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX spells a call's target by its module and name, which a lambda or a partial does not have."""

    def spelled(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return spelled


_SPELLINGS = jagged.SPELLINGS | tables.SPELLINGS | {"recur": functools.partial(recurrence.recur, _spelling)}
