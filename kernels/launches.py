"""The operators that launch kernels from a graph.

Their first argument is the kernel's description. So a graph that comes out of Inductor's cache in another process
needs nothing else to run. Inputs beyond those that a kernel reads only make it come after other launches.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.runtime import is_watched, shorten
from jagfuse.ir.tables import Plan
from jagfuse.kernels.row_kernel import RowKernel
from jagfuse.kernels.row_launchers import CppLauncher, TritonLauncher
from jagfuse.kernels.tables.operator import LookupOperator

_SIGNATURE = "(str kernel, Tensor[] inputs, SymInt[] sizes) -> Tensor[]"
_REAL = (Tensor, torch.nn.Parameter)
_library = torch.library.Library("jagfuse", "FRAGMENT")
_dispatchers: dict[str, Any] = {}


@functools.cache
def launcher_for(description: str) -> Any:
    if description.startswith("["):  # A plan is a list, and a row kernel a dict.
        return LookupOperator.parse(description)
    kernel = RowKernel.parse(description)
    return CppLauncher(kernel) if kernel.target == "cpp" else TritonLauncher(kernel)


def prepare(kernel: RowKernel) -> str:
    """The description to pass to an operator. C++ starts to compile now, beside the rest of the graph."""
    launcher_for(description := kernel.description()).warm_up()
    return description


def for_lookup(plan: Plan) -> tuple[Any, str, list[int]]:
    """The operator, the description and the sizes that launch a grouped lookup on the CPU."""
    lookup = LookupOperator(plan)
    return _LAUNCH, lookup.description(), lookup.words


def bind(op: Any, description: str) -> Callable[[list[Tensor], list[int]], list[Tensor]]:
    """`op` for one kernel. The dispatcher takes longer than a small kernel, and only tracing and profiling need it."""
    run, dispatch = launcher_for(description).__call__, _dispatchers[op.name()]

    def launch(inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
        if inputs and type(inputs[0]) in _REAL and not is_watched():
            return run(inputs, sizes)
        return dispatch(description, inputs, sizes)

    return launch


def _define(name: str, *tags: torch.Tag) -> Any:
    _library.define(name + _SIGNATURE, tags=(torch.Tag.needs_fixed_stride_order, *tags))
    _library.impl(name, lambda kernel, inputs, sizes: launcher_for(kernel)(inputs, sizes), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"jagfuse::{name}", lambda kernel, inputs, sizes: launcher_for(kernel).allocate(inputs, sizes)
    )
    op = getattr(torch.ops.jagfuse, name).default
    bound = functools.cache(functools.partial(bind, op))

    def past_the_dispatcher(dispatch: Any) -> Any:
        _dispatchers[op.name()] = dispatch
        return lambda kernel, inputs, sizes: bound(kernel)(inputs, sizes)

    shorten(op, past_the_dispatcher)
    return op


_LAUNCH = _define("launch")
_LAUNCH_CHECKS = _define("launch_checks")
_LAUNCH_AND_WAIT = _define("launch_and_wait", torch.Tag.cudagraph_unsafe)
# A kernel that holds a requirement must run even if nothing reads its results.
CHECKING: tuple[Any, ...] = tuple(map(torch.fx.node.has_side_effect, (_LAUNCH_CHECKS, _LAUNCH_AND_WAIT)))
OPERATORS = (_LAUNCH, *CHECKING)


def operator_for(kernel: RowKernel, has_requirements: bool) -> Any:
    """A launch that reads its status back from a GPU must stay out of CUDA graphs."""
    if kernel.failures and torch.device(kernel.device).type == "cuda":
        return _LAUNCH_AND_WAIT
    return _LAUNCH_CHECKS if has_requirements else _LAUNCH
