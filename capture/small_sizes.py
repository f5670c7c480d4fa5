"""Lets one exported graph serve batches of one row too, and rows with no items.

To choose a layout, torch asks whether a size is 0 or 1. What it chooses for larger sizes suits those too, so the
answers are not kept as guards. An answer that the program itself acts on is: that of an `if`, or of a `squeeze`.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import sympy
from torch import fx
from torch._dynamo.variables.tensor import SymNodeVariable

from jagfuse.ir.compat.export import with_sizes_from_zero, without_guards_on
from jagfuse.ir.compat.symbolic import functions
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.effects import name_of
from jagfuse.ir.row_loop import is_data_dependent
from jagfuse.ir.symbols import fake

_BRANCH = SymNodeVariable.evaluate_expr.__code__
# How many calls lie at most between a branch and the question that it asks.
_BRANCH_DEPTH = 12


@contextlib.contextmanager
def serving_small_sizes() -> Iterator[None]:
    thread = threading.get_ident()

    def is_idle(answer: Any) -> bool:
        return threading.get_ident() == thread and _holds_when_large(answer) and not _is_for_a_branch()

    with with_sizes_from_zero(), without_guards_on(is_idle):
        yield


def guard_squeezes(module: fx.GraphModule) -> None:
    """A dimension that `squeeze` has kept must never be 1."""
    for node in (node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes):
        if name_of(node) in ("squeeze", "squeeze_"):
            shape = fake(node.all_input_nodes[0]).shape
            dims = [each for each in tree_leaves((node.args, node.kwargs)) if type(each) is int]
            for size in [shape[dim] for dim in dims if shape] if dims else shape:
                if not is_data_dependent(size) and size != 1:
                    check_that(size != 1)


def _holds_when_large(answer: Any) -> bool:
    general = answer.replace(functions.Max, lambda *sizes: functions.Max(*(each for each in sizes if each not in (0, 1))))
    return general.replace(sympy.Ne, lambda *_: sympy.true) is sympy.true


def _is_for_a_branch() -> bool:
    frame: Any = inspect.currentframe()
    for _ in range(_BRANCH_DEPTH):
        if (frame := frame.f_back).f_code is _BRANCH:
            return True
    return False
