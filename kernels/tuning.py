"""Chooses among a few ways to run a GPU kernel by timing them, once for each GPU model and class of batch.

A class is a size, and whether some row is long. The host cannot see that without a wait. So a kernel that meets a
long row sets a flag in host memory, and the calls that follow are taken to have one too.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from jagfuse.kernels import artifacts, cache
from jagfuse.kernels.on_device import HostWord

# With fewer elements than this, the launch takes longer than any schedule does, unless they lie in a few long rows.
TUNED_ELEMENTS = 2**22
# A narrower item takes about as long as one of this many elements.
NARROWEST = 32
# A program takes some tens of microseconds over a row this large.
LONG_ROW_ELEMENTS = 2**16
# How many calls after a long row are taken to have one.
SKEWED_CALLS = 8
# Looking for a batch of a class to time costs a wait. After this many misses, ever fewer calls look.
_EAGER_LOOKS = 16
_WARM_UP_MILLISECONDS, _TIMED_MILLISECONDS = 1, 5
# Another way must win by this much, so that noise seldom decides.
_MARGIN = 0.95

Trial = Callable[[int], object]


class _BatchClass(NamedTuple):
    rows: int
    elements: int
    has_long_row: bool


class Tuner:
    def __init__(self, identity: str, count: int) -> None:
        self._identity, self._count = identity, count
        self._chosen: dict[_BatchClass, int] = {}
        self._misses: Counter[_BatchClass] = Counter()
        self._calls, self._skewed_until = itertools.count(), 0

    def flag(self, device: torch.device) -> Tensor:
        """The word that each launch is given, to set if it meets a long row."""
        return _flag(self._identity, device.type).tensor

    def choose(self, device: torch.device, rows: int, elements: int, trial: Trial) -> int:
        """`trial(k)` runs the way numbered `k`, on outputs of its own. Timing waits for the device."""
        is_small = elements < min(TUNED_ELEMENTS, max(rows, 1) * LONG_ROW_ELEMENTS)
        if self._count == 1 or is_small or torch.are_deterministic_algorithms_enabled():
            return 0
        call = next(self._calls)
        if self._take_flag(device):
            self._skewed_until = call + SKEWED_CALLS
        expected = _BatchClass(rows.bit_length() // 2, elements.bit_length() // 2, call < self._skewed_until)
        if expected in self._chosen or self._recall(device, expected):
            return self._chosen[expected]
        self._misses[expected] += 1
        if can_time(device) and (self._misses[expected] <= _EAGER_LOOKS or self._misses[expected].bit_count() == 1):
            return self._time(device, expected, trial)
        return self._chosen.get(expected._replace(has_long_row=not expected.has_long_row), 0)

    def _take_flag(self, device: torch.device) -> bool:
        return bool(_flag(self._identity, device.type).exchange(0))

    def _path(self, device: torch.device, batch: _BatchClass) -> Path:
        return cache.folder() / f"{cache.digest(self._identity, f'{model_of(device)} {batch}')}.choice"

    def _recall(self, device: torch.device, batch: _BatchClass) -> bool:
        """Whether an earlier process has timed this class. The disk is asked once."""
        if batch not in self._misses:
            with contextlib.suppress(OSError, ValueError):
                if not (path := self._path(device, batch)).exists():
                    artifacts.restore(path)
                self._chosen[batch] = range(self._count).index(int(choice := cache.note_use(path).read_bytes()))
                artifacts.record(path.name, choice)
        return batch in self._chosen

    def _time(self, device: torch.device, expected: _BatchClass, trial: Trial) -> int:
        """The choice is kept for the class that this batch proves to be of."""
        wait_for(device)
        self._take_flag(device)
        trial(0)
        wait_for(device)
        batch = expected._replace(has_long_row=self._take_flag(device))
        if batch not in self._chosen and not self._recall(device, batch):
            times = [milliseconds(device, functools.partial(trial, way)) for way in range(self._count)]
            self._chosen[batch] = _fastest(times)
            path, choice = self._path(device, batch), str(self._chosen[batch]).encode()
            artifacts.record(path.name, choice)
            with contextlib.suppress(OSError), cache.atomically(path) as scratch:
                scratch.write_bytes(choice)
        return self._chosen[batch]


@functools.cache
def _flag(identity: str, device_type: str) -> HostWord:
    """It is never freed, since a launch may still be running."""
    return HostWord(torch.device(device_type))


def _fastest(times: Sequence[float]) -> int:
    return times.index(min(times)) if min(times) < _MARGIN * times[0] else 0


def can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def model_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def wait_for(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def milliseconds(device: torch.device, run: Callable[[], object]) -> float:
    """On the device's current stream, from cold caches. The first run, which compiles, does not count."""
    from triton.testing import do_bench

    with torch.cuda.device(device):
        return do_bench(run, warmup=_WARM_UP_MILLISECONDS, rep=_TIMED_MILLISECONDS, return_mode="median")
