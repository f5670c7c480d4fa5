"""Decides whether two runs differ by more than rounding."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jagfuse.capture.verify.trial import UNSET, Facts, Nudge

_ULPS = 8
_NUDGED_RUNS = 3


@dataclass(frozen=True)
class Precision:
    eps: float
    """Of the coarsest float type that the code computes in."""
    terms: int
    """The most that any of its sums can have."""

    @property
    def relative(self) -> float:
        """Rounding in a sum grows as the root of its length. Half precision is summed in float32."""
        return _ULPS * self.eps + 2 * math.sqrt(self.terms) * min(self.eps, torch.finfo(torch.float32).eps)


class Reference:
    """What the original code does on one set of arguments.

    Where terms cancel, no bound relative to the result holds. So before a difference is believed, the original
    runs again on inputs moved by about one unit in the last place. What that changes is rounding too.
    """

    def __init__(self, run: Callable[[Nudge | None], Facts], precision: Precision) -> None:
        self._run, self._precision = run, precision
        self._facts, self._error = {}, None
        try:
            self._facts = run(None)
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            self._error = f"the original raises {type(error).__name__} ({str(error).partition(chr(10))[0]})"

    def difference(self, actual: Facts) -> str | None:
        if self._error:
            return f"{self._error}, but the compiled code does not"
        for name, expected in self._facts.items():
            if name != UNSET and (found := self._compare(name, actual.get(name), expected)):
                return f"{name} differs: {found}"
        return None

    def _compare(self, name: str, actual: Any, expected: Any) -> str | None:
        if isinstance(actual, float) and isinstance(expected, float):
            actual, expected = _as_tensor(actual), _as_tensor(expected)
        if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
            is_equal = type(actual) is type(expected) and actual == expected
            return None if is_equal else f"{_kind(actual)}, but the original gives {_kind(expected)}"
        if _kind(actual) != _kind(expected):
            return f"{_kind(actual)}, but the original gives {_kind(expected)}"
        wrong = actual != expected
        if expected.is_floating_point() or expected.is_complex():
            wrong &= ~(expected.isnan() & (actual.isnan() | self._facts[UNSET]))
            if wrong.any():
                error, allowed = _distance(actual, expected), self._allowed(expected)
                if (wrong & ~(error <= allowed)).any():
                    allowed += _ULPS * self._noise(name, expected)
                wrong &= ~(error <= allowed)
        elif wrong.any():  # A near tie can turn an index or a comparison.
            for other in self._nudged_values(name, expected):
                wrong &= other == expected
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        return (
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; "
            f"at {list(at)} it is {actual[at].item()}, but the original gives {expected[at].item()}"
        )

    def _allowed(self, expected: Tensor) -> Tensor:
        sizes = _sizes(expected)
        # One of the smaller sizes, so that a mask's huge values do not hide errors in the rest.
        typical = nonzero.kthvalue(len(nonzero) // 16 + 1).values if len(nonzero := sizes[sizes > 0]) else 0
        return self._precision.relative * (sizes + typical) + torch.finfo(expected.dtype).tiny

    def _noise(self, name: str, expected: Tensor) -> float:
        """The largest change that nudging makes, beyond an element's own last places."""
        own = 4 * self._precision.eps * _sizes(expected)
        moves = (_distance(other, expected) for other in self._nudged_values(name, expected))
        return max((float(move.where(move.isfinite() & (move > own), 0).max()) for move in moves), default=0.0)

    def _nudged_values(self, name: str, like: Tensor) -> list[Tensor]:
        values = [_as_tensor(facts.get(name)) for facts in self._nudged]
        return [value for value in values if _kind(value) == _kind(like)]

    @functools.cached_property
    def _nudged(self) -> list[Facts]:
        generator = torch.Generator().manual_seed(0)

        def nudge(tensor: Tensor) -> Tensor:
            steps = torch.randint(-1, 2, tensor.shape, generator=generator).to(tensor)
            steps *= tensor != tensor.round()  # Whole numbers are often flags or counts.
            return torch.empty_like(tensor).copy_(tensor * (1 + steps * self._precision.eps))

        return [Reference(lambda _: self._run(nudge), self._precision)._facts for _ in range(_NUDGED_RUNS)]


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value


def _sizes(tensor: Tensor) -> Tensor:
    return tensor.abs().double().nan_to_num(0, 0, 0)


def _distance(left: Tensor, right: Tensor) -> Tensor:
    wide = torch.promote_types(left.dtype, torch.float64)
    return (left.to(wide) - right.to(wide)).abs()


def _kind(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)} on {value.device}" if isinstance(value, Tensor) else repr(value)
