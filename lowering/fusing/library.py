"""Replaces two operators on the CPU by launches of hand-written kernels. A GPU is best served by torch's own."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.ir.compat.operators import operator_behind
from jagfuse.ir.diagnostics import Location
from jagfuse.ir.editor import Editor, replace
from jagfuse.ir.groups import group
from jagfuse.ir.symbols import expression, fake
from jagfuse.kernels import cpp, launches
from jagfuse.kernels.row_kernel import Result, RowKernel

aten = torch.ops.aten

# The sides of a weight that stays in the second cache, and that fills the registers.
MIN_SIDE, MAX_WEIGHT_ELEMENTS = 8, 2**16


def launch_library_kernels(graph: fx.Graph, item_counts: Collection[Any]) -> None:
    """`item_counts` are the sizes that count the items of a batch."""
    for node in graph.find_nodes(op="call_function", target=operator_behind(group)):
        if fake(node)[0].is_cpu:
            replace(node, _launch(node, "group", fake(node)))
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        if _is_tall(node, item_counts) and fake(node).dtype in cpp.slow_product_dtypes():
            launch = _launch(node, "tall_product", [fake(node)])
            replace(node, Editor(node).call(operator.getitem, launch, 0))


def _is_tall(product: fx.Node, item_counts: Collection[Any]) -> bool:
    result, depth = fake(product), fake(product.args[0]).shape[1]
    rows, columns, depth = map(expression, (*result.shape, depth))
    weights = [(other, columns) for long, other in ((rows, depth), (depth, rows)) if long in item_counts]
    sides = [(int(height), int(width)) for height, width in weights if height.is_Integer and width.is_Integer]
    is_small = any(min(each) >= MIN_SIDE and each[0] * each[1] <= MAX_WEIGHT_ELEMENTS for each in sides)
    return is_small and result.is_cpu


def _launch(node: fx.Node, name: str, results: Sequence[torch.Tensor]) -> fx.Node:
    """The kernel is given the tensors of `node`. The sizes only tell its fake what to return."""
    edit, tensors = Editor(node), [each for each in node.args if isinstance(each, fx.Node)]
    for tensor in tensors:
        edit.sizes.learn(tensor, formulas=True)
    sizes = list(dict.fromkeys(expression(size) for each in results for size in each.shape))
    names = {size: f"size{place}" for place, size in enumerate(sizes)}
    kernel = RowKernel(
        name=name,
        target="cpp",
        device="cpu",
        source=f'#include "{name}.h"\n',
        parameters=dict.fromkeys(names.values()),
        unit_dims=[],
        results=[
            Result(str(each.dtype).removeprefix("torch."), [names[expression(size)] for size in each.shape], None, None)
            for each in results
        ],
        rows=0,
        failures=[],
        lines=[list(Location.of(node))],
    )
    operator = launches.operator_for(kernel, False)
    return edit.call(operator, launches.prepare(kernel), tensors, [edit.sizes.node(size) for size in sizes])
