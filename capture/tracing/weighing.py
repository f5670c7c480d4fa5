"""Weighs the copies that batching needs against the calls that it saves.

A list argument is copied to be packed. An argument that a loop writes is copied twice: to be restored if a check fails,
and to be written back. Where rows are large and a loop does little with them, eager is faster.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, fx, sym_max
from torch.fx.experimental.symbolic_shapes import guard_or_false

from jagfuse.capture.tracing.audit.trace import Scopes, Trace, write_targets
from jagfuse.capture.tracing.sites import Site
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.row_loop import is_data_dependent
from jagfuse.ir.symbols import fake, memory

# On a CPU, one eager call costs about as much as to copy this many bytes: 2 microseconds, at 8 GB a second.
BYTES_PER_CALL = 16384
# What a loop is taken to run for, if that depends on data.
USUAL_LENGTH = 16
# Batched code costs about as much to enter as eager takes for this many rows.
FEW_ROWS = 8
# Smaller copies take some ten microseconds, and are not weighed.
MIN_BYTES = 2**17
# To fuse this many operators on a list's items saves as much as it costs to pack them.
FUSED_TO_PAY = 3


def loses_to_eager(trace: Trace, packed: Iterable[Tensor], lists: set[Site]) -> tuple[set[Site], Declined] | None:
    """The loops or the `lists` to leave. It guards, so that a graph compiled for small rows takes no large ones."""
    calls = [node for node in trace.nodes if node.graph in trace.loops and _is_a_call(node)]
    by_scope = Counter(trace.scopes[node] for node in calls).items()
    saved = BYTES_PER_CALL * sum(count * sym_max(_runs(scopes, trace) - FEW_ROWS, 0) for scopes, count in by_scope)
    inputs = {memory(each): each for each in tensors_in([*map(fake, trace.graph.find_nodes(op="placeholder"))])}
    writes = {(memory(trace.value(each)), node.graph) for node in calls for each in write_targets(node)}
    writes = {(key, body) for key, body in writes if key in inputs}
    if _outweighs(2 * _bytes(inputs[key] for key in dict(writes)), saved):
        sites = {origin.site for _, body in writes for origin in trace.loops[body].meta["origins"]}
        return sites, Declined("the loop writes a large argument, and to copy that would cost more than batching saves")
    if sum(map(_computes_ragged_items, calls)) < FUSED_TO_PAY and _outweighs(_bytes(packed), saved):
        return lists, Declined("the list has few or large items, and to pack them would cost more than batching saves")
    return None


def _outweighs(copied: Any, saved: Any) -> bool:
    return guard_or_false(copied > saved + MIN_BYTES)


def _bytes(tensors: Iterable[Tensor]) -> Any:
    return sum(each.numel() * each.itemsize for each in tensors if each.is_cpu)


def _is_a_call(node: fx.Node) -> bool:
    is_marker = getattr(node.target, "__module__", None) == row_loop.__name__
    makes_a_tensor = isinstance(fake(node), Tensor) and node.op != "placeholder" and not is_marker
    return makes_a_tensor or node.target in (body_ops.assign, body_ops.item)


def _runs(scopes: Scopes, trace: Trace) -> Any:
    counts = [trace.value(scope.args[0]) for scope in scopes if scope.target is row_loop.each]
    return math.prod(USUAL_LENGTH if is_data_dependent(count) else count for count in counts)


def _computes_ragged_items(node: fx.Node) -> bool:
    """Whether it reads a ragged tensor, and gives no view of it."""
    sources = [each for each in map(fake, node.all_input_nodes) if isinstance(each, Tensor)]
    is_view = memory(fake(node)) in map(memory, sources)
    return not is_view and any(is_data_dependent(each.numel()) for each in sources)
