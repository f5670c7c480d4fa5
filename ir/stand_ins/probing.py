"""Finds the shapes that a function of torch gives when it cannot be traced on a size that depends on data.

It is traced on a few plain sizes instead. What that suggests is only a guess, which `ir/by_row.py` checks on every row.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from jagfuse.ir import row_loop
from jagfuse.ir.by_row import function_named, refuse_unrepeatable
from jagfuse.ir.compat.dispatch import FakeTensorMode, TorchDispatchMode, without_modes
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.compat.trees import tree_flatten, tree_leaves, tree_map, tree_unflatten
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import expression, memory

# Far apart, and neither a multiple of the other, so that a result that follows a size differs between them.
_EXAMPLES = (48, 181)


@row_loop.marker
def probed(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The function of torch called `name`, on one row."""
    leaves = tree_leaves((args, kwargs))
    sizes = [size for leaf in leaves for size in getattr(leaf, "shape", [leaf]) if isinstance(size, torch.SymInt)]
    trials = _trials(name, args, kwargs, sizes)

    def guess(found: Sequence[Any]) -> Any:
        if any(isinstance(each, torch.SymInt) for each in found):
            return row_loop.new_size()
        followed = (size for size in sizes if [_under(values, size) for values, _ in trials] == list(found))
        return next(followed, found[0] if len(set(found)) == 1 else None)

    columns = zip(*(tree_leaves(result) for _, result in trials), strict=True)
    results, fresh = [], dict[Any, Any]()
    for first, *others in columns:
        shape = []
        for found in zip(first.shape, *(each.shape for each in others), strict=True):
            size = guess(found)
            shape.append(fresh.setdefault(found, row_loop.new_size()) if size is None else size)
        like = torch.empty(shape, dtype=first.dtype, device=first.device, requires_grad=first.requires_grad)
        results.append(like.clone())
    return tree_unflatten(results, tree_flatten(trials[0][1])[1])


def _trials(name: str, args: Any, kwargs: Any, sizes: list[torch.SymInt]) -> list[tuple[dict[Any, int], Any]]:
    """For each example, the values of the symbols and the result. Sizes are taken to differ, unless they must not."""
    symbols = sorted({symbol for size in sizes for symbol in expression(size).free_symbols}, key=str)
    hints = {
        each: sizes[0].node.shape_env.backed_var_to_val[each] for each in symbols if not free_unbacked_symbols(each)
    }

    def trial(first: int, step: int) -> tuple[dict[Any, int], Any]:
        values = {symbol: first + step * place for place, symbol in enumerate(symbols)} | hints
        return values, _traced(name, args, kwargs, values)

    try:
        return [trial(first, 12) for first in _EXAMPLES]
    except (RuntimeError, ValueError):
        return [trial(first, 0) for first in _EXAMPLES]


def _under(values: dict[Any, int], size: Any) -> int:
    return int(expression(size).xreplace({symbol: sympy.Integer(value) for symbol, value in values.items()}))


def _traced(name: str, args: Any, kwargs: Any, values: dict[Any, int]) -> Any:
    def example(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _under(values, value) if isinstance(value, torch.SymInt) else value
        shape = [_under(values, size) for size in value.shape]
        return torch.empty(shape, dtype=value.dtype, device=value.device, requires_grad=value.requires_grad).clone()

    with without_modes(), FakeTensorMode(shape_env=ShapeEnv()), _OnlyRepeatable():
        args, kwargs = tree_map(example, (args, kwargs))
        result = function_named(name)(*args, **kwargs)
    given, made = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)], tree_leaves(result)
    if any(map(version_of, given)) or not all(isinstance(each, Tensor) for each in made):
        raise Declined(f"{name} changes an argument, or gives more than tensors")
    if len({*map(memory, [*given, *made])}) < len(given) + len(made):
        raise Declined(f"{name} gives a view")
    return result


class _OnlyRepeatable(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        refuse_unrepeatable(op, args, kwargs or {})
        return op(*args, **kwargs or {})
