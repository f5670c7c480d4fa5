"""A grouped lookup as the kernel of a launch operator, for a graph that must run with no Python. It has no gradient."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.ir.tables import Plan
from jagfuse.kernels.tables.on_cpp import CppLauncher

_BAD_INPUT = "a table was given a bad id or offset"


class LookupOperator:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._launcher = plan, CppLauncher(plan)
        self.record: Kernel = self._launcher.lookup_kernel
        self.words = list(self._launcher.words)
        self.result_count, self.messages = len(plan.results), [_BAD_INPUT]

    def description(self) -> str:
        return json.dumps(self._plan.plain(), default=str)

    @classmethod
    def parse(cls, description: str) -> "LookupOperator":
        tables, features, results = Plan.of(json.loads(description))

        def typed(record: Any) -> Any:
            return record._replace(dtype=getattr(torch, str(record.dtype).removeprefix("torch.")))

        return cls(Plan(tuple(map(typed, tables)), features, tuple(map(typed, results))))

    def __call__(self, inputs: list[Tensor], words: Sequence[int]) -> list[Tensor]:
        return self._launcher.pool(inputs, False)[0]

    def allocate(self, inputs: list[Tensor], words: Sequence[int]) -> list[Tensor]:
        calls = list(self._plan.calls(inputs))
        return [
            inputs[0].new_empty(
                (calls[members[0]].bag_count, sum(calls[k].table.width for k in members)), dtype=result.dtype
            )
            for result, members in zip(self._plan.results, self._plan.members(), strict=True)
        ]
