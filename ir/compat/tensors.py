"""The parts of a tensor that have no public name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_known_dense
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

from jagfuse.ir.compat.dispatch import below_autograd


def version_of(tensor: Tensor) -> int:
    """How often `tensor` was written. An inference tensor does not count, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share a storage, while one of them is alive. It works for fake tensors too."""
    return tensor.untyped_storage()._cdata


def has_base(tensor: Tensor) -> bool:
    """Whether autograd knows it as a view."""
    return tensor._base is not None


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values as they are stored. The public methods refuse a tensor that is not marked coalesced."""
    return tensor._indices(), tensor._values()


def stored_parts(tensors: Sequence[Tensor]) -> tuple[list[Tensor | None], list[Tensor]]:
    """The `sparse_parts` of each, untracked, which is three times as fast. A dense tensor has only values."""
    with below_autograd():
        return (
            [each._indices() if each.is_sparse else None for each in tensors],
            [each._values() if each.is_sparse else each for each in tensors],
        )


def nested_values(nested: Any) -> Tensor:
    """The values of a jagged nested tensor, with no operator called."""
    return nested._values


def ragged_dim(nested: Any) -> int:
    return nested._ragged_idx
