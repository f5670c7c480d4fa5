"""Turns the bags of a model into row-wise shards."""

from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from jagfuse.distributed._bag import ShardedEmbeddingBag
from jagfuse.ir.table_shards import block_rows

Model = TypeVar("Model", bound=nn.Module)


def shard(model: Model, mesh: DeviceMesh | None = None, *, average_gradients: bool = False) -> Model:
    """Shards every `nn.EmbeddingBag` of `model` by rows, in place, and returns the model.

    Each rank keeps its own block of its own copy of a table. What was built on the meta device is initialised.
    A table's gradient is that of the sum of the ranks' losses, or with `average_gradients` of their mean, as in DDP.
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
        bag.weight, bag.table_name = shards[whole], f"{name}.weight".lstrip(".")  # type: ignore[index]
        bag.group_name, bag.average_gradients = mesh.get_group().group_name, average_gradients
        if is_new and whole.is_meta:
            bag.reset_parameters()
    _initialise_the_rest(model, device)

    sharded = set(shards.values())
    for table in sharded:
        table._ddp_ignored = True  # type: ignore[attr-defined]
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in sharded]
    ignored = [
        *getattr(model, "_ddp_params_and_buffers_to_ignore", ()),
        *names,
        *(f".{name}" for name in names if "." not in name),
    ]
    model._ddp_params_and_buffers_to_ignore = ignored  # type: ignore[assignment]
    return model


def _checked_mesh(mesh: DeviceMesh | None, weights: Sequence[Tensor]) -> DeviceMesh:
    if mesh is None:
        if not dist.is_initialized():
            raise RuntimeError("shard needs a process group: call torch.distributed.init_process_group first")
        mesh = init_device_mesh(_device_type([weight.device.type for weight in weights]), (dist.get_world_size(),))
    if mesh.ndim != 1:
        raise ValueError(f"shard needs a 1-D mesh, but this one has {mesh.ndim} dimensions; pass mesh[name]")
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
        parameter: name
        for name, module in model.named_modules()
        if name not in bags
        for parameter in module.parameters(recurse=False)
    }
    for name, bag in bags.items():
        if isinstance(bag.weight, DTensor):
            raise ValueError(f"table {name!r} is sharded already")
        if type(bag) is not nn.EmbeddingBag:
            raise ValueError(f"table {name!r} is a {type(bag).__name__}; only nn.EmbeddingBag itself can be sharded")
        if bag.max_norm is not None or bag.scale_grad_by_freq:
            raise ValueError(f"table {name!r} has max_norm or scale_grad_by_freq, which a sharded table cannot have")
        if bag.weight in others:
            raise ValueError(f"table {name!r} shares its weight with {others[bag.weight]!r}, which is not a bag")
    return bags


def _shard_of(whole: nn.Parameter, mesh: DeviceMesh, device: torch.device) -> nn.Parameter:
    size = block_rows(len(whole), mesh.size())
    rows = whole.detach()[mesh.get_local_rank() * size :][:size]
    block = torch.empty(
        rows.shape, dtype=rows.dtype, device=whole.device if whole.device.type == device.type else device
    )
    if not whole.is_meta:
        block.copy_(rows)
    table = DTensor.from_local(block, mesh, [Shard(0)], run_check=False, shape=whole.shape, stride=(whole.shape[1], 1))
    return nn.Parameter(table, whole.requires_grad)


def _initialise_the_rest(model: nn.Module, device: torch.device) -> None:
    """A module on the meta device that has no `reset_parameters` stays there, for its owner to fill."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        tensors = [*own.values(), *module.buffers(recurse=False)]
        if tensors and all(tensor.is_meta for tensor in tensors) and hasattr(module, "reset_parameters"):
            module.to_empty(device=device, recurse=False).reset_parameters()  # type: ignore[operator]
            for name, parameter in own.items():  # Tied parameters stay tied.
                setattr(module, name, made.setdefault(parameter, getattr(module, name)))
