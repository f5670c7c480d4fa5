"""Turns an optimizer's groups into what the step kernel takes.

It works a field at a time: with hundreds of tables, a loop over them would take longer than the kernel.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from jagfuse.ir.options import Target
from jagfuse.kernels import targets
from jagfuse.kernels.tables.coalesced import is_coalesced
from jagfuse.kernels.tables.records import Rule
from jagfuse.kernels.tables.shards import is_sharded
from jagfuse.kernels.tables.step import Settings, Steps


class Learning:
    """The tables of one parameter group that have a gradient."""

    def __init__(self, number: int, group: dict[str, Any]) -> None:
        self.number, self.group = number, group
        self.names, self.tables = table_names(group, number), group["params"]
        self.gradients = [table.grad for table in self.tables]
        self.places = [k for k, gradient in enumerate(self.gradients) if gradient is not None]
        if len(self.places) < len(self.tables):
            fields: Any = self.names, self.tables, self.gradients
            self.names, self.tables, self.gradients = ([field[k] for k in self.places] for field in fields)

    def steps(
        self,
        states: Sequence[dict[str, Any]],
        keys: Sequence[str],
        settings_at: Callable[[int], Settings],
        target: Target,
    ) -> Steps:
        """`settings_at` takes the number of a table's step, from 1."""
        count, taken = len(self.tables), [state["step"] for state in states]
        settings = {before: settings_at(before + 1) for before in set(taken)}
        # The C++ kernel finds out the order of the rows faster than Python can.
        asks_order = target == "triton" or not self.tables[0].is_cpu
        return Steps(
            self.names,
            self.tables,
            self.gradients,
            states=[*zip(*([state[key] for state in states] for key in keys), strict=True)] or [()] * count,
            settings=[*map(settings.__getitem__, taken)],
            seeds=self._seeds(taken) if self.group.get("stochastic_rounding", True) else [-1] * count,
            are_coalesced=[*map(_is_sorted, self.gradients, self.tables)] if asks_order else [False] * count,
            first_rows=[0] * count,
            first_columns=[0] * count,
            squares=[None] * count,
        )

    def _seeds(self, taken: Sequence[int]) -> list[int]:
        """For stochastic rounding. They are the same on every rank, and after resuming."""
        tables = np.array(self.places) + (self.number << 16)
        return ((np.array(taken) + tables * 0x9E3779B1) & 0xFFFF_FFFF).tolist()


def by_device(rule: Rule, groups: Sequence[Steps], chosen: Target) -> Iterator[tuple[Steps, str]]:
    """What this rank holds of all the groups' steps on each device, and the target for that."""
    devices = dict.fromkeys([table.device for steps in groups for table in steps.tables])
    is_plain = len(groups) == len(devices) == 1 and set(map(type, groups[0].tables)) == {nn.Parameter}
    for device in devices:
        target = targets.resolve(chosen, device)
        if is_plain:
            yield groups[0], target
            continue
        here = [step for steps in groups for step in steps.apart() if step.table.device == device]
        held = [step for step in here if not is_sharded(step.table)]
        if sharded := [step for step in here if is_sharded(step.table)]:
            from jagfuse.training._shards import local_steps

            held += local_steps(rule, sharded, target)
        if held:
            yield Steps.of(held), target


def table_names(group: dict[str, Any], number: int) -> Sequence[str]:
    return group.get("param_names") or _numbered(number, len(group["params"]))


@functools.lru_cache(maxsize=1024)
def _numbered(number: int, count: int) -> tuple[str, ...]:
    return tuple(f"parameter {k} of group {number}" for k in range(count))


def _is_sorted(gradient: Tensor, table: Tensor) -> bool:
    return gradient.is_sparse and is_coalesced(gradient, table)
