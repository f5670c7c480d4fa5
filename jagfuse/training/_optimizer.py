"""What the table optimizers share: claiming tables, the step, and checkpoints."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from jagfuse.ir.compat.distributed import local_part
from jagfuse.ir.compat.tensors import sparse_parts
from jagfuse.ir.options import Options, Target
from jagfuse.kernels import targets
from jagfuse.kernels.tables.claims import claim
from jagfuse.kernels.tables.coalesced import is_coalesced
from jagfuse.kernels.tables.records import Rule
from jagfuse.kernels.tables.shards import first_row, is_sharded
from jagfuse.kernels.tables.step import Settings, TableStep, apply_step, state_type

FORMAT_VERSION = 1

_TOUCHES_EVERY_ROW = "it would change rows that the batch did not use"
# What torch's optimizers read from a group, and these cannot honour. `foreach` and `fused` change no result.
_REFUSED = {
    "weight_decay": _TOUCHES_EVERY_ROW,
    "momentum": _TOUCHES_EVERY_ROW,
    "nesterov": _TOUCHES_EVERY_ROW,
    "amsgrad": "it keeps no running maximum",
    "differentiable": "autograd does not see its kernel",
}


class TableOptimizer(torch.optim.Optimizer):
    """While it exists, compiled lookups give its tables sparse gradients, whatever their `sparse` says."""

    rule: ClassVar[Rule]
    state_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: ParamsT, target: Target, **defaults: Any) -> None:
        for name, value in defaults.items():
            if name != "betas" and not value >= 0:
                raise ValueError(f"{name} must not be negative, but is {value}")
        self.target = Options(target).target
        # Kept in the groups, since torch.distributed.checkpoint stores nothing but those and the state.
        super().__init__(params, defaults | {"algorithm": self.rule.name, "format_version": FORMAT_VERSION})

    def _settings(self, group: dict[str, Any], step: int) -> Settings:
        """The rate, eps and betas of the update that is a table's `step`-th."""
        return float(group["lr"]), 0.0, 0.0, 0.0

    def _initial_value(self, group: dict[str, Any]) -> float:
        return 0.0

    def _like_state(self, table: Tensor) -> Tensor:
        return table.detach()[:, 0] if self.rule == Rule.row_wise_adagrad else table.detach()

    def _new_state(self, table: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        like, value = self._like_state(table), self._initial_value(group)
        return {"step": 0} | {name: torch.full_like(like, value, dtype=state_type(table)) for name in self.state_names}

    def _check_settings(self, group: dict[str, Any], number: int) -> None:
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
                    f"{type(self).__name__} updates embedding tables, but {_name(group, len(self.param_groups), k)} "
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
        by_device: defaultdict[torch.device, list[TableStep]] = defaultdict(list)
        stepped, states = [], []
        with torch.no_grad():
            for number, group in enumerate(self.param_groups):
                for table, state, step in self._table_steps(group, number):
                    by_device[table.device].append(step)
                    stepped.append(table)
                    states.append(state)
            for device, steps in by_device.items():
                apply_step(self.rule, steps, targets.resolve(self.target, device))
        for state in states:
            state["step"] += 1
        torch.autograd.graph.increment_version(stepped)
        return loss

    def _table_steps(self, group: dict[str, Any], number: int) -> Iterator[tuple[Tensor, dict[str, Any], TableStep]]:
        """Each table of a group that has a gradient, with its state and its update."""
        self._check_settings(group, number)
        settings, maximize = functools.cache(functools.partial(self._settings, group)), group.get("maximize")
        for k, table in enumerate(group["params"]):
            if (values := table.grad) is None:
                continue
            if not (state := self.state[table]):  # As in torch, to clear the state starts the table afresh.
                state |= self._new_state(table, group)
            rows, kept, start, numbers, is_sorted = table, [state[key] for key in self.state_names], 0, None, False
            if values.is_sparse:
                # The C++ kernel finds that out faster than Python can.
                is_sorted = (self.target == "triton" or not table.is_cpu) and is_coalesced(values, table)
                numbers, values = sparse_parts(values)
            if type(table) is not torch.nn.Parameter and is_sharded(table):
                start = first_row(table)
                rows, values, *kept = map(local_part, (table, values, *kept))
            name, values = _name(group, number, k), -values if maximize else values
            yield (
                table,
                state,
                TableStep(name, rows, values, numbers, kept, start, settings(state["step"] + 1), is_sorted),
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuses a checkpoint that does not fit, and then changes nothing."""
        saved: dict[Tensor, dict[str, Any]] = {}

        def check(_: Any, given: dict[str, Any]) -> None:
            saved.update(self._checked_states(given))

        def restore(_: Any) -> None:
            """torch casts state to its parameter's type, which for a half-precision table would lose most of it."""
            for table, state in saved.items():
                own = {name: state[name].to(table.device, state_type(table), copy=True) for name in self.state_names}
                self.state[table] |= own | {"step": int(state["step"])}

        # Innermost among the hooks, so that the user's decide what is loaded, and see all of it afterwards.
        with self.register_load_state_dict_pre_hook(check), self.register_load_state_dict_post_hook(restore, True):
            super().load_state_dict(state_dict)

    def _checked_states(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Any]]:
        groups, found = state_dict["param_groups"], {}
        sizes = [[len(group["params"]) for group in each] for each in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the checkpoint's groups hold {sizes[0]} tables, but this optimizer's hold {sizes[1]}")
        for number, (group, own) in enumerate(zip(groups, self.param_groups, strict=True)):
            if (version := group.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
                raise ValueError(
                    f"the checkpoint has format version {version}, but this jagfuse reads {FORMAT_VERSION}"
                )
            self._check_settings(group, number)
            if (algorithm := group.get("algorithm", "another library's optimizer")) != self.rule.name:
                raise ValueError(f"the checkpoint is from {algorithm}, but this optimizer is {self.rule.name}")
            for k, (key, table) in enumerate(zip(group["params"], own["params"], strict=True)):
                state = found[table] = state_dict["state"].get(key, {})
                for name in ("step", *self.state_names):
                    if name not in state:
                        raise ValueError(f"the checkpoint has no {name!r} for {_name(own, number, k)}")
                    if name != "step" and state[name].shape != (expected := self._like_state(table).shape):
                        raise ValueError(
                            f"the checkpoint's {name!r} for {_name(own, number, k)} is {tuple(state[name].shape)}, "
                            f"but that table needs {tuple(expected)}"
                        )
        return found


def _name(group: dict[str, Any], number: int, k: int) -> str:
    return group["param_names"][k] if "param_names" in group else f"parameter {k} of group {number}"
