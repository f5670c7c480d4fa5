"""What an optimizer does for a table that is a DTensor: its state, and its part in a step."""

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
            gradient: Any = step.table.grad
            local = _local(step)._replace(is_coalesced=gradient.is_sparse and is_coalesced(gradient, step.table))
            by_group[group_along(step.table)].append(ColumnStep(local, spread.holders, step.table.shape[1]))
        else:
            found.append(_local(step))
    for group, members in by_group.items():
        found += join_columns(rule, members, group, target)
    return [step for step in found if step.table.numel()]


def _local(step: TableStep) -> TableStep:
    table, values, *states = map(local_part, (step.table, step.values, *step.states))
    if (own := own_part(step.table)) is None:
        numbers = None if step.numbers is None else step.numbers[:, :0]
        return step._replace(table=table.view(0, 0), values=table.view(0, 0), numbers=numbers)
    rows, columns = own
    if step.numbers is not None and spread_of(step.table).splits_columns:
        values = values[:, columns]
    return step._replace(table=table, values=values, states=states, first_row=rows.start, first_column=columns.start)
