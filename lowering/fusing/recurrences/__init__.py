"""Replaces each `jagfuse.recur` by the launch of a kernel whose rows take their steps in order.

The code of a step is traced, in backward with its gradient, and then inlined as a row kernel's is. A step with an
operator that no kernel computes keeps the reference, which takes one step of all sequences at a time.
"""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from jagfuse.ir.diagnostics import Declined, Location, log
from jagfuse.ir.editor import Editor, erase_unused
from jagfuse.ir.jagged import ops
from jagfuse.ir.options import Options
from jagfuse.ir.symbols import fake, is_one
from jagfuse.kernels import launches
from jagfuse.lowering.fusing.description import describe, tensors_of
from jagfuse.lowering.fusing.host import is_catchable
from jagfuse.lowering.fusing.recurrences.builder import NoKernel, StepBuilder
from jagfuse.lowering.fusing.recurrences.tracing import TracedStep
from jagfuse.lowering.fusing.regions import Region, is_backward

aten = torch.ops.aten

# The reference takes about as long for one round of steps as eager does for this many of them.
STEPS_AT_ONCE = 8


def launch_recurrences(graph: fx.Graph, targets: Mapping[torch.device, str], options: Options) -> None:
    # On a GPU, a bad index may be the mere consequence of an error that the caller can catch.
    waits = options.check or any(map(is_catchable, graph.nodes))
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=ops.recur.default):
        edit, lengths = Editor(node), fake(node.args[1])
        for earlier in graph.nodes:
            if earlier < node and not earlier.name.startswith("tangent"):
                edit.sizes.learn(earlier, formulas=earlier.op == "placeholder")
        try:
            _launch(node, edit, targets[lengths.device], lengths.device, waits)
        except NoKernel as missing:
            _keep_reference(node, edit, str(missing))
        graph.eliminate_dead_code()


def _keep_reference(node: Any, edit: Editor, cause: str) -> None:
    lengths, total = node.args[1], node.args[-1][0]
    if is_one(fake(lengths).shape[0]) or torch.compiler.is_exporting():  # The reference is Python.
        (declined := Declined(f"each step needs the last, and {cause}")).where = Location.of(node)
        raise declined
    log.info("the steps of the loop at %s run on plain operators, since %s", Location.of(node), cause)
    if not is_backward(node):
        pays = edit.call(aten.le.Scalar, edit.call(aten.mul.Tensor, lengths, STEPS_AT_ONCE), total)
        edit.call(ops.require.default, pays, "AssumptionFailed", f"too few rows step together, and {cause}")


def _launch(node: fx.Node, edit: Editor, target: str, device: torch.device, waits: bool) -> None:
    step, region = TracedStep(node), Region(node.graph)
    program = StepBuilder(step, region, edit, target).program()
    kernel = replace(describe(program, target, device, waits), lines=[list(Location.of(node))])
    if target == "cpp":
        twin = StepBuilder(step, region, edit, "triton").program()
        kernel = replace(
            kernel, on_cuda=describe(twin, "triton", torch.device("cuda"), waits, tuned=False).description()
        )
    sizes = [edit.sizes.node(step.outside(size.attr)) for size in program.sizes]
    launch = edit.call(
        launches.operator_for(kernel, False), launches.prepare(kernel), tensors_of(program.inputs), sizes
    )
    for user in list(node.users):
        user.replace_all_uses_with(edit.call(operator.getitem, launch, user.args[1]))
    erase_unused([node, *node.users])
