"""The stretch of Dynamo's graph that a lifted loop fills, and its move into the body of one `row_loop` call."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import set_example_value
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.capture import values
from jagfuse.capture.copies import Copies
from jagfuse.capture.session import Session
from jagfuse.capture.values import Value
from jagfuse.capture.variables import Site
from jagfuse.ir import row_loop
from jagfuse.ir.symbols import SYMBOLIC, fake


class Body:
    def __init__(self, session: Session, output: Any) -> None:
        self._session, self._output = session, output
        self.is_open = False
        self.is_ending = False
        """Whether the outermost loop is closed, so that markers now give the body's results."""
        self.origins: list[row_loop.Origin] = []
        self.copies = Copies()
        self._undo = contextlib.ExitStack()
        self._results: list[Value] = []
        self._notes: list[tuple[Site, Value, Value]] = []

    def symbols(self) -> set[Any]:
        return set(self._output.shape_env.var_to_range)

    def open(self) -> None:
        root = self._output.root_tx
        self._earlier, self._known = set(self._output.graph.nodes), self.symbols()
        self._random_calls = len(self._output.random_calls)
        self._session.allow_data_dependence(self._output, True)
        # Dynamo wants to find each new symbol in the result of the call that made it. A body's never leave it.
        self._undo.enter_context(self._output.shape_env.ignore_fresh_unbacked_symbols())
        # A graph break in the body must reach the tracer as an exception.
        self._undo.callback(setattr, root, "one_graph", root.one_graph)
        self.is_open = root.one_graph = True

    def abandon(self) -> None:
        self._undo.close()
        self.is_open = self.is_ending = False

    def draws_random_numbers(self) -> bool:
        """Dynamo calls Python's `random` once, before the graph."""
        return len(self._output.random_calls) > self._random_calls

    def result(self, marker: Callable[..., Any], *args: Value) -> Value:
        result = values.call(marker, *args)
        if self.is_ending:
            self._results.append(result)
        return result

    def note_copy(self, site: Site, original: Value, copy: Value) -> None:
        if values.is_tensor(original):
            self._notes.append((site, original, copy))

    def check(self, site: Site, marker: Callable[..., None], *args: Value) -> None:
        """A marker that gives nothing, in the open body or as a body of its own."""
        alone = not self.is_open
        if alone:
            self.open()
            self.origins.append(row_loop.Origin(site, site.where, ""))
        values.call(marker, *args)
        if alone:
            self.close()

    def close(self) -> None:
        """The variables that were results of markers now stand for the results of the call."""
        output = self._output
        self.abandon()
        inside = _body_nodes([node for node in output.graph.nodes if node not in self._earlier], self._known)
        operands = list(
            dict.fromkeys(source for node in inside for source in node.all_input_nodes if source not in inside)
        )
        graph = fx.Graph()
        copies = {operand: graph.placeholder(operand.name) for operand in operands}
        for node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[result.as_proxy().node] for result in self._results))

        call = output.create_proxy("call_function", row_loop.row_loop, (), {})
        call.node.args = tuple(operands)
        tensors = [_as_tensor(values.example(result), output) for result in self._results]
        call.node.meta |= {"body": fx.GraphModule({}, graph), "origins": self.origins, "example_value": tuple(tensors)}
        for place, (result, tensor) in enumerate(zip(self._results, tensors, strict=True)):
            value = values.example(result)
            result.proxy = output.create_proxy("call_function", operator.getitem, (call, place), {})
            if value is not tensor:
                result.proxy.node.meta["example_value"] = tensor
                result.proxy = output.create_proxy("call_method", "item", (result.proxy,), {})
            _bind(result.proxy, value, self._known, output)
        for node in reversed(inside):
            output.graph.erase_node(node)

        outside = [value for value in map(fake, operands) if isinstance(value, torch.Tensor)]
        for site, original, copy in self._notes:
            self.copies.note(site, values.example(original), values.example(copy), outside)
        self.origins, self._results, self._notes = [], [], []
        self._session.allow_data_dependence(output, self._session.reads_scalars)


def _body_nodes(nodes: list[fx.Node], known: set[Any]) -> dict[fx.Node, None]:
    """Sizes and constants that owe nothing to the loop stay outside: Dynamo may use them again."""
    inside: dict[fx.Node, None] = {}
    for node in nodes:
        is_ours = (getattr(node.target, "__module__", None) or "").startswith("jagfuse")
        is_size = isinstance(fake(node), (*SYMBOLIC, torch.Size)) and not is_ours
        is_size = is_size and known.issuperset(free_unbacked_symbols(fake(node)))
        if node.op not in ("placeholder", "get_attr") and (
            not is_size or any(n in inside for n in node.all_input_nodes)
        ):
            inside[node] = None
    return inside


def _as_tensor(value: Any, output: Any) -> torch.Tensor:
    with output.fake_mode:
        return row_loop.as_fake_tensor(value)


def _bind(proxy: fx.Proxy, value: Any, known: set[Any], output: Any) -> None:
    """Makes `proxy` the place where the new symbols in `value` come from."""
    fresh = sorted(free_unbacked_symbols(value) - known, key=str)
    known.update(fresh)
    output.shape_env.pending_fresh_unbacked_symbols[:] = fresh
    set_example_value(proxy.node, value)
    for symbol in fresh:
        output.current_tracer.bound_symbols.pop(symbol, None)
    output.current_tracer.track_produced_symints(value, proxy)
