"""Replaces the jagged ops of an ATen graph, and the work around them, by launches of row kernels.

This runs on the joint graph, before it is cut into forward and backward. So a backward kernel can compute
items again instead of having them saved, and a forward kernel stores only the per-row results it will need.
"""

import operator
import sys
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from jagfuse.ir.compat.inductor import stable_topological_sort
from jagfuse.ir.compat.operators import OpOverload
from jagfuse.ir.diagnostics import Location, log
from jagfuse.ir.editor import Editor
from jagfuse.ir.editor import replace as replace_node
from jagfuse.ir.jagged import is_ours, ops
from jagfuse.ir.options import Options
from jagfuse.ir.symbols import expression, fake, memory
from jagfuse.kernels import launches, targets
from jagfuse.lowering.fusing.description import describe, tensors_of
from jagfuse.lowering.fusing.gates import remove_gates
from jagfuse.lowering.fusing.host import ask_on_host, is_catchable
from jagfuse.lowering.fusing.inline import RULES
from jagfuse.lowering.fusing.library import launch_library_kernels
from jagfuse.lowering.fusing.recurrences import launch_recurrences
from jagfuse.lowering.fusing.regions import STATEMENTS, Region, is_backward, lengths_of
from jagfuse.lowering.fusing.scatters import set_apart
from jagfuse.lowering.fusing.statements import ProgramBuilder
from jagfuse.lowering.fusing.sums import chain_scatters
from jagfuse.lowering.program import Program
from jagfuse.lowering.scheduling.tiling import Tiling

aten = torch.ops.aten


@dataclass
class _Needs:
    """What one stored node reads, if it had a kernel to itself."""

    program: Program
    in_own_row: set[fx.Node]


def fuse_rows(graph: fx.Graph, options: Options) -> None:
    remove_gates(graph)
    _drop_idle_asserts(graph)
    ask_on_host(graph)
    fusable = (*STATEMENTS, *RULES, ops.recur.default)
    devices = {_device(node) for node in graph.nodes if node.target in fusable and is_ours(node.target)}
    # Beside a GPU, the option speaks of that, and the CPU only answers questions about lengths.
    chosen = {
        device: targets.resolve("auto" if device.type == "cpu" and len(devices) > 1 else options.target, device)
        for device in devices
    }
    if chosen and "aten" not in chosen.values():
        item_counts = {expression(fake(_items_of(node)).shape[0]) for node in graph.nodes if lengths_of(node)}
        _give_checks_a_row(graph)
        chain_scatters(graph)
        launch_recurrences(graph, chosen, options)
        _Fuser(graph, chosen, options).run()
        if "cpp" in chosen.values():
            launch_library_kernels(graph, item_counts)
    for target in (ops.require.default, *launches.CHECKING):
        for node in graph.find_nodes(op="call_function", target=target):
            node.meta["partitioner_tag"] = "must_be_in_backward" if is_backward(node) else "must_be_in_forward"


def _items_of(node: fx.Node) -> Any:
    return node.args[0] if node.target is ops.reduce.default else node


def _device(node: fx.Node) -> torch.device:
    return next(value.device for value in map(fake, [node, *node.all_input_nodes]) if isinstance(value, torch.Tensor))


def _give_checks_a_row(graph: fx.Graph) -> None:
    """A kernel runs over rows, so a condition with no dimensions would be left to Python."""
    for node in graph.find_nodes(op="call_function", target=ops.require.default):
        if not fake(node.args[0]).dim():
            node.update_arg(0, Editor(node).call(aten.unsqueeze.default, node.args[0], 0))


def _drop_idle_asserts(graph: fx.Graph) -> None:
    """An assert that a number of items is not negative would be the only reason to count them."""
    totals = {expression(fake(node)) for node in graph.find_nodes(op="call_function", target=ops.total.default)}
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        claim: Any = node.args[0]
        is_about_sign = isinstance(claim, fx.Node) and claim.target is operator.ge and claim.args[1] == 0
        if is_about_sign and expression(fake(claim.args[0])) in totals:
            graph.erase_node(node)


