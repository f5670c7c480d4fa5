"""Process groups, DTensors, DDP and the gradient scaler."""

import datetime
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def timeout_of(group: Any, device: torch.device) -> datetime.timedelta:
    return group._get_backend(device).options._timeout


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a DTensor, with no operator called. A plain tensor stands for itself."""
    return getattr(tensor, "_local_tensor", tensor)


def placed_like(table: Any, part: Tensor) -> Tensor:
    """A DTensor that is spread as `table` is, of which this rank holds `part`."""
    return type(table)(part, table._spec, requires_grad=False)


def placing_of(table: Any) -> Hashable:
    """The mesh, placements and shape of a DTensor, as one value that is quick to compare."""
    return table._spec


def mesh_without_groups(like: Any, ranks: Tensor, names: tuple[str, ...]) -> Any:
    """A mesh of `ranks` on the devices of the mesh `like`. To make it takes no collective."""
    mesh = type(like)(like.device_type, ranks, mesh_dim_names=names, _init_backend=False)
    mesh._dim_group_names = []  # Dynamo reads it.
    return mesh


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward is under way."""
    return DistributedDataParallel._active_ddp_module


def replicated_by(wrapper: DistributedDataParallel) -> list[nn.Parameter]:
    return wrapper._module_parameters


def hide_from_ddp(model: Any, hidden: Iterable[Any]) -> None:
    """Makes a DDP wrapper of `model` leave the parameters `hidden` alone."""
    hidden = set(hidden)
    for parameter in hidden:
        parameter._ddp_ignored = True
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in hidden]
    model._ddp_params_and_buffers_to_ignore = [
        *getattr(model, "_ddp_params_and_buffers_to_ignore", ()),
        *names,
        *(f".{name}" for name in names if "." not in name),
    ]


def wrap_overflow_check(wrap: Callable[[Any], Any]) -> None:
    """Replaces the method with which `GradScaler` unscales an optimizer's gradients, and finds overflows."""
    scaler: Any = torch.amp.GradScaler
    scaler._unscale_grads_ = wrap(scaler._unscale_grads_)
