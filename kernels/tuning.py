"""Chooses among a few ways to run a GPU kernel by timing them, once for each GPU model and size class."""

import contextlib
from collections.abc import Callable, Sequence

import torch

from jagfuse.kernels import cache

# With fewer elements than this, the launch takes longer than any schedule does.
TUNED_ELEMENTS = 2**22
_REPEATS = 5
# Another way must win by this much, so that noise seldom decides.
_MARGIN = 0.95


class Tuner:
    def __init__(self, identity: str, count: int) -> None:
        self._identity, self._count = identity, count
        self._chosen: dict[tuple[int, int], int] = {}

    def choose(self, device: torch.device, rows: int, elements: int, trial: Callable[[int], object]) -> int:
        """`trial(k)` runs the way numbered `k`, on outputs of its own. Timing waits for the device."""
        if self._count == 1 or elements < TUNED_ELEMENTS or torch.are_deterministic_algorithms_enabled():
            return 0
        size_class = (rows.bit_length() // 2, elements.bit_length() // 2)
        if size_class not in self._chosen:
            if not can_time(device):
                return 0
            self._chosen[size_class] = self._recall_or_time(f"{model_of(device)} {size_class}", trial)
        return self._chosen[size_class]

    def _recall_or_time(self, setting: str, trial: Callable[[int], object]) -> int:
        path = cache.folder() / f"{cache.digest(self._identity, setting)}.choice"
        with contextlib.suppress(OSError, ValueError):
            return range(self._count).index(int(path.read_text()))
        choice = _fastest([milliseconds(lambda: trial(way)) for way in range(self._count)])  # noqa: B023
        with contextlib.suppress(OSError), cache.atomically(path) as scratch:
            scratch.write_text(str(choice))
        return choice


def _fastest(times: Sequence[float]) -> int:
    return times.index(min(times)) if min(times) < _MARGIN * times[0] else 0


def can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def model_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def milliseconds(run: Callable[[], object]) -> float:
    """On the current device and stream. The first run, which compiles, does not count."""
    run()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(_REPEATS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / _REPEATS
