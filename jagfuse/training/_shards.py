"""What an optimizer does for a table that is a DTensor: its state, and its part in a step.

It is imported late, so that a model that is not distributed loads no code that uses torch.distributed.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from jagfuse.ir.compat.distributed import local_part, mesh_without_groups
from jagfuse.kernels.distributed.columns import ColumnStep, join_columns
from jagfuse.kernels.tables.coalesced import is_coalesced
from jagfuse.kernels.tables.records import Rule
from jagfuse.kernels.tables.shards import group_along, own_part, spread_of
from jagfuse.kernels.tables.step import TableStep


def like_a_column(table: Any) -> Tensor:
    return _by_row(table, local_part(table).new_empty(len(local_part(table))))


def row_means(tensor: Any) -> Tensor:
    """If the tensor is sharded by columns, every rank must call it."""
    if spread_of(tensor).axis == 1:
        return tensor.full_tensor().mean(1)
    return _by_row(tensor, local_part(tensor).mean(1))


def _by_row(table: Any, held: Tensor) -> Tensor:
    """A value for each row, on every rank that holds any of that row."""
    mesh = table.device_mesh
    if own_part(table) is None:
        mesh = mesh_without_groups(mesh, mesh.mesh[..., :1], mesh.mesh_dim_names)  # Leaves this rank out.
    placements = [Replicate() if each.is_shard(1) else each for each in table.placements]
    return DTensor.from_local(held, mesh, placements, shape=table.shape[:1], stride=(1,))


def local_steps(rule: Rule, steps: Sequence[TableStep], target: str) -> list[TableStep]:
    """The steps of the parts that this rank holds. If a table is sharded by columns, every rank must call it."""
    found, by_group = [], defaultdict(list)
    for step in steps:
        if (spread := spread_of(step.table)).splits_columns:
            local = _local(step)._replace(
                is_coalesced=step.gradient.is_sparse and is_coalesced(step.gradient, step.table)
            )
            by_group[group_along(step.table)].append(ColumnStep(local, spread.holders, step.table.shape[1]))
        else:
            found.append(_local(step))
    for group, members in by_group.items():
        found += join_columns(rule, members, group, target)
    return [step for step in found if step.table.numel()]


def _local(step: TableStep) -> TableStep:
    table, gradient, *states = map(local_part, (step.table, step.gradient, *step.states))
    if (own := own_part(step.table)) is None:
        table = table.detach().view(0, step.table.shape[1])
        return step._replace(table=table, gradient=gradient if gradient.is_sparse else table)
    rows, columns = own
    local = step._replace(
        table=table, gradient=gradient, states=states, first_row=rows.start, first_column=columns.start
    )
    if gradient.is_sparse and spread_of(step.table).splits_columns:
        return local.with_rows(step.rows._replace(values=step.rows.values[:, columns]), step.is_coalesced)
    return local
