"""Writes ordinary PyTorch code into a graph, through an editor.

A pass calls torch on fake tensors inside an `Emitter`, and each ATen call becomes a node. Equal calls
share one node, so two tensors that were computed alike are the same object.
"""

import contextlib
import operator
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import CallMethodKey
from torch.fx.node import map_aggregate

from jagfuse.ir import by_row, gates
from jagfuse.ir.compat.dispatch import TorchDispatchMode, enable_python_dispatcher, without_modes, without_view_tracking
from jagfuse.ir.compat.operators import operator_behind, schema_of
from jagfuse.ir.compat.targets import enter_autocast, exit_autocast
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.compat.trees import SequenceKey, tree_leaves
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.editor import Editor, erase_unused, set_fake
from jagfuse.ir.effects import name_of, overwritten_by, storages
from jagfuse.ir.jagged import ops
from jagfuse.ir.modes import mode_of
from jagfuse.ir.symbols import SYMBOLIC, expression, fake, fake_mode_of, is_one

aten = torch.ops.aten

_NEVER_SHARED = (aten.clone.default, operator_behind(gates.gate))
_FIRST_SIZE: Any = CallMethodKey("size"), SequenceKey(0)


def is_query(op: Any) -> bool:
    """Whether `op` only asks about metadata."""
    names = ("sym_", "dim.", "size.", "stride.", "numel.", "is_contiguous", "is_non_over", "is_strides")
    return op.namespace == "prim" or op.__name__.startswith(names)


@contextlib.contextmanager
def faking(graph: fx.Graph) -> Iterator[Any]:
    """Runs torch on the fake values of `graph`, with no gradients and no trace left in the shape environment."""
    mode = fake_mode_of(graph.nodes)
    with without_modes(), torch.inference_mode(False), torch.no_grad(), enable_python_dispatcher(), mode:
        pending = mode.shape_env.pending_fresh_unbacked_symbols
        before = list(pending)
        # Few calls repeat, so making keys for the cache costs more than it saves.
        caches, mode.cache_enabled = mode.cache_enabled, False
        try:
            yield mode
        finally:
            pending[:], mode.cache_enabled = before, caches


@contextlib.contextmanager
def autocast_at(place: fx.Node) -> Iterator[None]:
    """Enters the autocast regions that are open at `place`."""
    entries = place.graph.find_nodes(op="call_function", target=enter_autocast)
    with contextlib.ExitStack() as stack:
        for entry in entries:
            if entry < place and all(place < end for end in entry.users):
                stack.enter_context(torch.autocast(*entry.args))
        yield


