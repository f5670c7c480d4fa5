"""What the table optimizers share: claiming tables, the step, and checkpoints."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from jagfuse.ir.options import Options, Target
from jagfuse.ir.table_claims import claim
from jagfuse.ir.table_shards import first_row, is_sharded, local_part
from jagfuse.kernels import targets
from jagfuse.kernels.tables.coalesced import is_coalesced
from jagfuse.kernels.tables.records import Rule
from jagfuse.kernels.tables.step import TableStep, apply_step, state_type

FORMAT_VERSION = 1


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

    def _settings(self, group: dict[str, Any], step: int) -> tuple[float, float, float, float]:
        """The rate, eps and betas of the update that is a table's `step`-th."""
        return float(group["lr"]), group.get("eps", 0.0), 0.0, 0.0

    def _new_state(self, table: Tensor, group: dict[str, Any]) -> Tensor:
        like = table.detach()[:, 0] if self.rule == Rule.row_wise_adagrad else table.detach()
        return torch.full_like(like, group.get("initial_accumulator_value", 0.0), dtype=state_type(table))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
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
            self.state[table] = {"step": 0} | {name: self._new_state(table, group) for name in self.state_names}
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
        stepped = []
        for number, group in enumerate(self.param_groups):
            for k, table in enumerate(group["params"]):
                if (gradient := table.grad) is not None:
                    by_device[table.device].append(self._table_step(_name(group, number, k), table, gradient, group))
                    stepped.append(table)
        with torch.no_grad():
            for device, steps in by_device.items():
                apply_step(self.rule, steps, targets.resolve(self.target, device))
        for table in stepped:
            self.state[table]["step"] += 1
        torch.autograd.graph.increment_version(stepped)
        return loss

    def _table_step(self, name: str, table: Tensor, gradient: Tensor, group: dict[str, Any]) -> TableStep:
        state = self.state[table]
        states, settings = [state[key] for key in self.state_names], self._settings(group, state["step"] + 1)
        start, numbers, is_sorted = 0, None, False
        if gradient.is_sparse:
            # The C++ kernel finds that out faster than Python can.
            is_sorted = (self.target == "triton" or not table.is_cpu) and is_coalesced(gradient, table)
            numbers, gradient = gradient._indices(), gradient._values()
        if type(table) is not torch.nn.Parameter and is_sharded(table):
            start = first_row(table)
            table, gradient, *states = map(local_part, (table, gradient, *states))
        return TableStep(name, table, gradient, numbers, states, start, settings, is_sorted)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuses a checkpoint that does not fit, and then changes nothing."""
        saved = self._checked_states(state_dict)
        super().load_state_dict(state_dict)
        # torch casts state to its parameter's type, which for a half-precision table would lose most of it.
        for table, state in saved.items():
            tensors = {name: state[name].to(table.device, state_type(table), copy=True) for name in self.state_names}
            self.state[table] = {"step": int(state["step"])} | tensors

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
            if (algorithm := group.get("algorithm", "another library's optimizer")) != self.rule.name:
                raise ValueError(f"the checkpoint is from {algorithm}, but this optimizer is {self.rule.name}")
            for k, (key, table) in enumerate(zip(group["params"], own["params"], strict=True)):
                state = found[table] = state_dict["state"].get(key, {})
                for name in ("step", *self.state_names):
                    if name not in state:
                        raise ValueError(f"the checkpoint has no {name!r} for {_name(own, number, k)}")
                    if name != "step" and state[name].shape != (expected := self.state[table][name].shape):
                        raise ValueError(
                            f"the checkpoint's {name!r} for {_name(own, number, k)} is {tuple(state[name].shape)}, "
                            f"but that table needs {tuple(expected)}"
                        )
        return found


def _name(group: dict[str, Any], number: int, k: int) -> str:
    return group["param_names"][k] if "param_names" in group else f"parameter {k} of group {number}"
