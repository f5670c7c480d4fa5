"""Keeps the passes away from the nodes of a `jagfuse.as_written()` region."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from jagfuse.ir.compat.graphs import retarget
from jagfuse.ir.diagnostics import AS_WRITTEN
from jagfuse.ir.modes import is_switch
from jagfuse.ir.symbols import fake
from jagfuse.passes.shared.nodes import is_scalar
from jagfuse.passes.shared.numbers import is_assert


@contextlib.contextmanager
def hidden(graph: fx.Graph) -> Iterator[None]:
    """In the block, each node of such a region calls a function of its own that no pass knows."""
    calls = {node: (node.op, node.target) for node in graph.nodes if _must_hide(node)}
    for node in calls:
        retarget(node, "call_function", _unknown())
    try:
        yield
    finally:
        for node in set(graph.nodes).intersection(calls):
            retarget(node, *calls[node])


def _must_hide(node: fx.Node) -> bool:
    if not node.op.startswith("call_") or AS_WRITTEN not in (node.meta.get("custom") or ()):
        return False
    # A sharded table has no meaning until a pass has given it one.
    is_ours = (getattr(node.target, "__module__", None) or "").startswith("jagfuse")
    return not (is_ours or is_switch(node) or is_assert(node) or (is_scalar(node) and fake(node) is not None))


def _unknown() -> Callable[..., Any]:
    def as_written(*args: Any, **kwargs: Any) -> Any:
        raise AssertionError("a pass copied a node of an as_written region")

    as_written.__module__ = "region"
    return as_written