class Emitter(TorchDispatchMode):
    """Use it inside `faking`."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self.editor = Editor(next(iter(graph.nodes)))
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._results: dict[Hashable, Any] = {}
        self._origins: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def before(self, place: fx.Node) -> Iterator[None]:
        """Inserts before `place`, which must not be earlier than the last."""
        while (passed := self.editor.place) is not place:
            self.editor.sizes.learn(passed)
            self.editor.move(passed.next)
        with autocast_at(place):
            casting = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        # Autograd's record of views does not allow two calls to return one tensor.
        no_views = without_view_tracking()
        with contextlib.ExitStack() as stack:
            for device in casting:  # What is emitted has its casts spelled out, and must get no more.
                stack.enter_context(torch.autocast(device, enabled=False))
                region = self._add(enter_autocast, (device, None, False, None), {}, None)
                stack.callback(self._add, exit_autocast, (region,), {}, None)
            with no_views, self:
                yield

    def tensor(self, node: fx.Node) -> Tensor:
        """The value of an existing node, to compute with."""
        if node not in self._results:
            with without_modes(), fake(node).fake_mode:
                self._results[node] = self._track(fake(node).detach(), node)
        return self._results[node]

    def input(self, value: Any) -> fx.Node:
        """Gives the graph one more placeholder."""
        self.editor.sizes.learn(node := self.editor.add("placeholder", "operand", (), {}, value))
        return node

    def read_from(self, size: Any) -> Tensor | None:
        """The tensor whose `item()` the symbol `size` is. Computing with that needs no synchronisation."""
        node = self.editor.sizes.source(size)
        is_read = node is not None and name_of(node) == "item" and not version_of(fake(node.args[0]))
        return (
            self.tensor(node.all_input_nodes[0]) if node and is_read and isinstance(fake(node), torch.SymInt) else None
        )

    def node(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            return self.editor.sizes.node(expression(value))
        if isinstance(value, Tensor) and id(value) not in self._nodes:
            raise Declined("the code makes a constant tensor that the graph cannot hold")
        return self._nodes[id(value)][1] if isinstance(value, Tensor) else value

    def replace(self, old: fx.Node, value: Tensor) -> None:
        """Makes the users of `old` use `value`. The fake value that they were traced with stays."""
        set_fake(new := self.node(value), fake(old))
        old.replace_all_uses_with(new)

    def forgets_before(self, place: fx.Node) -> bool:
        """If the mode or an operand changes on the way to `place`, no later call shares an earlier one's node."""
        read = {node: tensor for node, tensor in self._results.items() if isinstance(node, fx.Node)}
        passed, node = [], self.editor.place
        while node is not place:
            passed.append(node)
            node = node.next
        written = overwritten_by(passed)
        if mode_of(place) == mode_of(self.editor.place) and not (written and any(written & storages(n) for n in read)):
            return False
        self._results = dict(read.items())
        return True

    def call_with_size(self, op: Any, args: Sequence[Any], size: Any, names_it: bool) -> Tensor:
        """A call that gives a vector like its first operand, whose `size` depends on data and already has a symbol."""
        with without_modes(), args[0].fake_mode:
            result = args[0].new_empty(size)
        node = self._add(op, map_aggregate(args, self.node), {}, result)
        if names_it:
            node.meta["unbacked_bindings"] = {expression(size): _FIRST_SIZE}
        return result

    def call_opaque(self, function: Any, args: Sequence[Any], like: Tensor, shape: Sequence[Any]) -> Tensor:
        """A call of a function that is no operator, whose result is a new tensor. `args` may hold nodes."""
        with without_modes(), like.fake_mode:  # type: ignore[attr-defined]
            result = like.new_empty(shape)
        self._add(function, map_aggregate(args, self.node), {}, result)
        return result

    def sweep(self, keep: Collection[fx.Node] = ()) -> None:
        """Removes the new nodes that came to nothing."""
        pure = (node for node in self.editor.created if not (node.is_impure() or node.target is exit_autocast))
        erase_unused(node for node in pure if node not in keep)

    def note_who_learns(self) -> None:
        """Makes the new fake values require a gradient where the real ones will. The graph may yet be cut at one."""
        for node in self.editor.created:
            is_constant = node.target is aten.detach.default or name_of(node).endswith("_like")
            operands = tree_leaves([*map(fake, node.all_input_nodes)])
            if (
                mode_of(node).grad
                and not is_constant
                and any(getattr(each, "requires_grad", False) for each in operands)
            ):
                for value in tree_leaves(fake(node)):
                    if id(value) in self._nodes and value.is_floating_point() and value.is_leaf:
                        value.requires_grad_()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_query(op):
            return op(*args, **kwargs)
        if op is aten.detach.default and not args[0].is_floating_point():
            return args[0]
        if (shape := _shape_with_moved_ones(op, *args)) is not None:
            return self._with_ones(self._origins.get(id(args[0]), args[0]), [is_one(size) for size in shape])
        return self._call(op, args, kwargs)

    def _with_ones(self, origin: Tensor, ones: list[bool]) -> Tensor:
        """Dimensions of size 1 come and go all the time. Always starting from the origin leaves no long chains."""
        own, result = [is_one(size) for size in origin.shape], origin
        if own != ones:
            if any(own):
                result = self._call(aten.squeeze.dims, (origin, [dim for dim, one in enumerate(own) if one]), {})
            for dim in (dim for dim, one in enumerate(ones) if one):
                result = self._call(aten.unsqueeze.default, (result, dim), {})
            self._origins[id(result)] = origin
        return result

    def _call(self, op: Any, args: Any, kwargs: Any) -> Any:
        node_args, node_kwargs = map_aggregate(args, self.node), map_aggregate(kwargs, self.node)
        key = (op, repr(node_args), repr(node_kwargs))
        is_unique = schema_of(op).is_mutable or op in _NEVER_SHARED or torch.Tag.nondeterministic_seeded in op.tags
        if key in self._results and not is_unique:
            return self._results[key]
        result = self._results[key] = op(*args, **kwargs)
        node = self._add(op, node_args, node_kwargs, result)
        if isinstance(result, tuple | list):
            for position, part in enumerate(result):
                self._add(operator.getitem, (node, position), {}, part)
        return result

    def _add(self, target: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        node = self.editor.add("call_function", target, args, kwargs, result)
        # AOTAutograd traces twice, and must call a new size the same both times.
        if target is ops.total.default:
            node.meta["unbacked_bindings"] = {expression(result): ()}
        elif target is operator_behind(by_row.by_row):
            counts = {expression(each.shape[0]): place for place, each in enumerate(result)}
            del counts[expression(result[-1].shape[0])]
            node.meta["unbacked_bindings"] = {
                count: (SequenceKey(place), *_FIRST_SIZE) for count, place in counts.items()
            }
        self.editor.sizes.learn(node)
        if isinstance(result, Tensor):
            self._track(result, node)
        return node

    def _track(self, tensor: Tensor, node: fx.Node) -> Tensor:
        self._nodes[id(tensor)] = (tensor, node)
        return tensor


def _shape_with_moved_ones(op: Any, tensor: Any = None, spec: Any = (), *rest: Any) -> list[Any] | None:
    """The shape of a view that only adds, drops or moves dimensions of size 1. Asking the fake tensor is slow."""
    if op is aten.alias.default:
        return list(tensor.shape)
    if op is aten.unsqueeze.default:
        place = spec % (tensor.dim() + 1)
        return [*tensor.shape[:place], 1, *tensor.shape[place:]]
    if op is aten.permute.default:
        order = [dim % tensor.dim() for dim in spec if not is_one(tensor.shape[dim])]
        return [tensor.shape[dim] for dim in spec] if order == sorted(order) else None
    if op in (aten.squeeze.dim, aten.squeeze.dims) and tensor.dim():
        dropped = {dim % tensor.dim() for dim in ([spec] if op is aten.squeeze.dim else spec)}
        shape = [size for dim, size in enumerate(tensor.shape) if dim not in dropped]
    elif op is aten.expand.default:
        shape = [tensor.shape[dim] if expression(size) == -1 else size for dim, size in enumerate(spec, -len(spec))]
    elif op in (aten.view.default, aten._unsafe_view.default):
        shape = spec
    else:
        return None
    before, after = ([expression(size) for size in each if not is_one(size)] for each in (tensor.shape, shape))
    return shape if before == after else None