class _Fuser:
    def __init__(self, graph: fx.Graph, chosen: dict[torch.device, Any], options: Options) -> None:
        self._graph, self._targets, self._options = graph, chosen, options
        self._add_starts()
        _merge_equal_integers(graph)
        starts = graph.find_nodes(op="call_function", target=ops.starts.default)
        self._starts = {node.all_input_nodes[0]: node for node in reversed(starts)}
        self._telescope_starts()
        self._reads: dict[fx.Node, set[fx.Node]] = {}
        self._signals: list[fx.Node] = []
        """An empty result of each kernel that holds a catchable check."""
        self._region = Region(graph)
        self._at_end = self._find_sizes()
        self._apart = set_apart(graph, self._region, self._alone_on_cpu)

    def run(self) -> None:
        for node in self._graph.find_nodes(op="call_function", target=aten.sym_size.int):
            if node.args[0] in self._region.layouts:
                node.replace_all_uses_with(self._size(expression(fake(node))))
        needs = self._find_needs()
        groups = self._group(needs)
        group_of = {node: key for key, members in groups.items() for node in members}
        # A node that is only read inside its own kernel is never stored.
        stored = {
            source
            for node, sources in self._reads.items()
            for source in sources
            if source in needs and group_of[source] != group_of.get(node)
        }
        stored |= {node for node in needs if node.target is ops.require.default}
        results: dict[fx.Node, fx.Node] = {}
        waiting = self._before_checks({node: groups[key] for node, key in group_of.items()})
        for members in sorted(groups.values(), key=lambda members: members[0] not in waiting):
            results |= self._launch(members, [node for node in members if node in stored], members[0] in waiting)
        for node, result in results.items():
            node.replace_all_uses_with(result)
        self._expand_leftovers()
        stable_topological_sort(self._graph)
        self._graph.eliminate_dead_code()

    def _add_starts(self) -> None:
        turned = (node.args[4] for node in self._graph.find_nodes(op="call_function", target=ops.transposed.default))
        for lengths in dict.fromkeys([*filter(None, map(lengths_of, self._graph.nodes)), *turned]):
            Editor.after(lengths).call(ops.starts.default, lengths)

    def _telescope_starts(self) -> None:
        """Where lengths are the differences of offsets, their sums are those offsets again, and need no scan."""
        for node in self._graph.find_nodes(op="call_function", target=ops.starts.default):
            lengths = node.all_input_nodes[0]
            if (offsets := _offsets_behind(lengths)) is not None:
                edit = Editor(node)
                starts = edit.call(aten.sub.Tensor, lengths.args[1], edit.call(aten.slice.Tensor, offsets, 0, 0, 1))
                node.replace_all_uses_with(starts)
                if self._starts[lengths] is node:
                    self._starts[lengths] = starts

    def _find_sizes(self) -> Editor:
        """Each symbol comes from where it first appears. Gradients do not count: forward cannot see them."""
        edit = Editor(self._graph.output_node())
        for node in self._graph.nodes:
            if not node.name.startswith("tangent"):
                edit.sizes.learn(node, formulas=node.op == "placeholder")
        return edit

    def _size(self, expr: Any) -> Any:
        """The node for a size, placed as early as it can be, since any kernel may come to need it."""
        known, result = len(self._at_end.created), self._at_end.sizes.node(expr)
        for node in self._at_end.created[known:]:
            if (place := Editor.after(max(node.all_input_nodes)).place) is not node:
                place.prepend(node)
        return result

    def _builder(self, node: fx.Node, members: list[fx.Node]) -> ProgramBuilder:
        return ProgramBuilder(self._region, self._starts, self._targets[_device(node)] == "cpp", members)

    def _alone_on_cpu(self, node: fx.Node) -> Program | None:
        return self._builder(node, []).build([node]) if self._targets[_device(node)] == "cpp" else None

    def _find_needs(self) -> dict[fx.Node, _Needs]:
        """Works back from the outputs, since what a kernel inlines is never made."""
        needs: dict[fx.Node, _Needs] = {}
        pending = [node for node in self._graph.nodes if node.op == "output" or node.is_impure()]
        while pending:
            if (node := pending.pop()) in self._reads:
                continue
            sources = set(node.all_input_nodes)
            if self._region.is_stored(node):
                builder = self._builder(node, [])
                program = builder.build([node])
                loads: set[Any] = {buffer.key for buffer in program.inputs}
                sources = loads | {self._size(size.attr) for size in program.sizes}
                needs[node] = _Needs(program, loads - builder.read_across_rows)
            self._reads[node] = sources
            pending += sorted(sources)
        return needs

    def _group(self, needs: dict[fx.Node, _Needs]) -> dict[Hashable, list[fx.Node]]:
        """Nodes share a kernel when they have the same rows, and as many kernels must finish before each."""
        stages: dict[fx.Node, int] = defaultdict(int)
        groups: dict[Hashable, list[fx.Node]] = defaultdict(list)
        early = _early_checks(needs)
        for node in self._graph.nodes:
            for source in self._reads.get(node, ()):
                if is_backward(source) or not is_backward(node):
                    waits = source in needs and not (node in needs and source in needs[node].in_own_row)
                    stages[node] = max(stages[node], stages[source] + waits)
            if node in needs:
                row = needs[node].program.row
                company = "checks" if node in early else node in self._apart
                groups[is_backward(node), stages[node], row, _device(node), company].append(node)
        return groups

    def _before_checks(self, kernel_of: dict[fx.Node, list[fx.Node]]) -> set[fx.Node]:
        """The nodes that run before every catchable check has passed.

        A device assert ends the CUDA context. Until then it might be the mere consequence of an error that eager
        lets the caller catch, so those kernels report to the host. The others are made to come after the checks.
        """
        found, pending = set(), list(filter(is_catchable, kernel_of))
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [*self._reads.get(node, ()), *kernel_of.get(node, ())]
        return found

    def _launch(self, members: list[fx.Node], stored: list[fx.Node], precedes_checks: bool) -> dict[fx.Node, fx.Node]:
        last, device, waits = members[-1], _device(members[-1]), precedes_checks or self._options.check
        signals = any(map(is_catchable, members)) and any(each.type != "cpu" for each in self._targets)
        program = self._builder(last, members).build(stored, signals)
        kernel = describe(program, self._targets[device], device, waits)
        lines = [list(line) for line in sorted({Location.of(node) for node in members})]
        twin = self._on_cuda(members, stored, waits) if kernel.target == "cpp" else ""
        kernel = replace(kernel, lines=lines, on_cuda=twin)
        tensors = tensors_of(program.inputs)
        if program.failures and not kernel.failures and not is_backward(last):
            tensors += self._signals
        sizes = [self._size(size.attr) for size in program.sizes]
        op = launches.operator_for(kernel, bool(program.requirements))
        edit = Editor.after(last)
        if not (tensors or program.outputs):  # Inductor tells the device of a call from its tensors.
            tensors = [edit.call(aten.empty.memory_format, [0], device=device)]
        launch = edit.call(op, launches.prepare(kernel), tensors, sizes)
        outputs, results = [node for node in stored if node.target is not ops.require.default], {}
        for place, node in enumerate(outputs):
            results[self._region.returned_as(node)] = edit.move(edit.place, node).call(operator.getitem, launch, place)
        if signals and not is_backward(last):
            self._signals.append(edit.move(edit.place, last).call(operator.getitem, launch, len(outputs)))
        for node in set(stored) - set(outputs):
            self._graph.erase_node(node)
        return results

    def _on_cuda(self, members: list[fx.Node], stored: list[fx.Node], waits: bool) -> str:
        """The same work as a Triton kernel, for a report to show where there is no GPU."""
        try:
            program = ProgramBuilder(self._region, self._starts, False, members).build(stored)
            return describe(program, "triton", torch.device("cuda"), waits, tuned=False).description()
        except Exception:  # This must never stop a compile for the CPU.
            log.debug("a kernel could not be rendered for CUDA", exc_info=True)
            return ""

    def _expand_leftovers(self) -> None:
        """These have no kernel of their own, and Inductor does better with them than their references do."""
        starts: dict[Hashable, fx.Node] = {}
        for node in list(self._graph.nodes):
            if node.target is ops.rows.default:
                node.replace_all_uses_with(Editor(node).call(aten.clone.default, *node.args))
            elif node.target is ops.starts.default and node.users:
                if (key := (_origin(node.all_input_nodes[0]), fake(node).dtype, is_backward(node))) not in starts:
                    starts[key] = _summed_before(node.all_input_nodes[0], Editor(node))
                node.replace_all_uses_with(starts[key])


