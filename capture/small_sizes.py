"""Lets one exported graph serve batches of one row too, and rows with no items.

To choose a layout, torch asks whether a size is 0 or 1. What it chooses for larger sizes suits those too, so the
answers are not kept as guards. An answer that the program itself acts on is: that of an `if`, or of a `squeeze`.
"""

import contextlib
import threading
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

import sympy
from torch import fx

from jagfuse.ir.compat.export import with_sizes_from_zero, without_guards_on
from jagfuse.ir.compat.symbolic import functions
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.diagnostics import is_users
from jagfuse.ir.effects import name_of
from jagfuse.ir.row_loop import is_data_dependent
from jagfuse.ir.symbols import fake

# Files through which every question passes.
_MESSENGERS = ("/torch/fx/experimental/", "/torch/__init__.py", "/compat/export.py")
# Beside the user's own, the files that ask for the program: Dynamo's interpreter, and those that make guards.
_DECIDERS = ("/_dynamo/variables/", "/_dynamo/symbolic_convert.py", "/capture/whole.py", __file__)
# Functions that compare strides, to find their order or a view.
_ABOUT_STRIDES = ("argsort_sym.", "_compute_stride")


@contextlib.contextmanager
def serving_small_sizes() -> Iterator[None]:
    thread = threading.get_ident()
    with with_sizes_from_zero(), without_guards_on(lambda answer: threading.get_ident() == thread and _is_idle(answer)):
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


def _is_idle(answer: Any) -> bool:
    asker = _asker()
    if is_users(asker.co_filename) or any(name in asker.co_filename for name in _DECIDERS):
        return False
    return asker.co_qualname.startswith(_ABOUT_STRIDES) or _holds_when_large(answer)


def _asker() -> CodeType:
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    next(code for code in callers if code.co_filename.endswith("/compat/export.py"))
    return next(code for code in callers if not any(name in code.co_filename for name in _MESSENGERS))


def _holds_when_large(answer: Any) -> bool:
    def largest(*sizes: Any) -> Any:
        return functions.Max(*(each for each in sizes if each not in (0, 1)))

    return answer.replace(functions.Max, largest).replace(sympy.Ne, lambda *_: sympy.true) is sympy.true
