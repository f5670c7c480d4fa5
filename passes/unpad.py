"""Leaves the padding of a reply where it is, and does no work on it.

    before:  real = layer(padded)[: lengths.sum().item()];  row_loop(real, lengths)
    after:   real = layer(padded[: lengths.sum().item()]);  row_loop(real, lengths)

    before:  real = padded[: lengths.sum().item()];  row_loop(real, lengths)
    after:   row_loop(padded, lengths), whose body does the trim

A trim moves ahead of work that treats each row by itself and is used for nothing else. In a body, a trim is
only a bound that the kernel checks, so its size never has to reach Python.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Journal, Location
from jagfuse.ir.effects import is_switch, name_of
from jagfuse.ir.symbols import fake, is_one, memory, same
from jagfuse.passes.nodes import (
    argument,
    dim_of,
    insert,
    is_assert,
    is_pointwise,
    is_scalar,
    is_view,
    is_write,
    loop_operands,
)

_ON_COUNTS = ("full", "cat", "long", "cumsum")
_ROW_WISE = ("linear", "layer_norm", "rms_norm", "embedding")


def read_padding_in_place(module: fx.GraphModule, journal: Journal) -> None:
    graph = module.graph
    for node in list(graph.nodes):
        if _trim_length(node) is not None and _move_ahead(node):
            journal.rewrote("unpad", Location.of(node), "the trim moved ahead of the row-wise work before it")
    loops = graph.find_nodes(op="call_function", target=row_loop.row_loop)
    movable = sized_by_scalars(graph) if loops else {}
    absorbed = {node for loop in loops for node in _absorb(loop, movable)}
    for node in reversed(unneeded(movable)):
        if name_of(node) == "item" and node in absorbed:
            journal.rewrote(
                "unpad", Location.of(node), "the padded tensor is read in place, and its real size stays in a tensor"
            )
        graph.erase_node(node)


def _trim_length(node: fx.Node) -> Any:
    """`n`, if `node` is `x[:n]` or `x.narrow(0, 0, n)`."""
    if not isinstance(fake(node), Tensor) or fake(node).is_nested:
        return None
    if name_of(node) == "narrow" and (dim_of(node, 1), argument(node, 2, "start")) == (0, 0):
        return argument(node, 3, "length")
    keys: Any = node.args[1] if name_of(node) == "getitem" else None
    first, *rest = keys if isinstance(keys, tuple) and keys else (keys,)
    is_prefix = isinstance(first, slice) and first.start in (None, 0) and first.step in (None, 1)
    return first.stop if is_prefix and all(key in (slice(None), Ellipsis) for key in rest) else None


def _row_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that have the rows of `node`, if each row of it depends on that row of them alone."""
    result = fake(node)
    if len(node.users) != 1 or type(result) is not torch._subclasses.FakeTensor or result._version:
        return []
    if name_of(node) in _ROW_WISE:
        spans_rows = name_of(node).endswith("norm") and len(argument(node, 1, "normalized_shape")) >= result.dim()
        renormalises = name_of(node) == "embedding" and (
            argument(node, 3, "max_norm") is not None or str(node.target).startswith("aten")
        )
        return [] if result.dim() < 2 or spans_rows or renormalises else node.all_input_nodes[:1]
    tensors = [each for each in node.all_input_nodes if isinstance(fake(each), Tensor)] if is_pointwise(node) else []
    operands = [each for each in tensors if fake(each).dim() == result.dim() and not is_one(fake(each).shape[0])]
    return operands if all(same(fake(each).shape[0], result.shape[0]) for each in operands) else []


