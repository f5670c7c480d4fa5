"""The four update rules. In each, `g` is a row's gradient summed over its occurrences."""

import math
from typing import Any

from torch.optim.optimizer import ParamsT

from jagfuse.ir.options import Target
from jagfuse.kernels.tables.records import Rule
from jagfuse.kernels.tables.step import Settings
from jagfuse.training._optimizer import TableOptimizer


class SGD(TableOptimizer):
    """`w -= lr * g`, as `torch.optim.SGD` without momentum or weight decay, which would touch every row."""

    rule = Rule.sgd

    def __init__(self, params: ParamsT, lr: float = 1e-3, *, target: Target = "auto") -> None:
        super().__init__(params, target, lr=lr)


class _Accumulating(TableOptimizer):
    state_names = ("sum",)

    def _initial_value(self, group: dict[str, Any]) -> float:
        return group.get("initial_accumulator_value", 0.0)

    def _settings(self, group: dict[str, Any], step: int) -> Settings:
        return float(group["lr"]) / (1 + (step - 1) * group.get("lr_decay", 0.0)), group["eps"], 0.0, 0.0


class Adagrad(_Accumulating):
    """`sum += g²; w -= lr * g / (√sum + eps)`, as `torch.optim.Adagrad`."""

    rule = Rule.adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        target: Target = "auto",
    ) -> None:
        super().__init__(
            params, target, lr=lr, lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value, eps=eps
        )


class RowWiseAdagrad(_Accumulating):
    """`sum += mean(g²); w -= lr * g / (√sum + eps)`, with one `sum` a row, as FBGEMM's exact row-wise Adagrad."""

    rule = Rule.row_wise_adagrad

    def __init__(self, params: ParamsT, lr: float = 1e-2, *, eps: float = 1e-8, target: Target = "auto") -> None:
        super().__init__(params, target, lr=lr, eps=eps)


class SparseAdam(TableOptimizer):
    """Adam on the touched rows alone, as `torch.optim.SparseAdam`."""

    rule, state_names = Rule.adam, ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        target: Target = "auto",
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), but are {betas}")
        super().__init__(params, target, lr=lr, betas=betas, eps=eps)

    def _settings(self, group: dict[str, Any], step: int) -> Settings:
        beta1, beta2 = group["betas"]
        return float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step), group["eps"], beta1, beta2
