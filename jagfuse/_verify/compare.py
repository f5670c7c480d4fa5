"""Decides whether two runs differ by more than rounding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jagfuse._verify.trial import UNSET, Facts, Nudge

_ULPS = 8
_MOST_NUDGED_RUNS = 16


@dataclass(frozen=True)
class Precision:
    eps: float
    """The epsilon of the coarsest float type that the code computes in."""
    terms: int
    """The most that any of its sums can have."""

    @property
    def inner_eps(self) -> float:
        """Within one operator, half precision is computed in float32."""
        return min(self.eps, torch.finfo(torch.float32).eps)

    @property
    def relative(self) -> float:
        """Rounding in a sum grows as the root of its length."""
        return _ULPS * self.eps + 2 * math.sqrt(self.terms) * self.inner_eps


@dataclass
class _Suspect:
    name: str
    actual: Tensor
    expected: Tensor
    wrong: Tensor
    """The elements that rounding has not explained so far."""

    def __str__(self) -> str:
        at = tuple(self.wrong.nonzero()[0].tolist())
        return (
            f"{self.name} differs: {int(self.wrong.sum())} of {self.wrong.numel()} elements are wrong; "
            f"at {list(at)} it is {self.actual[at].item()}, but the original gives {self.expected[at].item()}"
        )


class Reference:
    """What the original code does on one set of arguments.

    Where terms cancel, no bound relative to the result holds. So before a difference is believed, the original
    runs again on numbers moved by about one unit in the last place. What that changes is rounding too.
    One run may move two terms alike and change nothing, so there can be several.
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
        suspects = []
        for name, expected in self._facts.items():
            if name == UNSET:
                continue
            if not _are_alike(found := actual.get(name), expected):
                return f"{name} differs: {_kind(found)}, but the original gives {_kind(expected)}"
            if isinstance(expected, Tensor | float) and (suspect := self._suspect(name, found, expected)):
                suspects.append(suspect)
        for seed in range(_MOST_NUDGED_RUNS):
            if not suspects:
                break
            moves_whole_numbers = seed % 2 == 1
            nudged = self._nudged_facts(seed, moves_whole_numbers)
            for suspect in suspects:
                if _are_alike(other := nudged.get(suspect.name), self._facts[suspect.name]):
                    self._excuse(suspect, _as_tensor(other), moves_whole_numbers)
            suspects = [suspect for suspect in suspects if suspect.wrong.any()]
        return str(suspects[0]) if suspects else None

    def _suspect(self, name: str, actual: Any, expected: Any) -> _Suspect | None:
        actual, expected = _as_tensor(actual), _as_tensor(expected)
        wrong = actual != expected
        if _is_rounded(expected) and wrong.any():
            wrong &= ~(expected.isnan() & (actual.isnan() | self._facts[UNSET]))
            wrong &= ~(_distance(actual, expected) <= self._allowed(expected))
        return _Suspect(name, actual, expected, wrong) if wrong.any() else None

    def _excuse(self, suspect: _Suspect, nudged: Tensor, moves_whole_numbers: bool) -> None:
        """Whole numbers are often flags or counts, so a jump that follows from moving them excuses nothing."""
        expected = suspect.expected
        if _is_rounded(expected):
            noise = self._noise(nudged, expected)
            if not moves_whole_numbers or noise <= math.sqrt(self._precision.eps) * (1 + _typical(expected)):
                suspect.wrong &= ~(_distance(suspect.actual, expected) <= self._allowed(expected) + _ULPS * noise)
        elif not moves_whole_numbers:  # A near tie can turn an index or a comparison.
            suspect.wrong &= nudged == expected

    def _allowed(self, expected: Tensor) -> Tensor:
        sizes = _sizes(expected)
        # Where erf or tanh levels off, it is right to the last places of 1, however little is left of the result.
        floor = _ULPS * self._precision.inner_eps * min(float(sizes.max()), 1) + torch.finfo(expected.dtype).tiny
        return self._precision.relative * (sizes + _typical(expected)) + floor

    def _noise(self, nudged: Tensor, expected: Tensor) -> float:
        """The largest change that nudging makes, beyond an element's own last places."""
        move, own = _distance(nudged, expected), 4 * self._precision.eps * _sizes(expected)
        return float(move.where(move.isfinite() & (move > own), 0).max())

    def _nudged_facts(self, seed: int, moves_whole_numbers: bool) -> Facts:
        generator = torch.Generator().manual_seed(seed)

        def nudge(tensor: Tensor) -> Tensor:
            steps = torch.randint(-1, 2, tensor.shape, generator=generator).to(tensor)
            steps *= moves_whole_numbers or tensor != tensor.round()
            return torch.empty_like(tensor).copy_(tensor * (1 + steps * self._precision.eps))

        return Reference(lambda _: self._run(nudge), self._precision)._facts


def _are_alike(actual: Any, expected: Any) -> bool:
    """Equal, but for the values of tensors and floats."""
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return _kind(actual) == _kind(expected)
    if isinstance(actual, float) and isinstance(expected, float):
        return True
    return type(actual) is type(expected) and actual == expected


def _is_rounded(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _as_tensor(value: Any) -> Tensor:
    return torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value


def _sizes(tensor: Tensor) -> Tensor:
    return tensor.abs().double().nan_to_num(0, 0, 0)


def _typical(tensor: Tensor) -> float:
    """One of the smaller sizes, so that a mask's huge values do not hide errors in the rest."""
    sizes = _sizes(tensor)
    sizes = sizes[sizes > 0]
    return float(sizes.kthvalue(len(sizes) // 16 + 1).values) if len(sizes) else 0.0


def _distance(left: Tensor, right: Tensor) -> Tensor:
    wide = torch.promote_types(left.dtype, torch.float64)
    return (left.to(wide) - right.to(wide)).abs()


def _kind(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)} on {value.device}" if isinstance(value, Tensor) else repr(value)