def _move_ahead(trim: fx.Node) -> bool:
    """Does the work again after the trim, on trimmed operands. That is worthwhile if some of it is a layer."""
    work: dict[fx.Node, list[fx.Node]] = {}
    pending = [trim.all_input_nodes[0]]
    while pending:
        if operands := _row_operands(node := pending.pop()):
            work[node] = operands
            pending += operands
    sources = [fake(each) for node in work for each in node.all_input_nodes if isinstance(fake(each), Tensor)]
    if not any(name_of(node) in _ROW_WISE for node in work) or _is_interrupted(min(work), trim, sources):
        return False

    def shortened(node: fx.Node) -> Tensor:
        with fake(node).fake_mode:
            return fake(node).new_empty(
                fake(trim).shape[0], *fake(node).shape[1:], requires_grad=fake(node).requires_grad
            )

    trimmed: dict[fx.Node, fx.Node] = {}
    for node in sorted(work):
        for operand in work[node]:
            if operand not in trimmed:
                trimmed[operand] = insert(
                    trim, trim.op, trim.target, (operand, *trim.args[1:]), trim.kwargs, shortened(operand)
                )
                if trim.target is operator.getitem:
                    trimmed[operand].update_arg(1, slice(_trim_length(trim)))
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: trimmed[each] if each in work[node] else each)  # noqa: B023
        trimmed[node] = insert(trim, node.op, node.target, args, kwargs, shortened(node))
        trimmed[node].stack_trace = node.stack_trace
    result = trimmed[trim.all_input_nodes[0]]
    result.meta |= {key: trim.meta[key] for key in ("example_value", "val") if key in trim.meta}
    trim.replace_all_uses_with(result)
    for node in [trim, *sorted(work, reverse=True)]:
        node.graph.erase_node(node)
    return True


def _is_interrupted(first: fx.Node, last: fx.Node, tensors: list[Any]) -> bool:
    """Whether, between two nodes, one of `tensors` may change, or autograd or autocast is switched."""
    changing = {memory(tensor) for tensor in tensors if isinstance(tensor, Tensor) and tensor._version}
    while first is not last:
        may_write = is_write(first) or first.target is row_loop.row_loop
        if may_write and any(memory(fake(each)) in changing for each in first.all_input_nodes):
            return True
        if is_switch(first):
            return True
        first = first.next
    return False


def sized_by_scalars(graph: fx.Graph) -> dict[fx.Node, None]:
    """The integers read from tensors, and the numbers, views and integer tensors that come of them."""
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        value = fake(node)
        if name_of(node) == "item" and isinstance(value, torch.SymInt) and not fake(node.args[0])._version:
            found[node] = None
        elif any(source in found for source in node.all_input_nodes) and node.target is not row_loop.row_loop:
            is_counts = isinstance(value, Tensor) and value.dtype == torch.int64 and name_of(node) in _ON_COUNTS
            if is_scalar(node) or is_assert(node) or is_view(node) or (is_counts and not value._version):
                found[node] = None
    return found


def _absorb(loop: fx.Node, movable: dict[fx.Node, None]) -> list[fx.Node]:
    """Makes the body of `loop` compute those of its operands that are `movable`. Gives the nodes that it repeats."""
    body, operands = loop.meta["body"].graph, loop_operands(loop)
    copies: dict[fx.Node, fx.Node] = {}
    start = next(node for node in body.nodes if node.op != "placeholder")

    def inside(node: fx.Node) -> fx.Node:
        if node not in movable:
            if node not in operands:
                with body.inserting_before(next(each for each in body.nodes if each.op != "placeholder")):
                    operands[node] = body.placeholder(node.name)
            return operands[node]
        if node not in copies:
            args, kwargs = fx.map_arg((node.args, node.kwargs), inside)
            stand_in = body_ops.stand_in(name_of(node), fake(node.args[0]) if node.args else None)
            with body.inserting_before(start):
                copies[node] = body.create_node(
                    *(("call_function", stand_in) if stand_in else (node.op, node.target)), args, kwargs
                )
        return copies[node]

    for operand in [each for each in operands if each in movable]:
        operands[operand].replace_all_uses_with(inside(operand))
        body.erase_node(operands.pop(operand))
    loop.args = tuple(operands)
    return list(copies)


def unneeded(movable: dict[fx.Node, None]) -> list[fx.Node]:
    """Those that only Dynamo's own asserts use. An assert stays while the number it is about is needed."""
    needed: set[fx.Node] = set()
    for node in reversed(movable):
        if any(user in needed or user not in movable for user in node.users) or _is_users_assert(node):
            needed.add(node)
    for node in movable:
        sources = [source for source in node.all_input_nodes if source in movable]
        if (is_scalar(node) or is_assert(node)) and sources and needed.issuperset(sources):
            needed.add(node)
    return [node for node in movable if node not in needed]


def _is_users_assert(node: fx.Node) -> bool:
    """Dynamo's own say that a size is in range, which the body checks for itself."""
    return is_assert(node) and name_of(node.args[0]) in ("eq", "ne")
