"""Gives no gradient, and not one of zeros, to an item of a packed list that no result is computed from.

An optimizer skips a tensor whose gradient is None. So the paths from a packed tensor to the results are followed.
If they take in every item, all is well. If they lead through branches, each arm marks its item as reached, and the
others get None. If they take in items in any other way, the list is not packed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from jagfuse.capture.entry.unreached import Flags
from jagfuse.capture.tracing.audit import flags
from jagfuse.capture.tracing.audit.dependence import ALWAYS, Dependence, Unknown
from jagfuse.capture.tracing.audit.trace import Scopes, Trace, write_targets
from jagfuse.capture.tracing.sites import Site
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.editor import Editor
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import fake


@dataclass(frozen=True)
class _Packed:
    site: Site
    tensor: Tensor
    marks: fx.Node
    """An alias of the input that says which items are reached. It comes in all true."""


class _Path(NamedTuple):
    """A way back from a result, as far as `node`."""

    node: fx.Node
    needs: Scopes = ()
    """The scopes, of the body that `node` is in, that a row must enter though it need not."""
    is_partial: bool = False
    """Whether it leaves out items in some way that `needs` does not say."""
    index: Any = None
    """If `node` is a packed tensor and the path `needs` a branch: the item that the path takes."""


class Reach:
    def __init__(self) -> None:
        self._packed: list[_Packed] = []
        self._picks: dict[int, Tensor] = {}
        self._alive: list[Tensor] = []
        self.flags: Flags | None = None
        """The results that the graph has gained, which say whether its inputs are reached."""

    def note_packed(self, site: Site, tensor: Tensor, marks: fx.Node) -> None:
        self._packed.append(_Packed(site, tensor, marks))

    def note_pick(self, tensor: Tensor, whole: Tensor) -> None:
        """`tensor` is one or some of the items of the list `whole`, and in eager owes nothing to the others."""
        self._picks[id(tensor)] = whole
        self._alive.append(tensor)

    def mark(self, trace: Trace) -> Site | None:
        """Makes the graph mark the items that it reaches. Gives a list for which it cannot."""
        if not self._packed:
            return None
        if any(call.graph is not trace.graph for call in trace.loops.values()):
            return self._packed[0].site
        paths = list(_Walk(trace, self._picks).paths())
        for packed in self._packed:
            ends = [path for path in paths if fake(path.node) is packed.tensor]
            if ends and all(path.needs or path.is_partial for path in ends):
                if any(path.is_partial for path in ends):
                    return packed.site
                for arm, index in dict.fromkeys((path.needs[-1], path.index) for path in ends):
                    _mark_in(arm, index, packed.marks, trace)
        return None

    def flag(self, module: fx.GraphModule) -> fx.Node | None:
        """Makes the graph say which other inputs it reaches. Gives a node that hides whether it reaches one."""
        for part in module.modules():
            if not isinstance(part, fx.GraphModule) or not any("body" in node.meta for node in part.graph.nodes):
                continue
            trace, packed = Trace(part), {id(each.tensor) for each in self._packed}
            results = (dependence := Dependence(trace, self._picks)).of_each_result()
            inputs = {
                node: terms
                for node, terms in dependence.of_all(results).items()
                if terms != ALWAYS and id(fake(node)) not in packed
            }
            if causes := [term.cause for terms in inputs.values() for term in terms if isinstance(term, Unknown)]:
                return min(causes, key=trace.nodes.index)
            if part is module:
                self.flags = flags.return_flags(trace, inputs, results)
            else:
                flags.require_flags(trace, inputs)
            part.recompile()
        return None


def _may_learn(node: fx.Node) -> bool:
    return any(each.requires_grad for each in tensors_in(fake(node)))


class _Walk:
    def __init__(self, trace: Trace, picks: dict[int, Tensor]) -> None:
        self._trace, self._picks = trace, picks

    def paths(self) -> Iterator[_Path]:
        """Every write counts as a result, so no path that autograd has is missed."""
        writes = [node for node in self._trace.nodes if write_targets(node)]
        pending, seen = [_Path(node) for node in (self._trace.output, *writes)], set()
        while pending:
            if (path := pending.pop()) not in seen:
                seen.add(path)
                yield path
                sources = self._trace.tensor_inputs(path.node)
                pending += [each for source in sources if _may_learn(source) for each in self._to(path, source)]
            pending = pending or self._to_earlier_steps(seen)

    def _to_earlier_steps(self, seen: set[_Path]) -> list[_Path]:
        """A variable that is read may have been left by the step before, and so have gained a history."""
        reached, in_every_row = {each.node for each in seen}, {each.node for each in seen if not each.needs}
        outs: Any = [node for node in self._trace.nodes if node.target is row_loop.carry_out and node not in reached]
        read = (out for out in outs if out.args[1] in reached or not _may_learn(out.args[1]))
        return [_Path(out, is_partial=True) for out in read if out.args[2] not in in_every_row]

    def _to(self, path: _Path, source: fx.Node) -> Iterator[_Path]:
        node, needs, is_partial, _ = path
        for scope in self._entered(node, source):
            wanted = tuple(each for each in self._trace.scopes.get(scope, ()) if not self._trace.always_runs(each))
            shorter, longer = sorted((needs, wanted), key=len)
            step = _Path(source, longer, is_partial or longer[: len(shorter)] != shorter or _keeps_one_row(node))
            if id(fake(node)) in self._picks and source is self._trace.source(node.all_input_nodes[0]):
                yield self._through_pick(node, step)
            else:
                yield step if source.graph is node.graph else step._replace(needs=())

    def _entered(self, node: fx.Node, source: fx.Node) -> list[Any]:
        """A node whose scopes a row must be in for `source` to reach `node`, for each way that it can."""
        if node.target is row_loop.either:
            arms = [(node.args[0], node.args[1]), (node.args[2], node.args[3])]
            return [arm for arm, value in arms if isinstance(value, fx.Node) and self._trace.source(value) is source]
        if node.target in (row_loop.collect, row_loop.concatenate):
            return [node.args[1]]
        return [node.args[0] if node.target is row_loop.carry_out else node]

    def _through_pick(self, pick: fx.Node, step: _Path) -> _Path:
        loop, index = self._trace.loop_over_all(pick)
        inner = tuple(each for each in step.needs if loop is not None and each > loop)
        outer = tuple(each for each in step.needs if loop is not None and each < loop)
        is_outside = step.node.graph is not pick.graph
        if inner and is_outside and step.node.op == "placeholder":
            first, *rest = self._trace.scopes[inner[-1]]
            if first is loop and all(each.target is row_loop.when for each in rest):
                return step._replace(index=index)
        is_partial = step.is_partial or loop is None or bool(inner or (outer and is_outside))
        return _Path(step.node, () if is_outside else outer, is_partial)


def _keeps_one_row(node: Any) -> bool:
    return Trace.is_replaced(node.args[1]) if node.target is row_loop.carry_out else node.target is row_loop.last


def _mark_in(arm: fx.Node, index: fx.Node, marks: fx.Node, trace: Trace) -> None:
    body, tensor = arm.graph, marks.all_input_nodes[0]
    marks.target = torch.ops.aten.zero_.default
    torch.autograd.graph.increment_version(fake(tensor))
    operand = trace.operand(body, tensor)
    end = next(user for user in arm.users if user.target is row_loop.close)
    Editor(end).call(body_ops.assign, operand, index, True, value=None)
    trace.loops[body].meta["body"].recompile()
