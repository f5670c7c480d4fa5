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
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from jagfuse.capture.audit.trace import Trace, ancestors, is_write
from jagfuse.capture.sites import Site
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.symbols import fake, same

Scopes = tuple[fx.Node, ...]
"""The markers that open loops and branches within one another, outermost first."""


@dataclass(frozen=True)
class _Packed:
    site: Site
    tensor: Tensor
    marks: fx.Node | None
    """An alias of the input that says which items are reached, if there is one. It comes in all true."""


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

    def note_packed(self, site: Site, tensor: Tensor, marks: fx.Node) -> None:
        self._packed.append(_Packed(site, tensor, marks))

    def note_joined(self, site: Site, tensor: Tensor) -> None:
        """The graph itself has made `tensor` of a list's items, so all of them must be reached."""
        self._packed.append(_Packed(site, tensor, None))

    def note_pick(self, tensor: Tensor) -> None:
        """`tensor` is one or some of the items of a list, and in eager owes nothing to the others."""
        self._picks[id(tensor)] = tensor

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
                if packed.marks is None or any(path.is_partial for path in ends):
                    return packed.site
                for arm, index in dict.fromkeys((path.needs[-1], path.index) for path in ends):
                    _mark_in(arm, index, packed.marks, trace.loops[arm.graph])
        return None


class _Walk:
    def __init__(self, trace: Trace, picks: dict[int, Tensor]) -> None:
        self._trace, self._picks = trace, picks
        self._scopes: dict[fx.Node, Scopes] = {}
        """Those that each node is in. A marker is in the one that it opens."""
        scopes: Scopes = ()
        for node in trace.nodes:
            scopes += (node,) if node.target in (row_loop.each, row_loop.when) else ()
            self._scopes[node] = scopes
            scopes = scopes[:-1] if node.target is row_loop.close else scopes

    def paths(self) -> Iterator[_Path]:
        """Every write counts as a result, so no path that autograd has is missed."""
        writes = [node for node in self._trace.nodes if node.target is row_loop.carry_out or is_write(node)]
        pending, seen = [_Path(node) for node in (self._trace.output, *writes)], set()
        while pending:
            if (path := pending.pop()) not in seen:
                seen.add(path)
                yield path
                sources = self._trace.tensor_inputs(path.node)
                pending += [each for source in sources if fake(source).requires_grad for each in self._to(path, source)]

    def _to(self, path: _Path, source: fx.Node) -> Iterator[_Path]:
        node, needs, is_partial, _ = path
        for scope in self._entered(node, source):
            wanted = tuple(each for each in self._scopes.get(scope, ()) if not self._always_runs(each))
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
        loop, index = self._loop_over_all(pick)
        inner = tuple(each for each in step.needs if loop is not None and each > loop)
        outer = tuple(each for each in step.needs if loop is not None and each < loop)
        is_outside = step.node.graph is not pick.graph
        if inner and is_outside and step.node.op == "placeholder":
            first, *rest = self._scopes[inner[-1]]
            if first is loop and all(each.target is row_loop.when for each in rest):
                return step._replace(index=index)
        is_partial = step.is_partial or loop is None or bool(inner or (outer and is_outside))
        return _Path(step.node, () if is_outside else outer, is_partial)

    def _loop_over_all(self, pick: fx.Node) -> tuple[fx.Node | None, Any]:
        """The loop in which `pick` takes every item, forwards or backwards, and the index that it takes."""
        if pick.target in (row_loop.piece, body_ops.subscript):
            counted, index = pick.args[2:4] if pick.target is row_loop.piece else pick.args
            count, place = self._value(counted).shape[0], self._value(index)
            for loop in (each for each in self._scopes[pick] if each.target is row_loop.each):
                if same(place, fake(loop)) or same(place, self._value(loop.args[0]) - 1 - fake(loop)):
                    return (loop if guard_or_false(self._value(loop.args[0]) == count) else None), index
        return None, None

    def _always_runs(self, scope: fx.Node) -> bool:
        is_loop = scope.target is row_loop.each
        return is_loop and (len(self._scopes[scope]) == 1 or statically_known_true(self._value(scope.args[0]) > 0))

    def _value(self, argument: Any) -> Any:
        return fake(self._trace.source(argument) if isinstance(argument, fx.Node) else argument)


def _keeps_one_row(node: fx.Node) -> bool:
    if node.target is row_loop.carry_out:
        start, end = node.all_input_nodes[1], node.all_input_nodes[-1]
        return start not in ancestors(end, start)
    return node.target is row_loop.last


def _mark_in(arm: fx.Node, index: fx.Node, marks: fx.Node, loop: fx.Node) -> None:
    body, tensor = arm.graph, marks.all_input_nodes[0]
    marks.target = torch.ops.aten.zero_.default
    torch.autograd.graph.increment_version(fake(tensor))
    if tensor not in loop.args:
        loop.args += (tensor,)
        with body.inserting_after(body.find_nodes(op="placeholder")[-1]):
            body.placeholder(tensor.name)
    operand = body.find_nodes(op="placeholder")[loop.args.index(tensor)]
    with body.inserting_before(next(user for user in arm.users if user.target is row_loop.close)):
        body.call_function(body_ops.assign, (operand, index, True))
    loop.meta["body"].recompile()
