"""`jagfuse.explain` and `jagfuse.rewrite`: the two ways to a report."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

import jagfuse
from jagfuse._report.report import Report
from jagfuse._report.state import restored
from jagfuse.capture import records
from jagfuse.ir.compat.dispatch import FakeTensorMode
from jagfuse.ir.compat.modules import is_compiled
from jagfuse.ir.compat.trees import tree_leaves, tree_map_only
from jagfuse.ir.diagnostics import Journal
from jagfuse.ir.effects import expose_writes
from jagfuse.ir.options import Options
from jagfuse.ir.symbols import fake
from jagfuse.kernels import watch
from jagfuse.passes.pipeline import run_passes


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Runs `function` once, compiled, and undoes what that changed. If it is already compiled, its options apply."""
    if not callable(function):
        raise TypeError(f"explain takes a function or a module, and then its arguments, not {function!r}")
    compiled = function if is_compiled(function) else torch.compile(function, backend=jagfuse.backend)
    args, kwargs = _with_own_history((args, kwargs))
    with (
        restored(function, args, kwargs),
        watch.launches() as kernels,
        records.retries() as retries,
        records.watching() as journals,
    ):
        compiled(*args, **kwargs)
    return Report.of(journals, kernels, retries)


def rewrite(module: fx.GraphModule, example_inputs: Sequence[Any] = (), *, disable: Sequence[str] = ()) -> Report:
    """Runs the passes on `module`, in place. It then runs as it is, on reference operators, or can be compiled.

    A graph from Dynamo or `torch.export` knows its shapes. Any other needs `example_inputs`, and then serves those.
    """
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"rewrite takes an fx.GraphModule, such as `exported.module()`, not a {type(module).__name__}")
    if example_inputs:
        _add_fake_values(module, example_inputs)
    elif all(fake(node) is None for node in module.graph.nodes):
        raise ValueError("the graph does not record its shapes, so rewrite needs example_inputs")
    _merge_attributes(module.graph)
    expose_writes(module)
    run_passes(module, journal := Journal(), Options(disable=disable))  # type: ignore[arg-type]
    records.announce(journal)
    return Report.of([journal])


def _merge_attributes(graph: fx.Graph) -> None:
    """Some tracers fetch a parameter again for each use, which hides that iterations share it."""
    first: dict[Any, fx.Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        if first.setdefault(node.target, node) is not node:
            node.replace_all_uses_with(first[node.target])
            graph.erase_node(node)


def _add_fake_values(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)

    class Recorder(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            value = super().run_node(node)
            is_given = node.op in ("placeholder", "get_attr")
            node.meta["val"] = tree_map_only(torch.Tensor, mode.from_tensor, value) if is_given else value
            return node.meta["val"]

    with mode:
        Recorder(module).run(*inputs)


def _with_own_history(arguments: Any) -> Any:
    """A write in place would add to a tensor's autograd history, and that cannot be undone."""
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    if not torch.is_grad_enabled() or not tensors:
        return arguments
    copies = {id(each): each if each.is_leaf and each.requires_grad else _alias(each) for each in tensors}
    return tree_map_only(torch.Tensor, lambda each: copies[id(each)], arguments)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """A stand-in for `tensor`, with its marks from `mark_dynamic` and the like, so that one graph serves both."""
    if tensor.is_nested or not tensor.is_floating_point():
        return tensor
    alias = tensor.clone() if tensor.requires_grad else tensor.detach()
    vars(alias).update(vars(tensor))
    return alias
