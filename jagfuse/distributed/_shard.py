"""Turns the tables of a model into shards."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.utils.parametrize import is_parametrized

from jagfuse.distributed._bag import ShardedEmbedding, ShardedEmbeddingBag
from jagfuse.distributed._gather import gather_for_all_ranks
from jagfuse.distributed._plan import ShardingPlan
from jagfuse.distributed._planner import TABLE_TYPES, Kinds, make_plan
from jagfuse.distributed._scaler import share_overflows
from jagfuse.ir.compat.distributed import hide_from_ddp, local_part, mesh_without_groups
from jagfuse.ir.compat.modules import copy_gradient_hooks, has_gradient_hooks
from jagfuse.kernels.tables.claims import is_claimed
from jagfuse.kernels.tables.shards import Spread, name_for_part

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    mesh: DeviceMesh | None = None,
    *,
    plan: Kinds | ShardingPlan | None = None,
    average_gradients: bool = True,
) -> Model:
    """Shards the tables of `model` in place, and returns the model.

    With no `plan`, every `nn.EmbeddingBag` is sharded by rows. A plan is what `make_plan` gives, or takes as `kinds`.
    Each rank keeps its own part of its own copy of a table. What was built on the meta device is initialised.
    A 2-D mesh shards over its second dimension, and replicates the shards over its first.
    A table's gradient is that of the mean of the ranks' losses, as in DDP, or without `average_gradients` of their sum.
    """
    tables = _checked_tables(model, _names_to_shard(model, plan))
    mesh = _checked_mesh(mesh, [*(table.weight for table in tables.values()), *model.parameters()])
    spreads = _checked_spreads(model, tables, plan, mesh.shape[-1])
    device, group = torch.device(mesh.device_type), mesh.get_group(mesh.ndim - 1)
    shards: dict[nn.Parameter, nn.Parameter] = {}
    for name, table in tables.items():
        whole = table.weight
        if is_new := whole not in shards:
            shards[whole] = _shard_of(whole, spreads[name], mesh, device)
        # The module stays the same object, so its hooks and every other reference to it still hold.
        table.__class__ = ShardedEmbeddingBag if isinstance(table, nn.EmbeddingBag) else ShardedEmbedding
        table.weight, table._table_name = shards[whole], f"{name}.weight".lstrip(".")
        table._group_name, table._average_gradients = group.group_name, average_gradients
        if is_new and whole.is_meta:
            table.reset_parameters()
        # As under DDP, replicas start from the first one's values.
        if is_new and spreads[name].is_replicated:
            dist.broadcast(local_part(table.weight).detach(), group=group, group_src=0)
        if is_new and mesh.ndim == 2 and group.rank() in spreads[name].holders:
            dist.broadcast(local_part(table.weight).detach(), group=mesh.get_group(0), group_src=0)
    _initialise_the_rest(model, device)
    share_overflows()
    gather_for_all_ranks()

    hide_from_ddp(model, shards.values())
    return model


def _names_to_shard(model: nn.Module, plan: Kinds | ShardingPlan | None) -> Collection[str]:
    types = nn.EmbeddingBag if plan is None else TABLE_TYPES
    names = [name for name, module in model.named_modules() if isinstance(module, types)]
    if not names:
        raise ValueError(f"shard found no nn.EmbeddingBag{'' if plan is None else ' or nn.Embedding'} in the model")
    if isinstance(plan, ShardingPlan):
        if strays := [name for name in plan.tables if name not in names]:
            raise ValueError(f"the plan names {strays[0]!r}, which is no table of the model")
        return plan.tables
    return [name for name in names if not isinstance(plan, Mapping) or plan.get(name, "auto") is not None]


def _checked_spreads(
    model: nn.Module, tables: dict[str, Any], plan: Kinds | ShardingPlan | None, ranks: int
) -> dict[str, Spread]:
    if plan is None:
        return dict.fromkeys(tables, Spread(0, tuple(range(ranks))))
    plan = plan if isinstance(plan, ShardingPlan) else make_plan(model, ranks, plan)
    if len(plan.loads) != ranks:
        raise ValueError(f"the plan was made for {len(plan.loads)} ranks, but tables are sharded over {ranks} here")
    for name, placement in plan.tables.items():
        if placement.shape != (shape := tuple(tables[name].weight.shape)):
            raise ValueError(f"the plan was made for a table {name!r} of {placement.shape}, but this one is {shape}")
    return {name: placement.spread for name, placement in plan.tables.items()}


def _checked_mesh(mesh: DeviceMesh | None, weights: Sequence[Tensor]) -> DeviceMesh:
    if mesh is None:
        if not dist.is_initialized():
            raise RuntimeError("shard needs a process group: call torch.distributed.init_process_group first")
        mesh = init_device_mesh(_device_type([weight.device.type for weight in weights]), (dist.get_world_size(),))
    if mesh.ndim > 2:
        raise ValueError(f"shard needs a mesh of (shards,) or (replicas, shards), but this one is {mesh.shape}")
    return mesh


def _device_type(held: Sequence[str]) -> str:
    """The first of `held` that the default group can exchange. Failing that, the one that the group was made for."""
    # `get_backend` says "undefined" for a group that torch chose. This is always like "cpu:gloo,cuda:nccl".
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    # gloo takes CUDA tensors too, but only by way of the CPU.
    native = ["cuda"] if torch.cuda.is_available() and backends.get("cuda") != "gloo" else []
    return next(kind for kind in (*held, *native, "cpu", *backends) if kind in backends)


def _checked_tables(model: nn.Module, names: Collection[str]) -> dict[str, Any]:
    """Refuses before anything is changed."""
    tables: dict[str, Any] = {name: model.get_submodule(name) for name in names}
    others = {
        parameter: f"{name}.{key}".lstrip(".")
        for name, module in model.named_modules()
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if not (name in tables and key == "weight")
    }
    for name, table in tables.items():
        if isinstance(table.weight, DTensor):
            raise ValueError(f"table {name!r} is sharded already")
        if obstacle := _obstacle(table, others):
            raise ValueError(f"table {name!r} {obstacle}. To leave it as it is, give it None in the plan")
        if is_claimed(table.weight):
            message = f"jagfuse: table {name!r} has an optimizer, which will not train its shards; build it after shard"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return tables


def _obstacle(table: Any, others: Mapping[nn.Parameter, str]) -> str:
    if is_parametrized(table) or not isinstance(table.weight, nn.Parameter):
        return "has a parametrization, or otherwise computes its weight from a whole one"
    if "forward" in vars(table):
        return "has a forward of its own, which would not know of the shards"
    if has_gradient_hooks(table.weight):
        return (
            "has a hook on its weight, which would get only this rank's part of the gradient; register it after shard"
        )
    if type(table) not in TABLE_TYPES:
        return f"is a {type(table).__name__}; only nn.EmbeddingBag and nn.Embedding themselves can be sharded"
    if table.max_norm is not None or table.scale_grad_by_freq:
        return "has max_norm or scale_grad_by_freq, which a sharded table cannot have"
    if table.weight in others:
        return f"shares its weight with {others[table.weight]!r}, which is not a sharded table's weight"
    return ""


def _shard_of(whole: nn.Parameter, spread: Spread, mesh: DeviceMesh, device: torch.device) -> nn.Parameter:
    rank, (_, width) = mesh.get_local_rank(mesh.ndim - 1), whole.shape
    if rank in spread.holders:
        own, axis = whole.detach()[spread.part(whole.shape, spread.holders.index(rank))], spread.axis
        ranks = mesh.mesh[..., list(spread.holders)]
    else:
        # On a rank outside a tensor's mesh, torch skips a whole foreach operation, also for the other tensors in it.
        # So this rank sees itself as the last of more ranks than there are columns.
        own, axis = whole.detach()[:, width:], 1
        ranks = torch.tensor([*range(-width, 0), dist.get_rank()], device="cpu").view([1, -1][-mesh.ndim :])
    device = whole.device if whole.device.type == device.type else device  # Such as a GPU that is not the current one.
    part = torch.empty(own.shape, dtype=own.dtype, device=device)
    if not whole.is_meta:
        part.copy_(own)
    placements = [Replicate(), Replicate() if axis is None else Shard(axis)][-mesh.ndim :]
    if len(spread.holders) < mesh.shape[-1]:
        spreads = [*(Spread(None, tuple(range(size))) for size in mesh.shape[:-1]), spread]
        mesh = mesh_without_groups(mesh, ranks, tuple(map(name_for_part, mesh.get_all_groups(), spreads)))
    table = DTensor.from_local(part, mesh, placements, run_check=False, shape=whole.shape, stride=(width, 1))
    parameter = nn.Parameter(table, whole.requires_grad)
    vars(parameter).update(vars(whole))
    return parameter


def _initialise_the_rest(model: nn.Module, device: torch.device) -> None:
    """A module on the meta device that has no `reset_parameters` stays there, for its owner to fill."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        tensors = [*own.values(), *module.buffers(recurse=False)]
        if tensors and all(tensor.is_meta for tensor in tensors) and hasattr(module, "reset_parameters"):
            module.to_empty(device=device, recurse=False).reset_parameters()  # type: ignore[operator]
            for name, parameter in own.items():
                if parameter not in made:
                    made[parameter] = getattr(module, name)
                    vars(made[parameter]).update(vars(parameter))
                    copy_gradient_hooks(parameter, made[parameter])
                setattr(module, name, made[parameter])  # Tied parameters stay tied.
