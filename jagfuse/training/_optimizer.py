"""What the table optimizers share: claiming tables, the step, and checkpoints."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from jagfuse.ir.options import Options, Target
from jagfuse.kernels.tables.claims import claim
from jagfuse.kernels.tables.records import Rule
from jagfuse.kernels.tables.shards import is_sharded, spread_like
from jagfuse.kernels.tables.step import Settings, Steps, apply_step, state_type
from jagfuse.training._steps import Learning, by_device, table_names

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
        return _by_row(table.detach(), is_mean=False) if self.rule == Rule.row_wise_adagrad else table.detach()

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
                name = table_names(group, len(self.param_groups))[k]
                raise ValueError(
                    f"{type(self).__name__} updates embedding tables, but {name} "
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
        groups, states = list[Steps](), list[dict[str, Any]]()
        for number, group in enumerate(self.param_groups):
            self._check_settings(group, number)
            if (learning := Learning(number, group)).tables:
                states += (own := self._states_of(learning.tables, group))
                groups.append(
                    learning.steps(own, self.state_names, functools.partial(self._settings, group), self.target)
                )
        with torch.no_grad():
            for steps, target in by_device(self.rule, groups, self.target):
                apply_step(self.rule, steps, target)
        for state in states:
            state["step"] += 1
        for steps in groups:
            torch.autograd.graph.increment_version(steps.tables)
        return loss

    def _states_of(self, tables: Sequence[Tensor], group: dict[str, Any]) -> list[dict[str, Any]]:
        if not all(states := [self.state[table] for table in tables]):
            for table, state in zip(tables, states, strict=True):
                state |= {} if state else self._new_state(table, group)  # As in torch, cleared state starts afresh.
        return states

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
                    yield table, self._checked_state(table, state, table_names(own, number)[k], is_torchs)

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
                own = _by_row(own, is_mean=True)
            state[name] = spread_like(self._like_state(table), own).clone()
        return state


def _by_row(tensor: Tensor, is_mean: bool) -> Tensor:
    """A value for each row of a table or of its state: the row's mean, or any."""
    if not is_sharded(tensor):
        return tensor.mean(1) if is_mean else tensor[:, 0]
    from jagfuse.training._shards import like_a_column, row_means

    return row_means(tensor) if is_mean else like_a_column(tensor)
