"""Writes ordinary PyTorch code into a graph.

A pass calls torch on fake tensors inside an `Emitter`, and each ATen call becomes a node. Equal calls
share one node, so two tensors that were computed alike are the same object.
"""

import contextlib
import operator
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import SYMBOLIC, Sizes, expression, fake

aten = torch.ops.aten


def is_query(op: Any) -> bool:
    """Whether `op` only asks about metadata."""
    return op.namespace == "prim" or op.__name__.startswith(("sym_", "is_contiguous", "is_non_over", "is_strides"))


@contextlib.contextmanager
def faking(graph: fx.Graph) -> Iterator[Any]:
    """Runs torch on the fake values of `graph`, with no gradients and no trace left in the shape environment."""
    mode = (
        next(value.fake_mode for value in map(fake, graph.nodes) if hasattr(value, "fake_mode")) or detect_fake_mode()
    )
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), enable_python_dispatcher(), mode:
        pending = mode.shape_env.pending_fresh_unbacked_symbols
        before = list(pending)
        try:
            yield mode
        finally:
            pending[:] = before


class Emitter(TorchDispatchMode):
    """Inserts before `place`. Use it inside `faking`. If the block raises, its nodes are removed again."""

    def __init__(self, place: fx.Node) -> None:
        super().__init__()
        self._graph, self._place, self._before = place.graph, place, place.prev
        self._key = "example_value" if any("example_value" in node.meta for node in place.graph.nodes) else "val"
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._results: dict[Hashable, Any] = {}
        self.sizes = Sizes(self._graph, self._key)
        for node in self._graph.nodes:
            if node is place:
                break
            self.sizes.learn(node)

    def __enter__(self) -> "Emitter":
        # Autograd's record of views does not allow two calls to return one tensor.
        self._no_views = torch._C._ExcludeDispatchKeyGuard(
            torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
        )
        self._no_views.__enter__()
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        self._no_views.__exit__(kind, error, traceback)
        # Nothing uses the new nodes yet, so after a failure they can all go.
        while kind is not None and self._place.prev is not self._before:
            self._graph.erase_node(self._place.prev)

    def tensor(self, node: fx.Node) -> Tensor:
        """The value of an existing node, to compute with."""
        if node not in self._results:
            with _disable_current_modes(), fake(node).fake_mode:
                self._results[node] = self._track(fake(node).detach(), node)
        return self._results[node]

    def node(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            with self._graph.inserting_before(self._place):
                return self.sizes.node(expression(value))
        if isinstance(value, Tensor) and id(value) not in self._nodes:
            raise Declined("the code makes a constant tensor that the graph cannot hold")
        return self._nodes[id(value)][1] if isinstance(value, Tensor) else value

    def call(self, target: Any, *args: Any) -> fx.Node:
        """A call that is not an operator."""
        return self._add(target, args, {}, None)

    def replace(self, old: fx.Node, value: Tensor) -> None:
        """Makes the users of `old` use `value`. The fake value that they were traced with stays."""
        new = self.node(value)
        new.meta[self._key] = fake(old)
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)

    def sweep(self, keep: Collection[fx.Node] = ()) -> None:
        """Removes the new nodes that came to nothing."""
        node = self._place.prev
        while node is not self._before:
            node, current = node.prev, node
            if not current.users and current not in keep and not current.is_impure():
                self._graph.erase_node(current)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_query(op):
            return op(*args, **kwargs)
        node_args, node_kwargs = tree_map(self.node, (args, kwargs))
        key = (op, repr(node_args), repr(node_kwargs))
        if key in self._results and not op._schema.is_mutable and op is not aten.clone.default:
            return self._results[key]
        result = self._results[key] = op(*args, **kwargs)
        node = self._add(op, node_args, node_kwargs, result)
        if isinstance(result, tuple | list):
            for position, part in enumerate(result):
                self._add(operator.getitem, (node, position), {}, part)
        return result

    def _add(self, target: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        with self._graph.inserting_before(self._place):
            node = self._graph.call_function(target, tuple(args), kwargs)
        node.meta[self._key], node.stack_trace = result, self._place.stack_trace
        self.sizes.learn(node)
        if isinstance(result, Tensor):
            self._track(result, node)
        return node

    def _track(self, tensor: Tensor, node: fx.Node) -> Tensor:
        self._nodes[id(tensor)] = (tensor, node)
        return tensor
