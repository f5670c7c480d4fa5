"""What the table optimizers share: claiming tables, the step, and checkpoints."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from jagfuse.ir.options import Options, Target
from jagfuse.kernels import targets
from jagfuse.kernels.tables.claims import claim
from jagfuse.kernels.tables.coalesced import is_coalesced
from jagfuse.kernels.tables.records import Rule
from jagfuse.kernels.tables.shards import is_sharded, spread_like
from jagfuse.kernels.tables.step import Settings, Steps, apply_step, state_type

FORMAT_VERSION = 1

_TOUCHES_EVERY_ROW = "it would change rows that the batch did not use"
# What torch's optimizers read from a group, and these cannot honour. `foreach` and `fused` change no result.
_REFUSED = {
    "momentum": _TOUCHES_EVERY_ROW,
    "nesterov": _TOUCHES_EVERY_ROW,
    "amsgrad": "it keeps no running maximum",
    "differentiable": "autograd does not see its kernel",
}
# A group has these only if they were set. torch.distributed.checkpoint demands every key of a group from what it
# loads, and format 1 has checkpoints without them.
_OPTIONAL = {"weight_decay": 0.0, "maximize": False, "stochastic_rounding": True}


class TableOptimizer(torch.optim.Optimizer):
    """While it exists, compiled lookups give its tables sparse gradients, whatever their `sparse` says."""

    rule: ClassVar[Rule]
    state_names: ClassVar[tuple[str, ...]] = ()
    torch_twin: ClassVar[tuple[str, str]]
    """The class of torch's whose state this one can take over, and a setting that tells its groups from others."""

    def __init__(
        self,
        params: ParamsT,
        target: Target,
        weight_decay: float,
        maximize: bool,
        stochastic_rounding: bool,
        **defaults: Any,
    ) -> None:
        defaults |= {"weight_decay": weight_decay, "maximize": maximize, "stochastic_rounding": stochastic_rounding}
        for name, value in defaults.items():
            if name != "betas" and not value >= 0:
                raise ValueError(f"{name} must not be negative, but is {value}")
        self.target = Options(target).target
        defaults = {name: value for name, value in defaults.items() if _OPTIONAL.get(name) != value}
        # Kept in the groups, since torch.distributed.checkpoint stores nothing but those and the state.
        super().__init__(params, defaults | {"algorithm": self.rule.name, "format_version": FORMAT_VERSION})

    def _settings(self, group: dict[str, Any], step: int) -> Settings:
        """Those of the update that is a table's `step`-th."""
        sign, decay = -1.0 if group.get("maximize") else 1.0, float(group.get("weight_decay", 0.0))
        return Settings(float(group["lr"]), sign=sign, decay=decay)

    def _initial_value(self, group: dict[str, Any]) -> float:
        return 0.0

    def _like_state(self, table: Tensor) -> Tensor:
        if self.rule != Rule.row_wise_adagrad:
            return table.detach()
        return _shards().like_a_column(table) if is_sharded(table) else table.detach()[:, 0]

    def _new_state(self, table: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        like, value = self._like_state(table), self._initial_value(group)
        return {"step": 0} | {name: torch.full_like(like, value, dtype=state_type(table)) for name in self.state_names}

    def _check_settings(self, group: dict[str, Any], number: int) -> None:
        if not group.get("weight_decay", 0.0) >= 0:
            raise ValueError(f"weight_decay must not be negative, but group {number} has {group['weight_decay']}")
        for name, reason in _REFUSED.items():
            if group.get(name):
                raise ValueError(
                    f"group {number} has {name}={group[name]}, which jagfuse's {type(self).__name__} cannot apply: "
                    f"{reason}; remove it, or give those tables to a torch.optim optimizer"
                )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # For anything else, torch has a message.
            self._check_settings(param_group, len(self.param_groups))
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for k, table in enumerate(group["params"]):
            if table.dim() != 2 or not table.is_floating_point():
                self.param_groups.pop()
                raise ValueError(
                    f"{type(self).__name__} updates embedding tables, but {_names(group, len(self.param_groups))[k]} "
                    f"is {tuple(table.shape)} {table.dtype}; give the other parameters to a torch.optim optimizer"
                )
        if len(set(group["params"])) < len(group["params"]):
            self.param_groups.pop()
            raise ValueError("a table appears more than once in a parameter group")
        for table in group["params"]:
            self.state[table] = self._new_state(table, group)
        claim(self, group["params"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"target": self.target}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "target" in state:  # A copy, not `load_state_dict`.
            claim(self, [table for group in self.param_groups for table in group["params"]])

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for number, group in enumerate(self.param_groups):
            self._check_settings(group, number)
        found = [*filter(None, itertools.starmap(self._steps_of, enumerate(self.param_groups)))]
        if not found:
            return loss
        steps = found[0][0] if len(found) == 1 else Steps.of(step for own, _ in found for step in own.apart())
        with torch.no_grad():
            for own, target in self._by_device(steps):
                apply_step(self.rule, own, target)
        for state in itertools.chain(*(states for _, states in found)):
            state["step"] += 1
        torch.autograd.graph.increment_version(steps.tables)
        return loss

    def _steps_of(self, number: int, group: dict[str, Any]) -> tuple[Steps, list[dict[str, Any]]] | None:
        """The steps of a group's tables that have a gradient, if any, and their states."""
        every_gradient = [table.grad for table in group["params"]]
        if not (places := [k for k, gradient in enumerate(every_gradient) if gradient is not None]):
            return None
        columns: tuple[Sequence[Any], ...] = _names(group, number), group["params"], every_gradient
        names, tables, gradients = (
            columns if len(places) == len(every_gradient) else ([each[k] for k in places] for each in columns)
        )
        if not all(states := [self.state[table] for table in tables]):
            for table, state in zip(tables, states, strict=True):
                state |= {} if state else self._new_state(table, group)  # As in torch, cleared state starts afresh.
        count, taken = len(tables), [state["step"] for state in states]
        kept = [*zip(*([state[key] for state in states] for key in self.state_names), strict=True)] or [()] * count
        settings = {before: self._settings(group, before + 1) for before in set(taken)}
        is_stochastic = group.get("stochastic_rounding", True)
        seeds = _seeds(number, places, taken) if is_stochastic else [-1] * count
        # The C++ kernel finds that out faster than Python can.
        is_asked = self.target == "triton" or not tables[0].is_cpu
        are_sorted = [*map(_is_sorted, gradients, tables)] if is_asked else [False] * count
        whole = [0] * count, [0] * count, [None] * count
        return Steps(
            names, tables, gradients, kept, [*map(settings.__getitem__, taken)], seeds, are_sorted, *whole
        ), states

    def _by_device(self, steps: Steps) -> Iterator[tuple[Steps, str]]:
        """What this rank holds of `steps` on each device, and the target for it."""
        devices = dict.fromkeys([table.device for table in steps.tables])
        is_plain = len(devices) == 1 and set(map(type, steps.tables)) == {torch.nn.Parameter}
        for device in devices:
            target = targets.resolve(self.target, device)
            if is_plain:
                yield steps, target
                continue
            here = [step for step in steps.apart() if step.table.device == device]
            held = [step for step in here if not is_sharded(step.table)]
            if sharded := [step for step in here if is_sharded(step.table)]:
                held += _shards().local_steps(self.rule, sharded, target)
            if held:
                yield Steps.of(held), target

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own checkpoints and its torch twin's. Refuses one that does not fit, and then changes nothing."""
        saved: dict[Tensor, dict[str, Any]] = {}

        def check(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            groups = self._checked_groups(given["param_groups"])
            saved.update(self._checked_states(given))
            return given | {"param_groups": groups}

        def restore(_: Any) -> None:
            """torch casts state to its parameter's type, which for a half-precision table would lose most of it."""
            for table, state in saved.items():
                self.state[table] |= state

        # Innermost among the hooks, so that the user's decide what is loaded, and see all of it afterwards.
        with self.register_load_state_dict_pre_hook(check), self.register_load_state_dict_post_hook(restore, True):
            super().load_state_dict(state_dict)

    def _checked_groups(self, groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """The checkpoint's groups, with this optimizer's settings where it names none."""
        sizes = [[len(group["params"]) for group in each] for each in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the checkpoint's groups hold {sizes[0]} tables, but this optimizer's hold {sizes[1]}")
        twin, telltale = self.torch_twin
        for number, group in enumerate(groups):
            if (version := group.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
                raise ValueError(
                    f"the checkpoint has format version {version}, but this jagfuse reads {FORMAT_VERSION}"
                )
            algorithm = group.get("algorithm", self.rule.name if telltale in group else "another optimizer")
            if algorithm != self.rule.name:
                raise ValueError(
                    f"the checkpoint is from {algorithm}, but this optimizer is {self.rule.name}, "
                    f"and takes over only from torch.optim.{twin}"
                )
            self._check_settings(group, number)
        return [own | group for own, group in zip(self.param_groups, groups, strict=True)]

    def _checked_states(self, state_dict: dict[str, Any]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        for number, (group, own) in enumerate(zip(state_dict["param_groups"], self.param_groups, strict=True)):
            for k, (key, table) in enumerate(zip(group["params"], own["params"], strict=True)):
                state, is_torchs = state_dict["state"].get(key, {}), "algorithm" not in group
                if is_torchs and not (state and self.state_names):  # torch makes state at the first step, or never.
                    yield table, self._new_state(table, own | group)
                else:
                    yield table, self._checked_state(table, state, _names(own, number)[k], is_torchs)

    def _checked_state(self, table: Tensor, saved: dict[str, Any], table_name: str, is_torchs: bool) -> dict[str, Any]:
        if missing := [name for name in ("step", *self.state_names) if name not in saved]:
            raise ValueError(f"the checkpoint has no {missing[0]!r} for {table_name}")
        state: dict[str, Any] = {"step": int(saved["step"])}
        expected = table.shape if is_torchs else self._like_state(table).shape
        for name in self.state_names:
            if saved[name].shape != expected:
                raise ValueError(
                    f"the checkpoint's {name!r} for {table_name} is {tuple(saved[name].shape)}, "
                    f"but that table needs {tuple(expected)}"
                )
            own = saved[name].to(table.device, state_type(table))
            if is_torchs and self.rule == Rule.row_wise_adagrad:
                own = _shards().row_means(own) if is_sharded(own) else own.mean(1)
            state[name] = spread_like(self._like_state(table), own).clone()
        return state


def _shards() -> ModuleType:
    """Imported late: a model that is not distributed loads no code that uses torch.distributed."""
    return importlib.import_module("jagfuse.training._shards")


def _is_sorted(gradient: Tensor, table: Tensor) -> bool:
    return gradient.is_sparse and is_coalesced(gradient, table)


def _seeds(number: int, places: Sequence[int], steps: Sequence[int]) -> list[int]:
    """For the rounding of tables in a group. They are the same on every rank, and after resuming."""
    return ((np.array(steps) + (np.array(places) + (number << 16)) * 0x9E3779B1) & 0xFFFF_FFFF).tolist()


def _names(group: dict[str, Any], number: int) -> Sequence[str]:
    return group.get("param_names") or _numbered(number, len(group["params"]))


@functools.lru_cache(maxsize=1024)
def _numbered(number: int, count: int) -> tuple[str, ...]:
    return tuple(f"parameter {k} of group {number}" for k in range(count))
