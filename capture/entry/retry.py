"""Lets a batched graph give up at run time, so that the code as written can run instead."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import checkpoint

from jagfuse.capture import records
from jagfuse.capture.entry import generators, lists
from jagfuse.ir.by_row import by_row
from jagfuse.ir.compat.operators import operator_behind
from jagfuse.ir.compat.tensors import has_base, version_of
from jagfuse.ir.diagnostics import Journal, UnbatchedLoopError, log
from jagfuse.ir.effects import is_collective
from jagfuse.ir.errors import AssumptionFailed, CheckFailed, report_bug
from jagfuse.ir.exchange import sharded_bag
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake

_FALLIBLE = (ops.require, ops.take, ops.put, ops.broadcast, ops.reduce, operator_behind(by_row).overloadpacket)
# Checkpointing ends a recomputation by raising this through it.
_NOT_A_FAILURE = getattr(checkpoint, "_StopRecomputationError", ())

# Dynamo and Inductor check what they assume of a number read from data, and name its symbol if that fails.
_ABOUT_A_SYMBOL = re.compile(r"\b(u|zuf)\d+\b")
_SPLIT_SIZES = re.compile(r"sum exactly to .*split_sizes=(\[[\d, ]*\])")

FIRST_VERSION = "jagfuse_first_version"
"""The key, in an input's `meta`, of its fake tensor's version before the graph ran."""


class Retry(Exception):
    """The compiled graph has given up and left its inputs as they were. Its `args` are the cause and `strict`."""


def written_inputs(module: fx.GraphModule) -> list[int]:
    """The positions of the inputs that the graph may change."""
    return [at for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if _is_written(node)]


def _is_written(node: fx.Node) -> bool:
    tensor = fake(node)
    return isinstance(tensor, torch.Tensor) and (
        tensor.is_inference() or version_of(tensor) > node.meta.get(FIRST_VERSION, 0)
    )


def may_retry(module: fx.GraphModule, has_other_checks: bool) -> bool:
    """Whether the graph can fail, and can then be run again. A collective cannot be taken back."""
    nodes = [node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes]
    communicates = any(is_collective(node) or "c10d" in str(node.target) for node in nodes)
    may_fail = any(getattr(node.target, "overloadpacket", None) in _FALLIBLE for node in nodes)
    return not communicates and (has_other_checks or may_fail)


def needs_passes(module: fx.GraphModule) -> bool:
    """Whether the graph looks up a sharded table, which it cannot do as it was written."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    return any(node.target is sharded_bag for graph in graphs for node in graph.nodes)


def run_as_written(
    function: Callable[..., Any], args: Any, kwargs: Any, journal: Journal, cause: Exception, strict: bool
) -> Any:
    """If the original runs, and `cause` was not a failed check, the compiled code was at fault."""
    log.info("%s runs as written on this call: %s", function.__qualname__, cause)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        records.retried(journal, str(cause))
        if sizes := _SPLIT_SIZES.search(str(error)):
            hint = f": {cause}" if "jagfuse.ops" in str(cause) else ""
            error.args = (f"{error}\nThe sizes add up to {sum(json.loads(sizes[1]))}{hint}",)
        raise
    is_check = isinstance(cause, CheckFailed) or (type(cause) is RuntimeError and _ABOUT_A_SYMBOL.search(str(cause)))
    doing = f"running the compiled {function.__qualname__}"
    records.retried(journal, str(cause) if is_check else report_bug(cause, doing, strict).reason)
    return result


def giving_up(
    graph: Callable[..., Any], changed: Sequence[int], drawn: Sequence[torch.Generator], strict: bool
) -> Callable[..., Any]:
    """Makes any failure of `graph` a `Retry`. It writes the inputs at `changed`, and may draw from `drawn`."""

    def run(*args: Any) -> Any:
        saved = [(args[place], args[place].clone(), args[place].grad_fn) for place in changed]
        restore_generators = generators.saving(drawn, args) if drawn else None
        try:
            if changed:
                _require_no_aliases(args, changed)
            results = graph(*args)
            for place in changed:
                _require_a_gradient(args[place])
            return results
        except _NOT_A_FAILURE:
            raise
        except Exception as error:
            for each in saved:
                _restore(*each)
            if restore_generators:
                restore_generators()
            if strict and isinstance(error, AssumptionFailed):
                raise UnbatchedLoopError(f"a row loop cannot be batched for this input: {error}") from error
            raise Retry(error, strict) from None

    return run


def _restore(tensor: torch.Tensor, copy: torch.Tensor, history: Any) -> None:
    """A write that autograd has recorded is undone there too, or its gradient would count twice."""
    if tensor.grad_fn is history:
        tensor.data.copy_(copy.detach())
    else:
        (tensor if has_base(tensor) else tensor.detach_()).copy_(copy)


def _require_a_gradient(marks: torch.Tensor) -> None:
    """Results were traced to require a gradient, which they do not if they came from a list's frozen items alone."""
    learns = getattr(marks, lists.WHO_LEARNS, None)
    if learns and not any(itertools.compress(learns, marks.tolist())):
        raise AssumptionFailed("no row uses an item that requires a gradient")


def _require_no_aliases(args: Sequence[Any], changed: Sequence[int]) -> None:
    """Dynamo does not guard against an input, or a packed item, that comes to share memory with one that is written."""
    tensors = [*args, *(item for arg in args for item in getattr(arg, lists.ITEMS, ()))]
    memory = [
        each.untyped_storage().data_ptr()
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout == torch.strided
        else 0
        for each in tensors
    ]
    if any(memory[place] and memory.count(memory[place]) > 1 for place in changed):
        raise AssumptionFailed("an argument that is written shares memory with another")