def _summed_before(lengths: fx.Node, edit: Editor) -> fx.Node:
    if lengths.target is not aten.full.default:
        return edit.call(aten.sub.Tensor, edit.call(aten.cumsum.default, lengths, 0), lengths)
    # Inductor's own short cut for this running sum fails on a symbolic length.
    options = {"dtype": fake(lengths).dtype, "device": fake(lengths).device, "requires_grad": False}
    rows = edit.call(torch.ops.prims.iota.default, *lengths.args[0], start=0, step=1, **options)  # type: ignore[misc]
    return edit.call(aten.mul.Tensor, rows, lengths)


def _early_checks(needs: dict[fx.Node, _Needs]) -> set[fx.Node]:
    """The checks that the host would otherwise wait for while a GPU works through pairs or products."""
    on_gpu = [node for node in needs if _device(node).type == "cuda"]
    tiled = {node for node in on_gpu if Tiling(needs[node].program).is_needed}
    return set(filter(is_catchable, on_gpu)) - tiled if tiled else set()


def _origin(node: fx.Node) -> fx.Node:
    """The first tensor that holds the elements of `node`, in their order."""
    while node.target in (ops.rows.default, aten.clone.default, aten.unsqueeze.default, aten.squeeze.dims):
        node = node.all_input_nodes[0]
    return node


