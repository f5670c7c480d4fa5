"""The four update rules. In each, `g` is a row's gradient summed over its occurrences.

`maximize` negates `g`. Then `weight_decay * w` is added to it, except in Adam. Only the touched rows decay.
"""

import math
from typing import Any

from torch.optim.optimizer import ParamsT

from jagfuse.ir.options import Target
from jagfuse.kernels.tables.records import Rule
from jagfuse.kernels.tables.step import Settings
from jagfuse.training._optimizer import TableOptimizer


class SGD(TableOptimizer):
    """`w -= lr * g`, as `torch.optim.SGD` without momentum, which would touch every row."""

    rule, torch_twin = Rule.sgd, ("SGD", "dampening")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        maximize: bool = False,
        stochastic_rounding: bool = True,
        target: Target = "auto",
    ) -> None:
        super().__init__(params, target, weight_decay, maximize, stochastic_rounding, lr=lr)


class _Accumulating(TableOptimizer):
    state_names, torch_twin = ("sum",), ("Adagrad", "lr_decay")

    def _initial_value(self, group: dict[str, Any]) -> float:
        return group.get("initial_accumulator_value", 0.0)

    def _settings(self, group: dict[str, Any], step: int) -> Settings:
        plain = super()._settings(group, step)
        return plain._replace(rate=plain.rate / (1 + (step - 1) * group.get("lr_decay", 0.0)), eps=group["eps"])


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
        weight_decay: float = 0.0,
        maximize: bool = False,
        stochastic_rounding: bool = True,
        target: Target = "auto",
    ) -> None:
        own = {"lr": lr, "lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        super().__init__(params, target, weight_decay, maximize, stochastic_rounding, **own)


class RowWiseAdagrad(_Accumulating):
    """`sum += mean(g²); w -= lr * g / (√sum + eps)`, with one `sum` a row, as FBGEMM's exact row-wise Adagrad."""

    rule = Rule.row_wise_adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        maximize: bool = False,
        stochastic_rounding: bool = True,
        target: Target = "auto",
    ) -> None:
        super().__init__(params, target, weight_decay, maximize, stochastic_rounding, lr=lr, eps=eps)


class SparseAdam(TableOptimizer):
    """Adam on the touched rows alone, as `torch.optim.SparseAdam`. Decay takes `lr * weight_decay * w`, as AdamW's."""

    rule, state_names, torch_twin = Rule.adam, ("exp_avg", "exp_avg_sq"), ("SparseAdam", "betas")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        maximize: bool = False,
        stochastic_rounding: bool = True,
        target: Target = "auto",
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), but are {betas}")
        super().__init__(params, target, weight_decay, maximize, stochastic_rounding, lr=lr, betas=betas, eps=eps)

    def _check_settings(self, group: dict[str, Any], number: int) -> None:
        super()._check_settings(group, number)
        if group.get("weight_decay") and not group.get("decoupled_weight_decay", True):
            raise ValueError(
                f"group {number} has torch.optim.Adam's weight_decay, which is added to the gradient; "
                "jagfuse's SparseAdam decays as AdamW does"
            )

    def _settings(self, group: dict[str, Any], step: int) -> Settings:
        plain, (beta1, beta2) = super()._settings(group, step), group["betas"]
        correction = math.sqrt(1 - beta2**step) / (1 - beta1**step)
        return Settings(plain.rate * correction, group["eps"], beta1, beta2, plain.sign, plain.decay / correction)
