"""What a loop body calls where torch cannot trace one of its own functions on a size that depends on data.

A stand-in takes the function's arguments, and is written with operators that can be traced. If there is none, or it
gives NotImplemented, the shapes of the results are found by `probing`, and the function runs row by row.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from jagfuse.ir.by_row import function_named
from jagfuse.ir.compat.dispatch import is_fake
from jagfuse.ir.compat.trees import tree_leaves, tree_map_only
from jagfuse.ir.stand_ins import layers, operators, recurrent
from jagfuse.ir.stand_ins.probing import probed
from jagfuse.ir.stand_ins.table import STAND_INS
from jagfuse.ir.symbols import SYMBOLIC

__all__ = ["STAND_INS", "layers", "operators", "recurrent", "torch_call"]


def torch_call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The function of torch called `name`. On real tensors it is that function itself."""
    function = function_named(name)
    if not any(isinstance(each, SYMBOLIC) or is_fake(each) for each in tree_leaves((args, kwargs))):
        return function(*args, **kwargs)
    stand_in = STAND_INS.get(function)
    result = stand_in(*args, **kwargs) if stand_in and _takes(stand_in, args, kwargs) else NotImplemented
    # The tape does not look inside a marker. The copy shows it the results, to check and, under `no_grad`, to detach.
    return tree_map_only(Tensor, Tensor.clone, probed(name, args, kwargs)) if result is NotImplemented else result


def _takes(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
