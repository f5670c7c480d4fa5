"""Gradient clipping over sparse, dense and sharded gradients together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.distributed import local_part
from jagfuse.ir.compat.tensors import sparse_parts
from jagfuse.kernels import targets
from jagfuse.kernels.tables.coalesced import is_coalesced
from jagfuse.kernels.tables.launcher import SparseRows
from jagfuse.kernels.tables.lookup import sparse_gradient
from jagfuse.kernels.tables.shards import shard_groups
from jagfuse.kernels.tables.step import coalesce


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for table and dense parameters together. Returns the total norm.

    If some tables are sharded, every rank must call it, and all get the same norm.
    """
    given, norm_type = [parameters] if isinstance(parameters, Tensor) else list(parameters), float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, but is {norm_type}")
    sparse: list[Any] = [parameter for parameter in given if parameter.grad is not None and parameter.grad.is_sparse]
    _coalesce(sparse)
    by_groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for parameter in given:
        values = by_groups[tuple(shard_groups(parameter))]
        if (gradient := parameter.grad) is not None:
            values.append(sparse_parts(gradient)[1] if gradient.is_sparse else local_part(gradient))
    if not given:
        return torch.tensor(0.0)

    total = _norm(
        [_whole_norm(values, groups, norm_type, given[0].device) for groups, values in by_groups.items()], norm_type
    )
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the total norm of order {norm_type} is {float(total)}, so the gradients cannot be clipped")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for values in by_groups.values():
        for part in values:
            part.mul_(factor.to(part.device))
    for (
        table
    ) in sparse:  # Only values were written to. Made anew, a gradient tells the step that its rows are in order.
        table.grad = sparse_gradient(SparseRows(*sparse_parts(table.grad)), table.shape)
    return total


def _norm(parts: Sequence[Tensor], order: float) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(list(parts)), order)


def _whole_norm(values: Sequence[Tensor], groups: Sequence[Any], order: float, device: torch.device) -> Tensor:
    norms = [
        torch.linalg.vector_norm(part, order, dtype=torch.promote_types(part.dtype, torch.float32)).to(device)
        for part in values
        if part.numel()
    ]
    norm = _norm([torch.zeros((), device=device), *norms], order)
    for group in groups:
        # A gather, since a reduction by maximum need not pass a NaN on.
        everyone = [torch.empty((), dtype=torch.float64, device=device) for _ in range(group.size())]
        torch.distributed.all_gather(everyone, norm.double(), group=group)
        norm = _norm(everyone, order).to(norm.dtype)
    return norm


def _coalesce(parameters: Sequence[Any]) -> None:
    """A norm is of each row's whole gradient, so the values of a repeated row are summed first."""
    by_device = defaultdict(list)
    for parameter in parameters:
        if parameter.grad.sparse_dim() != 1 or parameter.grad.dense_dim() != 1:
            parameter.grad = parameter.grad.coalesce()
        elif not is_coalesced(parameter.grad, parameter):
            by_device[parameter.device].append(parameter)
    for device, tables in by_device.items():
        names = [f"sparse gradient {k}" for k in range(len(tables))]
        gradients = [SparseRows(*sparse_parts(table.grad)) for table in tables]
        summed = coalesce(names, [len(table) for table in tables], gradients, targets.resolve("auto", device))
        for table, rows in zip(tables, summed, strict=True):
            table.grad = sparse_gradient(rows, table.shape)
