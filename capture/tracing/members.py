"""One of a model's layers or weights, picked by a number that differs from row to row: `experts[e](x)`.

Whatever the body does to it is done to every member in turn, so Dynamo guards them all. If they make the same calls,
the first member's calls stay, with `member(index, tensors)` in place of each tensor in which they differ.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.variables import ListVariable, TupleVariable, VariableTracker

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.rows import RowSequence
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value, example, node_of, plain, variable
from jagfuse.capture.tracing.variables import Opaque
from jagfuse.ir import row_loop
from jagfuse.ir.compat.trees import tree_flatten, tree_unflatten
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import SYMBOLIC, expression, fake, same

# Each is traced, which takes some tens of milliseconds.
MAX_MEMBERS = 1024

_UNLIKE = "the loop picks among layers or weights that are not alike", "give them one class, one shape and one setting"


class Member(Opaque):
    """The one of `options` at `index`."""

    _nonvar_fields = {"options", "index", *Opaque._nonvar_fields}  # noqa: RUF012

    def __init__(self, options: Sequence[Value], index: Value, sites: Iterable[Site]) -> None:
        super().__init__(sites, "a layer that differs from row to row is used other than by a call or an attribute")
        self.options, self.index = options, index

    def attribute(self, name: str) -> Value:
        tx = values.translator()
        found = [variable(getattr).call_function(tx, [each, variable(name)], {}) for each in self.options]
        return pick(found, self.index, self.sites)

    def called(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
        tx, traces, results = values.translator(), [], []
        for option in self.options:
            last = next(iter(reversed(tx.output.graph.nodes)))
            results.append(option.call_function(tx, [*args], {**kwargs}))
            traces.append(_nodes_after(last))
        calls = [[node for node in trace if _is_a_call(node)] for trace in traces]
        if any(len(each) != len(calls[0]) for each in calls):
            raise Declined(*_UNLIKE)
        firsts = {node: twins[0] for twins in zip(*calls, strict=True) for node in twins}
        for twins in zip(*calls, strict=True):
            self._merge(twins, firsts)
        if not all(_is_same_result(results[0], each, firsts) for each in results):
            raise Declined(*_UNLIKE)
        for node in reversed([node for trace in traces[1:] for node in trace if node.op != "placeholder"]):
            if not node.users:
                tx.output.remove_node(node)
        return results[0]

    def _merge(self, twins: Sequence[fx.Node], firsts: dict[fx.Node, fx.Node]) -> None:
        """Makes the first of `twins` stand for them all."""
        first, tracer = twins[0], values.translator().output.current_tracer
        arguments, structures = zip(
            *(tree_flatten((tuple(each.args), dict(each.kwargs))) for each in twins), strict=True
        )
        if (
            any((each.op, each.target) != (first.op, first.target) for each in twins)
            or len({*map(repr, structures)}) > 1
        ):
            raise Declined(*_UNLIKE)
        leaves, structure = list(arguments[0]), structures[0]
        for place, slot in enumerate(zip(*arguments, strict=True)):
            if all(_is_same(slot[0], each, firsts) for each in slot):
                continue
            if not all(isinstance(each, fx.Node) and each.op in ("placeholder", "get_attr") for each in slot):
                raise Declined(*_UNLIKE)
            leaves[place] = node_of(_member(self.index, [fx.Proxy(each, tracer) for each in slot]))
            first.prepend(leaves[place])
        first.args, first.kwargs = tree_unflatten(leaves, structure)


@dataclass(frozen=True)
class Members(RowSequence):
    options: Sequence[Value]
    site: Site

    def count(self) -> Value:
        return len(self.options)

    def item(self, index: Value) -> Value:
        return pick(self.options, index, [self.site])


def options_in(container: Value) -> list[Value] | None:
    """The items of a model's list of layers or of weights."""
    kinds = (nn.ModuleList, nn.ParameterList, list, tuple)
    if not isinstance(container, VariableTracker) or container.source is None or isinstance(container, Opaque):
        return None
    if container.python_type() not in kinds:
        return None
    options = plain(variable(list).call_function(values.translator(), [container], {})).items
    is_of_a_model = 0 < len(options) <= MAX_MEMBERS and issubclass(options[0].python_type(), nn.Module | nn.Parameter)
    return options if is_of_a_model else None


def pick(options: Sequence[Value], index: Value, sites: Iterable[Site]) -> Value:
    """`options[index]`, for an index from 0 that is known to be in range."""
    options = [*map(plain, options)]
    if all(each is options[0] or _is_same(options[0], each, {}) for each in options):
        return variable(options[0])
    if all(map(values.is_tensor, options)):
        return _member(index, [each.as_proxy() for each in options])
    if not all(isinstance(each, VariableTracker) for each in options):
        raise Declined(*_UNLIKE)
    return Member(options, index, sites)


def _member(index: Value, proxies: Sequence[fx.Proxy]) -> Value:
    tensors = [fake(each.node) for each in proxies]
    if not all(isinstance(each, Tensor) and _is_alike(tensors[0], each) for each in tensors):
        raise Declined(*_UNLIKE)
    result = values.call(row_loop.member, index, list(proxies))
    ledger().note_alias(result, *tensors)
    return result


def _is_alike(first: Tensor, other: Tensor) -> bool:
    kinds = [(each.dtype, each.device, each.dim(), each.requires_grad) for each in (first, other)]
    return kinds[0] == kinds[1] and all(map(same, (*first.shape, *first.stride()), (*other.shape, *other.stride())))


def _nodes_after(last: fx.Node) -> list[fx.Node]:
    return [*itertools.takewhile(lambda node: node is not last, reversed(last.graph.nodes))][::-1]


def _is_a_call(node: fx.Node) -> bool:
    """Dynamo makes a node for a size only the first time that it is asked for."""
    reads_data = (getattr(node.target, "__module__", None) or "").startswith("jagfuse") or node.target == "item"
    is_size = isinstance(fake(node), (*SYMBOLIC, torch.Size)) and not reads_data
    return node.op not in ("placeholder", "get_attr") and not is_size


def _is_same(first: Any, other: Any, firsts: dict[fx.Node, fx.Node]) -> bool:
    if isinstance(first, slice) and isinstance(other, slice):
        return all(_is_same(getattr(first, part), getattr(other, part), firsts) for part in ("start", "stop", "step"))
    if not (isinstance(first, fx.Node) and isinstance(other, fx.Node)):
        return not isinstance(first, VariableTracker) and type(first) is type(other) and repr(first) == repr(other)
    are_sizes = isinstance(fake(first), SYMBOLIC) and isinstance(fake(other), SYMBOLIC)
    return firsts.get(other, other) is first or (are_sizes and expression(fake(first)) == expression(fake(other)))


def _is_same_result(first: Value, other: Value, firsts: dict[fx.Node, fx.Node]) -> bool:
    first, other = plain(first), plain(other)
    if type(first) in (ListVariable, TupleVariable) and type(other) is type(first):
        pairs = zip(first.items, other.items, strict=False)
        return len(first.items) == len(other.items) and all(_is_same_result(*pair, firsts) for pair in pairs)
    first, other = (
        node_of(each) if isinstance(example(each), (Tensor, *SYMBOLIC)) else each for each in (first, other)
    )
    return _is_same(first, other, firsts)
