"""The stretch of Dynamo's graph that a lifted loop fills, and its move into the body of one `row_loop` call."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import set_example_value
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.audit import modes
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.session import Session
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value
from jagfuse.ir import row_loop
from jagfuse.ir.compat.dispatch import FakeTensor
from jagfuse.ir.symbols import SYMBOLIC, fake


class Body:
    def __init__(self, session: Session, output: Any) -> None:
        self._session, self._output = session, output
        self.is_open = False
        self.is_ending = False
        """Whether the outermost loop is closed, so that markers now give the body's results."""
        self.origins: list[row_loop.Origin] = []
        self._undo = contextlib.ExitStack()
        self._results: list[Value] = []
        self._later: list[tuple[Site, Callable[[], Value], str]] = []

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

    def nodes(self) -> list[fx.Node]:
        """The nodes that have been traced since the last body was opened."""
        return [node for node in self._output.graph.nodes if node not in self._earlier]

    def draws_random_numbers(self) -> bool:
        """Dynamo calls Python's `random` once, before the graph."""
        return len(self._output.random_calls) > self._random_calls

    def result(self, marker: Callable[..., Any], *args: Value) -> Value:
        result = values.call(marker, *args)
        if self.is_ending:
            self._results.append(result)
        return result

    def note_copy(self, site: Site, copy: Value, original: Value, is_list: bool = True, repeats: bool = False) -> None:
        if values.is_tensor(original):
            ledger().note_alias(copy, original)
            ledger().copies.watch([site], values.example(copy), is_list, repeats)

    def checks_order(self, site: Site) -> bool:
        """Whether the loop that is ending must check that the slices it collects lie one after another."""
        return self.is_ending and site in self._session.ordered

    def require_later(self, site: Site, condition: Callable[[], Value], message: str) -> None:
        """Checks a condition on the body's results, once it is closed."""
        self._later.append((site, condition, message))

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
        output, doubts = self._output, ledger().doubts
        inside = _body_nodes(self.nodes(), self._known)
        modes.check_switches(inside)
        doubts.check_uses(inside)
        doubts.body_start, doubts.has_branched = None, False
        self.abandon()
        operands = list(
            dict.fromkeys(source for node in inside for source in node.all_input_nodes if source not in inside)
        )
        graph = fx.Graph()
        copies = {operand: graph.placeholder(operand.name) for operand in operands}
        for operand in operands:
            copies[operand].meta["example_value"] = fake(operand)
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

        later, self.origins, self._results, self._later = self._later, [], [], []
        self._session.allow_data_dependence(output, self._session.reads_scalars)
        for site, condition, message in later:
            self.check(site, row_loop.assume, condition(), True, "AssumptionFailed", message)


def inline_constants(module: fx.GraphModule) -> None:
    """After tracing, Dynamo puts a constant for each float that it has had to specialise. That goes into the body."""
    for graph in (part.graph for part in module.modules() if isinstance(part, fx.GraphModule)):
        for loop in graph.find_nodes(op="call_function", target=row_loop.row_loop):
            body = loop.meta["body"]
            for operand, placeholder in zip(loop.args, body.graph.find_nodes(op="placeholder"), strict=True):
                if not isinstance(operand, fx.Node):
                    placeholder.replace_all_uses_with(operand)
                    body.graph.erase_node(placeholder)
                    body.recompile()
            loop.args = tuple(operand for operand in loop.args if isinstance(operand, fx.Node))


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


def complete_values(module: fx.GraphModule) -> None:
    """Dynamo's `tolist` picks each element with a node that has no fake value, which would hide it from the passes."""
    for node in module.graph.find_nodes(op="call_function", target=operator.getitem):
        whole, place = node.args
        if "example_value" not in node.meta and isinstance(tensor := fake(whole), FakeTensor) and type(place) is int:
            with tensor.fake_mode:
                node.meta["example_value"] = tensor[place]
