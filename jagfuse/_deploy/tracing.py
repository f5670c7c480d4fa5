"""Traces a model twice: with Dynamo, to batch its loops, and then that batched frame with `torch.export`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, ShapesCollection

from jagfuse import capture
from jagfuse._backend import client_for
from jagfuse._deploy.shapes import Shapes, tensors_in
from jagfuse._report.state import restored
from jagfuse.capture import records
from jagfuse.capture.small_sizes import serving_small_sizes
from jagfuse.capture.whole import Exporter
from jagfuse.ir.compat.modules import sharing_state, uncompiled
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.compat.trees import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from jagfuse.ir.diagnostics import Finding, Location, UnbatchedLoopError
from jagfuse.ir.errors import CheckFailed
from jagfuse.ir.options import Options
from jagfuse.passes.batching.loops import called_by_row


@dataclass(frozen=True)
class _Batched:
    frame: Exporter
    shapes: Shapes
    examples: Any
    """The copies of the arguments that it was traced on."""
    left: Sequence[Finding]


def traced(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    dynamic_shapes: Any,
    options: Options,
    prepare: Callable[[fx.GraphModule], None],
) -> ExportedProgram:
    """`prepare` edits the graph between the two traces."""
    if not callable(model):
        raise TypeError(f"expected a module or a function, not {model!r}")
    if not isinstance(args, tuple):
        raise TypeError(f"expected a tuple of example arguments, not a {type(args).__name__}")
    if any(each.is_nested or each.layout != torch.strided for _, each in tensors_in(args)):
        raise TypeError("an export takes dense tensors; give a nested or sparse one as its values and its offsets")
    if problem := capture.lifting_problem():
        raise UnbatchedLoopError(f"loops cannot be lifted on torch {torch.__version__} ({problem})")

    model = uncompiled(model)
    batch, as_module = functools.partial(_batched, model, args, options), functools.partial(_as_module, model)
    with torch.no_grad(), serving_small_sizes():
        if dynamic_shapes is None:
            batched = _with_default_shapes(batch, model, args)
        else:
            dynamic_shapes = _by_place(dynamic_shapes, as_module(lambda *_: None), args)
            batched = batch(Shapes.named_by(dynamic_shapes, _copied(args), as_module))
        batched, examples = _skipping_padding(batch, batched, dynamic_shapes is None), _copied(args)
        prepare(batched.frame.module)
        written = {place for place, tensor in tensors_in(batched.examples) if id(tensor) in batched.frame.written}
        return torch.export.export(
            as_module(lambda *args: batched.frame.replay(_contiguous(args, written))),
            examples,
            dynamic_shapes=batched.shapes.for_export(examples) if dynamic_shapes is None else dynamic_shapes,
            strict=False,
        )


def _with_default_shapes(batch: Callable[[Shapes], _Batched], model: Any, args: Any) -> _Batched:
    """A first size of 1 may be a batch of one row, or there to be broadcast. Only a trial tells which."""
    free = Shapes.of_examples(args)
    if (without_ones := free.without_ones(args)) != free:
        with contextlib.suppress(UnbatchedLoopError, CheckFailed):
            batched = _with_fixed_widths(batch, free, args)
            with restored(model):
                batched.frame.replay(_copied(args))
            return batched
    return _with_fixed_widths(batch, without_ones, args)


def _with_fixed_widths(batch: Callable[[Shapes], _Batched], free: Shapes, args: Any) -> _Batched:
    """Each of the `free` sizes may vary if the model lets it, but for the widths of the items."""
    try:
        batched = batch(free)
    except UnbatchedLoopError:
        if (shapes := free.without_last_sizes(args)) == free:
            raise
    else:
        shapes = free.without_widths(batched.examples, batched.frame.module, batched.frame.sizes)
    return batched if shapes == free else batch(shapes)


def _skipping_padding(batch: Callable[[Shapes], _Batched], batched: _Batched, may_tie: bool) -> _Batched:
    """If padding is computed, tries again knowing more about the sizes, and keeps that if it helps."""
    if all(each.pass_name != "padding" for each in batched.left):
        return batched
    shapes = batched.shapes.within_slices(batched.examples, batched.frame.module, batched.frame.sizes)
    shapes = shapes.padded_alike(batched.examples) if may_tie else shapes
    return batched if shapes == batched.shapes else min(batched, batch(shapes), key=lambda each: len(each.left))


def _batched(model: Callable[..., Any], args: Any, options: Options, shapes: Shapes) -> _Batched:
    equal, limits = shapes.equal, shapes.limits

    def with_known_sizes(*args: Any) -> Any:
        leaves = tree_leaves(args)
        for (first, dim), (second, other_dim) in equal:
            check_that(leaves[first].shape[dim] == leaves[second].shape[other_dim])
        for (place, dim), limit in limits:
            check_that(leaves[place].shape[dim] <= limit)
        return model(*args)

    frame, examples = Exporter(client_for(options), with_known_sizes if equal or limits else model), _copied(args)
    dims = {id(tensor): shapes.dims_of(place) for place, tensor in tensors_in(examples)}
    with records.compilations() as journals:
        try:
            frame.trace(examples, lambda tensor: dims[id(tensor)])
        finally:  # A refused loop is the cause of whatever else went wrong.
            _refuse([str(each) for journal in journals for each in journal.unbatched_loops()])
    by_row = ((node, name) for node in frame.module.graph.nodes for name in called_by_row([node]))
    _refuse([f"{Location.of(node)}: {name} has no batching rule, and runs row by row" for node, name in by_row])
    return _Batched(frame, shapes, examples, [each for journal in journals for each in journal.declined])


def _refuse(reasons: Sequence[str]) -> None:
    if reasons:
        lines = ["an export cannot run a loop as Python:", *dict.fromkeys(reasons)]
        raise UnbatchedLoopError("\n".join(lines)) from None


def _by_place(dynamic_shapes: Any, module: nn.Module, args: Any) -> Any:
    """A `ShapesCollection` knows the caller's own tensors, and not the copies."""
    is_by_tensor = isinstance(dynamic_shapes, ShapesCollection)
    return dynamic_shapes.dynamic_shapes(module, args) if is_by_tensor else dynamic_shapes


def _copied(args: Any) -> Any:
    """One tensor that is given twice must still be two arguments."""
    return tree_map_only(Tensor, lambda each: each.detach().clone(memory_format=torch.contiguous_format), args)


def _contiguous(args: Any, written: set[int]) -> Any:
    """The batched graph takes views that suit the strides of the examples."""
    leaves, structure = tree_flatten(args)
    for place, tensor in tensors_in(args):
        leaves[place] = tensor if place in written else torch.ops.aten.contiguous.default(tensor)
    return tree_unflatten(leaves, structure)


def _as_module(model: Any, function: Callable[..., Any]) -> nn.Module:
    """A module that calls `function`, and has the signature and the state of `model`."""
    module = sharing_state(model) if isinstance(model, nn.Module) else nn.Module()
    module.forward = functools.wraps(getattr(model, "forward", model), updated=())(function)
    return module
