"""Connects a loop's batched body to the graph around it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_or_false

from jagfuse.ir import row_loop
from jagfuse.ir.by_row import RowCall
from jagfuse.ir.compat.dispatch import DataDependentOutputException, DynamicOutputShapeException
from jagfuse.ir.compat.tensors import is_known_dense
from jagfuse.ir.compat.trees import tree_map_only
from jagfuse.ir.diagnostics import Declined, Journal, Location, log
from jagfuse.ir.editor import erase_unused
from jagfuse.ir.jagged import ops
from jagfuse.ir.modes import mode_of
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import fake, is_one, memory
from jagfuse.passes.batching import scans, shards, tape
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.batcher import Batcher
from jagfuse.passes.batching.devices import device_of
from jagfuse.passes.batching.dropped import learning_memory
from jagfuse.passes.batching.rules import decompose
from jagfuse.passes.batching.views import Term, View
from jagfuse.passes.shared.emit import Emitter, autocast_at, faking
from jagfuse.passes.shared.nodes import loop_operands

PADDING = "jagfuse_padding"
_JOINS, _BEFORE_JOINS = ("clone", "sum"), ("movedim", "flatten", "reshape", "cat")
_COPIES = (torch.ops.aten.clone, torch.ops.aten._unsafe_view)
# For so few rows, what a loop loses by calling an operator on each is less than what it costs to break the graph.
_FEW_ROWS = 16


@dataclass(frozen=True)
class Padding:
    """In the `meta` of the `copy_` that fills a padded tensor: the items that each of its rows begins with."""

    items: fx.Node
    lengths: fx.Node
    row_dim: int


def batch_loops(module: fx.GraphModule, journal: Journal) -> None:
    """Raises `LoopDeclined` for a loop that it cannot batch: only whoever captured it can put it back."""
    for owner in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        for node in owner.graph.find_nodes(op="call_function", target=row_loop.row_loop):
            origins, made = node.meta["origins"], list[fx.Node]()
            try:
                batch_loop(node, made.extend)
            except Declined as declined:
                raise row_loop.LoopDeclined(origins, declined) from declined
            names = called_by_row(made)
            note = f", but for {', '.join(names)}, which {'run' if names[1:] else 'runs'} row by row" if names else ""
            for origin in origins:
                if origin.summary:
                    journal.rewrote("batch", origin.where, origin.summary + note)
            owner.recompile()


def called_by_row(nodes: Iterable[fx.Node]) -> list[str]:
    """The functions that `nodes` call on each row in turn."""
    calls = (RowCall.parse(str(node.args[0])) for node in nodes if node.target is ops.by_row.default)
    return list(dict.fromkeys(call.function.removeprefix("torch.ops.") for call in calls if not call.is_exception))


def batch_loop(node: fx.Node, review: Callable[[list[fx.Node]], None] = lambda nodes: None) -> list[fx.Node]:
    """Replaces the `row_loop` call `node` and gives its results, or raises `Declined` and changes nothing.

    While nothing uses the results, `review` may look at the new nodes and decline too.
    """
    with declining(), faking(node.graph):
        emitter, outputs = _emit_until_settled(node, review)
    paddings = [each.meta[PADDING] for each in node.graph.nodes if PADDING in each.meta]
    emitter.sweep(keep=[*outputs, *(part for each in paddings for part in (each.items, each.lengths))])
    erase_unused([node, *node.users])
    return outputs


def _emit_until_settled(node: fx.Node, review: Callable[[list[fx.Node]], None]) -> tuple[Emitter, list[fx.Node]]:
    """What a loop carries may show only once it has been batched. It is then batched again."""
    operands, has_gradients = [fake(operand) for operand in loop_operands(node)], mode_of(node).grad
    sharded, lessons, recorded_with = shards.tables_of(node), scans.Lessons(), None
    tensors = [
        shards.plain_like(fake(each)) if each in sharded else stand_in(fake(each)) for each in loop_operands(node)
    ]
    pairs = zip(tensors, operands, strict=True)
    learning = [tensor for tensor, value in pairs if has_gradients and getattr(value, "requires_grad", False)]
    while True:
        if recorded_with != len(lessons.widened):
            with autocast_at(node):
                steps, results = tape.record(node.meta["body"], tensors, decompose, has_gradients, lessons.widened)
            recorded_with = len(lessons.widened)
        emitter = Emitter(node.graph)
        try:
            with emitter.editor.all_or_nothing():
                with emitter.before(node):
                    outputs = _emit(node, emitter, tensors, steps, results, learning, lessons)
                review(emitter.editor.created)
        except scans.Again:
            continue
        except Declined:
            if lessons.stop_guessing():
                continue
            raise
        emitter.note_who_learns()
        return emitter, outputs


class WrittenLoop:
    """A loop that a pass has written, with markers, in `body(*operands)`. It must write to none of them."""

    def __init__(
        self, place: fx.Node, body: Callable[..., Tensor], operands: Sequence[Any], learning: Sequence[Tensor]
    ) -> None:
        tensors = {id(each): stand_in(each) for each in tensors_in(operands)}
        traced = tree_map_only(Tensor, lambda each: tensors[id(each)], operands)
        with tape.Tape(decompose) as recorded:
            recorded.where = Location.of(place)
            self._result = body(*traced)
        self._steps, self._operands = recorded.steps, tensors_in(traced)
        self._learning = [tensors[id(each)] for each in learning]

    @staticmethod
    def form_of(operands: Sequence[Any], learning: Sequence[Tensor]) -> str:
        """All that a body can tell of its operands."""
        names = [*map(id, tensors := tensors_in(operands))]
        kinds = [(names.index(id(each)), each.shape, each.stride(), each.dtype, each.device) for each in tensors]
        return repr((kinds, [names.index(id(each)) for each in learning]))

    def emit(self, emitter: Emitter, place: fx.Node, operands: Sequence[Any]) -> Tensor:
        """Batches it for `operands`, which have the form of those that it was traced with."""
        with emitter.before(place):
            batch = _batch_for(emitter, self._operands, self._steps, [self._result], self._learning)
            batcher = Batcher(batch, self._steps, [*self._operands, self._result])
            for traced, given in zip(self._operands, tensors_in(operands), strict=True):
                batcher.bind(traced, batch.shared(given))
            batcher.run()
            return _result(batch, batcher.view(self._result), self._result)


def _batch_for(
    emitter: Emitter, tensors: list[Any], steps: list[tape.Step], results: Any, learning: list[Tensor]
) -> Batch:
    batch = Batch(device_of(tensors, steps), emitter)
    batch.written = {memory(step.result) for step in steps if step.writes}
    batch.referenced = {*map(id, tensors_in([results, *((step.args, step.kwargs) for step in steps)]))}
    batch.learning = learning_memory(steps, learning)
    return batch


@contextlib.contextmanager
def declining() -> Iterator[None]:
    """What torch cannot do without the data is a reason to leave the code alone. Any other exception is our bug."""
    try:
        yield
    except (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException) as error:
        log.debug("a loop could not be batched", exc_info=error)
        raise Declined(
            "an operator needs to know a size that differs from row to row", "move it to a loop of its own"
        ) from error


def _emit(
    node: fx.Node,
    emitter: Emitter,
    tensors: list[Any],
    steps: list[tape.Step],
    results: Any,
    learning: list[Tensor],
    lessons: scans.Lessons,
) -> list[fx.Node]:
    batch = _batch_for(emitter, tensors, steps, results, learning)
    used = [*tensors, *_taken_whole(node, steps, results)]
    batcher, inputs = Batcher(batch, steps, [each for each in used if isinstance(each, Tensor)], lessons), {}
    sharded = shards.tables_of(node)
    for operand, tensor in zip(node.all_input_nodes, tensors, strict=True):
        if operand in sharded:
            batcher.bind(tensor, shards.bind(batch, emitter, operand, tensor, steps))
        elif isinstance(tensor, Tensor):
            data = emitter.tensor(operand)
            if memory(tensor) in batch.written:
                _refuse_aliases(operand, node)
                # Backward may need the old contents after the result is copied back.
                data = data.clone()
            inputs[operand] = batch.shared(data)
            batch.operands[inputs[operand].storage] = operand
            batcher.bind(tensor, inputs[operand])
    batcher.run()
    _refuse_if_all_by_row(batch, steps)

    outputs = [_result(batch, batch.as_view(batcher.view(result)), result) for result in results]
    for operand, view in inputs.items():
        if view.storage.version:
            padding = _as_padding(batch, view, emitter)
            emitter.node(emitter.tensor(operand).copy_(_whole(batch, view))).meta |= (
                {PADDING: padding} if padding else {}
            )
    for user in list(node.users):
        emitter.replace(user, outputs[user.args[1]])  # type: ignore[index]
    return [emitter.node(output) for output in outputs]


def _refuse_if_all_by_row(batch: Batch, steps: list[tape.Step]) -> None:
    """To hand an operator its rows costs about as much as batching one other operator saves."""
    calls = [step for step in steps if step not in batch.by_row and not getattr(step.op, "is_view", True)]
    batched = [step for step in calls if isinstance(step.result, Tensor) and step.op.overloadpacket not in _COPIES]
    names = [name for name, level in batch.by_row.values() if guard_or_false(level.size > _FEW_ROWS)]
    if len(batched) < len(names):
        reason = f"{names[0]} has no batching rule, so it runs row by row, and the loop does too little else to gain"
        raise Declined(reason, "write it with simpler operators, or give it a rule")


def _taken_whole(node: fx.Node, steps: list[tape.Step], results: Any) -> list[Any]:
    """The results but for the lists from which later code, or the caller, may pick only some items."""

    def is_joined(result: fx.Node) -> bool:
        """Capture turns `stack`, `cat` and `sum` of a list into these calls."""
        calls = {user: getattr(user.target, "__name__", user.target) for user in result.users}
        return any(name in _JOINS or (name in _BEFORE_JOINS and is_joined(user)) for user, name in calls.items())

    lists = {id(step.result) for step in steps if step.op in (row_loop.collect, row_loop.concatenate)}
    joined = {user.args[1] for user in node.users if "origins" not in node.meta or is_joined(user)}
    return [result for place, result in enumerate(results) if id(result) not in lists or place in joined]


def _as_padding(batch: Batch, whole: View, emitter: Emitter) -> Padding | None:
    """If all that the loop did to the tensor `whole` was to write the start of each row once."""
    uses = [access for access in batch.accesses if access.view.storage is whole.storage]
    if len(uses) != 1 or uses[0].kind != "write" or uses[0].value is None or whole.rank < 2:
        return None
    view, levels = uses[0].view, uses[0].level.below(batch.root)
    row_dim = int(view.terms[0].dim is not None)
    row, run, rest = view.terms[row_dim], view.terms[1 - row_dim], view.terms[2:]
    if (
        batch.loops.get(row.start) is not levels[0]
        or row.dim is not None
        or batch.loop_counts[row.start] != whole.shape[row_dim]
    ):
        return None
    is_whole = all(term == Term(dim=dim) for dim, term in enumerate(rest, 1)) and view.shape[1:] == whole.shape[2:]
    if not (is_whole and run == Term(dim=0) and batch.varies(view.shape[0])) or any(
        each in batch.loops.values() for each in levels[1:]
    ):
        return None
    items, level = batch.dim_as_level(uses[0].value, 0, uses[0].level)
    lengths = uses[0].level.reduce(level.lengths, levels[0], "sum")
    return Padding(emitter.node(items.squeeze(1)), emitter.node(lengths), row_dim)


def _whole(batch: Batch, view: View) -> Tensor:
    """The tensor that a view outside every loop shows."""
    if not (ragged := [dim for dim, size in enumerate(view.shape) if batch.varies(size)]):
        return batch.whole(view)
    return batch.dim_as_level(view, ragged[0], batch.root)[0].squeeze(ragged[0] + 1).movedim(0, ragged[0])


def _result(batch: Batch, view: View, traced: Any) -> Tensor:
    tensor = _whole(batch, view)
    for dim, size in enumerate(traced.shape if isinstance(traced, Tensor) else ()):
        if row_loop.is_data_dependent(tensor.shape[dim]) and not row_loop.is_data_dependent(size):
            # The code after the loop was traced with a known size, and may rely on that.
            ops.require(
                torch.full((1,), tensor.shape[dim]) == size, "AssumptionFailed", "a loop's result has another size"
            )
            tensor = ops.take(tensor.movedim(dim, 0), [torch.arange(size, device=tensor.device)]).movedim(0, dim)
    # A number is read from its tensor wherever that lies.
    device = traced.device if isinstance(traced, Tensor) else tensor.device
    return tensor.to(device).clone(memory_format=torch.contiguous_format)


def stand_in(tensor: Any) -> Any:
    """A fake that shares nothing with `tensor`, to record a tape on."""
    if not isinstance(tensor, Tensor):
        return tensor
    if tensor.layout != torch.strided or tensor.is_nested or not hasattr(tensor, "fake_mode"):
        raise Declined(f"the loop uses a {type(tensor).__name__} that is not a plain strided tensor")
    tape.refuse_exotic(tensor)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _refuse_aliases(written: fx.Node, loop: fx.Node) -> None:
    tensor = fake(written)
    if any(memory(fake(other)) == memory(tensor) for other in loop.all_input_nodes if other is not written):
        raise Declined("the loop writes a tensor that shares memory with another that it uses", "clone one of them")
    if _may_overlap_itself(tensor):
        raise Declined("the loop writes through an expanded or overlapping view", "clone it")


def _may_overlap_itself(tensor: Tensor) -> bool:
    """False if the dimensions have an order in which each steps over all that the earlier ones span."""
    dims = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if not is_one(size)]
    if is_known_dense(tensor):
        return False
    span = 1
    for size, stride in sorted(dims, key=lambda dim: getattr(getattr(dim[1], "node", None), "hint", dim[1]) or 0):
        if not guard_or_false(stride >= span):
            return True
        span += (size - 1) * stride
    return False
