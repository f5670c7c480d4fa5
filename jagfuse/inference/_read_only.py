"""A tensor that refuses writes, for values that are worked out on request, where a write would be lost."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import get_default_nowrap_functions

from jagfuse.ir.compat.dispatch import without_subclass_torch_function
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.compat.trees import tree_leaves, tree_map_only


class ReadOnly(Tensor):
    """Its views are read-only too. Whatever else is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with without_subclass_torch_function():
            if torch.compiler.is_compiling() or func in get_default_nowrap_functions():
                return func(*args, **(kwargs or {}))
            guarded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            versions, memory = [version_of(each) for each in guarded], [each.untyped_storage() for each in guarded]
            args, kwargs = tree_map_only(cls, lambda each: each.as_subclass(Tensor), (args, kwargs or {}))
            result = func(*args, **kwargs)
            if getattr(func, "__name__", "") == "__set__" or versions != [version_of(each) for each in guarded]:
                raise RuntimeError(
                    "the weight of a quantized table is a copy of its values, and cannot be written to; "
                    "change the float table and quantize it again"
                )

            def guard(tensor: Tensor) -> Tensor:
                is_view = tensor.layout == torch.strided and tensor.untyped_storage() in memory
                return tensor.as_subclass(cls) if is_view else tensor

            is_tensors = isinstance(result, Tensor) or type(result) is tuple
            return tree_map_only(Tensor, guard, result) if is_tensors else result
