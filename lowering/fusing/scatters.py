"""Takes the scatters that may collide out of a CPU's kernels, which they would hold to one thread.

Such a scatter gets a kernel of its own, in which every thread walks all the rows and writes the places that it owns.
So that no thread repeats much, the reductions behind its values are stored by the kernel before.
"""

import math
from collections.abc import Callable

from torch import fx

from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake, is_one
from jagfuse.lowering.fusing import inline
from jagfuse.lowering.fusing.regions import Region, is_backward
from jagfuse.lowering.program import Program
from jagfuse.lowering.scheduling.plan import Plan


def set_apart(graph: fx.Graph, region: Region, program_of: Callable[[fx.Node], Program | None]) -> set[fx.Node]:
    """The scatters that are to run apart. Those of pairs stay, since nothing is stored for a pair."""
    apart = set()
    for node in graph.find_nodes(op="call_function", target=ops.put.default):
        program = program_of(node) if region.is_stored(node) else None
        if program and Plan(program).colliding and not any(expr.partner for expr in program.exprs):
            apart.add(node)
            worth = _worth_storing(node.args[2], region)
            region.anchors |= {each for each in worth if _is_narrow(each) or is_backward(each) == is_backward(node)}
    return apart


def _worth_storing(values: fx.Node, region: Region) -> set[fx.Node]:
    """The last nodes on the way to `values` that are reductions, or single numbers that come of one."""
    reduces: dict[fx.Node, bool] = {}
    for node in region.layouts:
        is_reduction = node.target in inline.DENSE_REDUCTIONS or node.target is ops.reduce.default
        reduces[node] = is_reduction or any(reduces.get(each, False) for each in node.all_input_nodes)
    found, seen, pending = set(), set(), [values]
    while pending:
        if (node := pending.pop()) in seen or not reduces.get(node) or node in region.anchors:
            continue
        seen.add(node)
        if region.is_stored(node) and (_is_narrow(node) or node.target in inline.DENSE_REDUCTIONS):
            found.add(node)
        else:
            pending += node.all_input_nodes
    return found


def _is_narrow(node: fx.Node) -> bool:
    """One number for each item is cheap to keep, even from forward to backward."""
    return is_one(math.prod(fake(node).shape[1:])) and node.target is not ops.broadcast.default
