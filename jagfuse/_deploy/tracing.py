"""Traces a model twice: with Dynamo, to batch its loops, and then that batched frame with `torch.export`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from jagfuse import capture
from jagfuse._backend import client_for
from jagfuse._deploy import shapes
from jagfuse.capture import records
from jagfuse.capture.small_sizes import serving_small_sizes
from jagfuse.capture.whole import Exporter
from jagfuse.ir.compat.modules import sharing_state, uncompiled
from jagfuse.ir.compat.trees import tree_flatten, tree_map_only, tree_unflatten
from jagfuse.ir.diagnostics import Location, UnbatchedLoopError
from jagfuse.ir.options import Options
from jagfuse.passes.batching.loops import called_by_row


def traced(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    dynamic_shapes: Any,
    options: Mapping[str, Any] | Options | None,
    prepare: Callable[[fx.GraphModule], None],
    without: Sequence[str] = (),
) -> ExportedProgram:
    """`prepare` edits the graph between the two traces. The passes `without` are left out."""
    if not callable(model):
        raise TypeError(f"expected a module or a function, not {model!r}")
    if not isinstance(args, tuple):
        raise TypeError(f"expected a tuple of example arguments, not a {type(args).__name__}")
    if any(each.is_nested or each.layout != torch.strided for _, each in shapes.tensors_in(args)):
        raise TypeError("an export takes dense tensors; give a nested or sparse one as its values and its offsets")
    if problem := capture.lifting_problem():
        raise UnbatchedLoopError(f"loops cannot be lifted on torch {torch.__version__} ({problem})")
    model, given = uncompiled(model), Options.parse(options)
    batched = functools.partial(_batched, model, args, replace(given, disable=(*given.disable, *without)))
    as_module = functools.partial(_as_module, model)
    with torch.no_grad(), serving_small_sizes():
        if dynamic_shapes is None:
            (frame, examples, dims) = _with_default_shapes(batched, args)
        else:
            frame, examples = batched(dims := shapes.dims_named_by(dynamic_shapes, args, as_module))
        prepare(frame.module)
        written = {place for place, tensor in shapes.tensors_in(examples) if id(tensor) in frame.written}
        examples = _copied(args)
        return torch.export.export(
            as_module(lambda *args: frame.replay(_contiguous(args, written))),
            examples,
            dynamic_shapes=shapes.as_dynamic_shapes(dims, examples) if dynamic_shapes is None else dynamic_shapes,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )


def _with_default_shapes(batched: Callable[[shapes.Dims], tuple[Exporter, Any]], args: Any) -> Any:
    """Every size may vary that the model leaves free, but for the widths of the items."""
    dims = shapes.all_dims(args)
    try:
        frame, examples = batched(dims)
        narrower = shapes.without_widths(examples, shapes.widths_in(frame.module, frame.sizes))
    except UnbatchedLoopError:
        if (narrower := shapes.without_widths(args)) == dims:
            raise
    return (frame, examples, dims) if narrower == dims else (*batched(narrower), narrower)


def _batched(model: Callable[..., Any], args: Any, options: Options, dims: shapes.Dims) -> tuple[Exporter, Any]:
    """The frame, and the copies of `args` that it was traced on."""
    frame, examples = Exporter(client_for(options), model), _copied(args)
    marks = {id(tensor): dims[place] for place, tensor in shapes.tensors_in(examples)}
    with records.compilations() as journals:
        try:
            frame.trace(examples, lambda tensor: marks[id(tensor)])
        finally:
            _refuse_loops([str(each) for journal in journals for each in journal.unbatched_loops()])
    _refuse_loops(
        [
            f"{Location.of(node)}: {name} has no batching rule, and is called on each row from Python"
            for node in frame.module.graph.nodes
            for name in called_by_row([node])
        ]
    )
    return frame, examples


def _refuse_loops(reasons: Sequence[str]) -> None:
    if reasons:
        raise UnbatchedLoopError("\n".join(["an export cannot run a loop as Python:", *dict.fromkeys(reasons)])) from None


def _copied(args: Any) -> Any:
    """One tensor that is given twice must still be two arguments."""
    return tree_map_only(Tensor, lambda each: each.detach().clone(memory_format=torch.contiguous_format), args)


def _contiguous(args: Any, written: set[int]) -> Any:
    """The batched graph takes views that suit the strides of the examples."""
    leaves, structure = tree_flatten(args)
    for place, tensor in shapes.tensors_in(args):
        leaves[place] = tensor if place in written else torch.ops.aten.contiguous.default(tensor)
    return tree_unflatten(leaves, structure)


def _as_module(model: Any, function: Callable[..., Any]) -> nn.Module:
    """A module that calls `function`, and has the signature and the state of `model`."""
    module = sharing_state(model) if isinstance(model, nn.Module) else nn.Module()
    module.forward = functools.wraps(getattr(model, "forward", model), updated=())(function)
    return module
