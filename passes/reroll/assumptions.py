"""Decides, while compiling, the run-time checks that depend on no data.

The bounds of an unrolled loop are often constants. A check on those would fail on every call, or on none.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from jagfuse.ir.compat.dispatch import without_modes
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.errors import CheckFailed
from jagfuse.ir.jagged import ops


def constant_checks(nodes: Collection[fx.Node]) -> list[fx.Node]:
    """Runs and gives the checks that `nodes`, which must be safe to run, compute from no other node.

    Raises `Declined` if one fails.
    """
    constant: set[fx.Node] = set()
    for node in sorted(nodes):
        if constant.issuperset(node.all_input_nodes):
            constant.add(node)
    checks = [node for node in constant if node.target is ops.require.default]
    needed = set(checks)
    for node in sorted(constant, reverse=True):
        if not needed.isdisjoint(node.users):
            needed.add(node)

    values: dict[fx.Node, Any] = {}

    def on_host(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return values[argument]
        return torch.device("cpu") if isinstance(argument, torch.device) else argument

    try:
        with without_modes():
            for node in sorted(needed):
                args, kwargs = map_aggregate((node.args, node.kwargs), on_host)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    except CheckFailed as failure:
        raise Declined(str(failure)) from None
    return checks
