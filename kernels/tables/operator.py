"""A grouped lookup as the kernel of a launch operator, for a graph that must run with no Python. It has no gradient."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.ir.tables import Plan, lookup_tables
from jagfuse.kernels.descriptions import body_of, described
from jagfuse.kernels.tables.on_cpp import CppLauncher

_BAD_INPUT = "a table was given a bad id or offset"


class LookupOperator:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._launcher = plan, CppLauncher(plan)
        self.record: Kernel = self._launcher.lookup_kernel
        self.words = list(self._launcher.words)

    def description(self) -> str:
        body = json.dumps(self._plan.plain(), default=str)
        return described(self.record.name, self.record.source, len(self._plan.results), [_BAD_INPUT], body)

    @classmethod
    def parse(cls, description: str) -> "LookupOperator":
        tables, features, results = Plan.of(json.loads(body_of(description)))

        def typed(record: Any) -> Any:
            return record._replace(dtype=getattr(torch, str(record.dtype).removeprefix("torch.")))

        return cls(Plan(tuple(map(typed, tables)), features, tuple(map(typed, results))))

    def __call__(self, inputs: list[Tensor], words: Sequence[int]) -> list[Tensor]:
        return self._launcher.pool(inputs, False)[0]

    def allocate(self, inputs: list[Tensor], words: Sequence[int]) -> list[Tensor]:
        return list(lookup_tables(self._plan.plain(), inputs))