def _offsets_behind(lengths: fx.Node) -> Any:
    """`offsets`, if `lengths` is `rows(offsets[1:]) - rows(offsets[:-1])`."""
    sides: Any = lengths.args if lengths.target is aten.sub.Tensor and not lengths.kwargs else ()
    cuts = [side.args[0] for side in sides if getattr(side, "target", None) is ops.rows.default]
    if len(cuts) != 2 or any(cut.target is not aten.slice.Tensor for cut in cuts):
        return None
    (offsets, *later), (other, *earlier) = (cut.args for cut in cuts)
    is_shifted = later == [0, 1, sys.maxsize] and earlier == [0, 0, -1]
    return offsets if offsets is other and is_shifted else None


def _merge_equal_integers(graph: fx.Graph) -> None:
    """Rows are known to match when their `lengths` are the same node."""
    known: dict[Hashable, fx.Node] = {}
    returned = {memory(fake(node)) for node in graph.output_node().all_input_nodes}
    for node in list(graph.nodes):
        value = fake(node)
        if isinstance(node.target, OpOverload) and isinstance(value, torch.Tensor):
            fixed = not node.is_impure() and "empty" not in node.target.__name__
            if fixed and value.dtype in (torch.int32, torch.int64) and "unbacked_bindings" not in node.meta:
                first = known.setdefault((node.target, repr(node.args), repr(node.kwargs), is_backward(node)), node)
                if first is not node and (node.target.is_view or memory(value) not in returned):
                    replace_node(node, first)
