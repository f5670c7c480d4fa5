"""Turns the bags of a model into row-wise shards."""

import warnings
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.utils.parametrize import is_parametrized

from jagfuse.distributed._bag import ShardedEmbeddingBag
from jagfuse.distributed._scaler import share_overflows
from jagfuse.ir.compat.distributed import hide_from_ddp, local_part
from jagfuse.ir.compat.modules import copy_gradient_hooks, has_gradient_hooks
from jagfuse.kernels.tables.claims import is_claimed
from jagfuse.kernels.tables.shards import block_rows

Model = TypeVar("Model", bound=nn.Module)


def shard(model: Model, mesh: DeviceMesh | None = None, *, average_gradients: bool = True) -> Model:
    """Shards every `nn.EmbeddingBag` of `model` by rows, in place, and returns the model.

    Each rank keeps its own block of its own copy of a table. What was built on the meta device is initialised.
    A 2-D mesh shards over its second dimension, and replicates the shards over its first.
    A table's gradient is that of the mean of the ranks' losses, as in DDP, or without `average_gradients` of their sum.
    """
    bags = _checked_bags(model)
    mesh = _checked_mesh(mesh, [*(bag.weight for bag in bags.values()), *model.parameters()])
    device = torch.device(mesh.device_type)
    shards: dict[nn.Parameter, nn.Parameter] = {}
    for name, bag in bags.items():
        whole = bag.weight
        is_new = whole not in shards
        if is_new:
            shards[whole] = _shard_of(whole, mesh, device)  # type: ignore[index,arg-type]
        # The module stays the same object, so its hooks and every other reference to it still hold.
        bag.__class__ = ShardedEmbeddingBag
        assert isinstance(bag, ShardedEmbeddingBag)
        bag.weight, bag._table_name = shards[whole], f"{name}.weight".lstrip(".")  # type: ignore[index]
        bag._group_name, bag._average_gradients = mesh.get_group(mesh.ndim - 1).group_name, average_gradients
        if is_new and whole.is_meta:
            bag.reset_parameters()
        if is_new and mesh.ndim == 2:  # As under DDP, replicas start from the first one's rows.
            dist.broadcast(local_part(bag.weight).detach(), group=mesh.get_group(0), group_src=0)
    _initialise_the_rest(model, device)
    share_overflows()

    hide_from_ddp(model, shards.values())
    return model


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


def _checked_bags(model: nn.Module) -> dict[str, nn.EmbeddingBag]:
    """Refuses before anything is changed."""
    bags = {name: module for name, module in model.named_modules() if isinstance(module, nn.EmbeddingBag)}
    if not bags:
        raise ValueError("shard found no nn.EmbeddingBag in the model")
    others = {
        parameter: f"{name}.{key}".lstrip(".")
        for name, module in model.named_modules()
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if not (name in bags and key == "weight")
    }
    for name, bag in bags.items():
        if isinstance(bag.weight, DTensor):
            raise ValueError(f"table {name!r} is sharded already")
        if is_parametrized(bag) or not isinstance(bag.weight, nn.Parameter):
            raise ValueError(f"table {name!r} has a parametrization, or otherwise computes its weight from a whole one")
        if "forward" in vars(bag):
            raise ValueError(f"table {name!r} has a forward of its own, which would not know of the shards")
        if has_gradient_hooks(bag.weight):
            raise ValueError(
                f"table {name!r} has a hook on its weight, which would get only this rank's rows of the gradient; "
                "register the hook after shard"
            )
        if type(bag) is not nn.EmbeddingBag:
            raise ValueError(f"table {name!r} is a {type(bag).__name__}; only nn.EmbeddingBag itself can be sharded")
        if bag.max_norm is not None or bag.scale_grad_by_freq:
            raise ValueError(f"table {name!r} has max_norm or scale_grad_by_freq, which a sharded table cannot have")
        if bag.weight in others:
            raise ValueError(
                f"table {name!r} shares its weight with {others[bag.weight]!r}, which is not a bag's weight"
            )
        if is_claimed(bag.weight):
            message = f"jagfuse: table {name!r} has an optimizer, which will not train its shards; build it after shard"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return bags


def _shard_of(whole: nn.Parameter, mesh: DeviceMesh, device: torch.device) -> nn.Parameter:
    size = block_rows(len(whole), mesh.shape[-1])
    rows = whole.detach()[mesh.get_local_rank(mesh.ndim - 1) * size :][:size]
    device = whole.device if whole.device.type == device.type else device  # Such as a GPU that is not the current one.
    block = torch.empty(rows.shape, dtype=rows.dtype, device=device)
    if not whole.is_meta:
        block.copy_(rows)
    placements = [Replicate(), Shard(0)][-mesh.ndim :]
    table = DTensor.from_local(block, mesh, placements, run_check=False, shape=whole.shape, stride=(whole.shape[1], 1))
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
