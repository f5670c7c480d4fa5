"""Connects a loop's batched body to the graph around it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined, Journal, log
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake, memory
from jagfuse.passes.batching import tape
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.batcher import Batcher
from jagfuse.passes.batching.rules import decompose
from jagfuse.passes.batching.views import View
from jagfuse.passes.emit import Emitter, faking

aten = torch.ops.aten


def batch_loops(module: fx.GraphModule, journal: Journal) -> None:
    """Raises `LoopDeclined` for a loop that it cannot batch: only whoever captured it can put it back."""
    for owner in [part for part in module.modules() if isinstance(part, fx.GraphModule)]:
        for node in owner.graph.find_nodes(op="call_function", target=row_loop.row_loop):
            origins = node.meta["origins"]
            try:
                batch_loop(node)
            except Declined as declined:
                raise row_loop.LoopDeclined(origins, declined) from declined
            for origin in origins:
                if origin.summary:
                    journal.rewrote("batch", origin.where, origin.summary)
            owner.recompile()


def batch_loop(node: fx.Node) -> list[fx.Node]:
    """Replaces the `row_loop` call `node` and gives its results, or raises `Declined` and changes nothing."""
    body: fx.GraphModule = node.meta["body"]
    operands = [fake(operand) for operand in node.args]
    try:
        with faking(node.graph):
            tensors = [_stand_in(value) if isinstance(value, Tensor) else value for value in operands]
            with _autocast_at(node) as autocast:
                steps, results = tape.record(body, tensors, decompose)
            with Emitter(node) as emitter, _no_autocast(emitter, autocast):
                outputs = _emit(node, emitter, tensors, steps, results)
    except GuardOnDataDependentSymNode as error:
        raise Declined("an operator needs to know a size that differs from row to row", _first_line(error)) from error
    except (RuntimeError, IndexError, TypeError, ValueError, NotImplementedError) as error:
        log.debug("a loop could not be batched", exc_info=error)
        raise Declined(f"the loop could not be traced for all rows at once: {_first_line(error)}") from error
    emitter.sweep(keep=outputs)
    _erase(node)
    return outputs


def _emit(node: fx.Node, emitter: Emitter, tensors: list[Any], steps: list[tape.Step], results: Any) -> list[fx.Node]:
    devices = [tensor.device for tensor in tensors if isinstance(tensor, Tensor)]
    batch = Batch(max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu")), emitter.sizes)
    batcher, inputs = Batcher(batch, steps), {}
    written = {memory(step.result) for step in steps if step.args and step.result is step.args[0]}
    for operand, tensor in zip(node.all_input_nodes, tensors, strict=True):
        if isinstance(tensor, Tensor):
            data = emitter.tensor(operand)
            if memory(tensor) in written:
                _refuse_aliases(operand, node)
                # Backward may need the old contents after the result is copied back.
                data = data.clone()
            inputs[operand] = batch.shared(data)
            batcher.bind(tensor, inputs[operand])
    batcher.run()

    outputs = [_result(batch, batch.as_view(batcher.view(result)), result) for result in results]
    for operand, view in inputs.items():
        if view.storage.version:
            emitter.tensor(operand).copy_(_whole(batch, view))
    for user in list(node.users):
        emitter.replace(user, outputs[user.args[1]])  # type: ignore[index]
    return [emitter.node(output) for output in outputs]


def _whole(batch: Batch, view: View) -> Tensor:
    """The tensor that a view outside every loop shows."""
    if not (ragged := [dim for dim, size in enumerate(view.shape) if batch.varies(size)]):
        return batch.read(view, batch.frame(view.shape, batch.root)).squeeze(0)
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
    return tensor.clone(memory_format=torch.contiguous_format)


def _stand_in(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested or not hasattr(tensor, "fake_mode"):
        raise Declined(f"the loop uses a {type(tensor).__name__} that is not a plain strided tensor")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _refuse_aliases(written: fx.Node, loop: fx.Node) -> None:
    tensor = fake(written)
    if any(memory(fake(other)) == memory(tensor) for other in loop.all_input_nodes if other is not written):
        raise Declined("the loop writes a tensor that shares memory with another that it uses", "clone one of them")
    if any(isinstance(stride, int) and stride == 0 for stride in tensor.stride()):
        raise Declined("the loop writes through an expanded tensor")


def _erase(node: fx.Node) -> None:
    for user in list(node.users):
        node.graph.erase_node(user)
    node.graph.erase_node(node)


@contextlib.contextmanager
def _autocast_at(node: fx.Node) -> Iterator[list[str]]:
    """Enters the autocast regions that are open at `node`, and gives the device types that it is on for."""
    regions: list[fx.Node] = []
    for other in node.graph.nodes:
        if other is node:
            break
        if other.target is torch.amp._enter_autocast:
            regions.append(other)
        elif other.target is torch.amp._exit_autocast:
            regions.pop()
    with contextlib.ExitStack() as stack:
        for region in regions:
            stack.enter_context(torch.autocast(*region.args))  # type: ignore[arg-type]
        yield [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]


@contextlib.contextmanager
def _no_autocast(emitter: Emitter, devices: list[str]) -> Iterator[None]:
    """The tape already holds autocast's casts, so the new nodes must not get more."""
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=False))
            region = emitter.call(torch.amp._enter_autocast, device, None, False, None)
            stack.callback(emitter.call, torch.amp._exit_autocast, region)
        yield


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
