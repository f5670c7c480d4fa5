"""Checks jagfuse and its peers against eager, then times them in turns."""

import contextlib
import gc
import inspect
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from models import MODELS
from padded import PADDED
from recurrences import RECURRENCES
from table_steps import OPTIONS, Call, take_turns
from torch.utils._pytree import tree_leaves
from workloads import HAS_FBGEMM, WORKLOADS, Workload

from jagfuse.capture import records
from jagfuse.kernels import watch

BUILDERS = PADDED | MODELS | RECURRENCES | WORKLOADS
EAGER, STOCK, OURS = "eager", "stock torch.compile", "jagfuse"
TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 1e-1}
PEER_SLACK = 10
"""A peer stays in the contest if it only rounds more, as BLAS does in a sum over all the items."""
SLOW_SECONDS = 0.5
"""An eager call that takes longer than this is timed once, not in turns. So is a peer's that is far behind too."""
FAR_BEHIND = 50
COLD_SECONDS = 2.5
"""An eager call that takes this long gains little from being warm, so its first time stands."""


@dataclass
class Contest:
    """Calls that compute the same result. Each is called once before any is called again."""

    eager: Call
    ours: Call
    peers: dict[str, Call]
    bytes_read: int
    bytes_written: int | None = None
    """Where that is not simply the result."""
    time_eager: bool = True
    unchecked: Collection[str] = ()
    """Peers that do the same work on other numbers."""
    absent: dict[str, str] = field(default_factory=dict)
    """Why each peer that is missing from `peers` cannot run."""


@dataclass
class Result:
    milliseconds: dict[str, float]
    absent: dict[str, str]
    first_call_seconds: float
    bytes_moved: int

    def fastest_rival(self) -> str | None:
        return min(self.milliseconds.keys() - {OURS}, key=self.milliseconds.__getitem__, default=None)

    def speed_over(self, rival: str) -> float:
        return self.milliseconds[rival] / self.milliseconds[OURS]


def start_afresh() -> None:
    torch._dynamo.reset()
    gc.collect()
    torch.manual_seed(0)


def usual_batch(workload: str) -> int:
    return inspect.signature(BUILDERS[workload]).parameters["batch"].default


def size_in_bytes(tensors: object) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(tensors))


def forward(work: Workload) -> Contest:
    compiled = torch.compile(work.eager, backend="jagfuse", options=OPTIONS)
    bytes_read = work.bytes_read or size_in_bytes(work.args)
    return Contest(lambda: work.eager(*work.args), lambda: compiled(*work.args), work.peers, bytes_read)


def assert_close(actual: object, expected: object, slack: float = 1) -> None:
    tolerance = slack * TOLERANCES.get(tree_leaves(expected)[0].dtype, 0)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def finished(call: Call) -> Call:
    """`call`, and then a wait for the GPU if one is in use."""
    return (lambda: (call(), torch.cuda.synchronize())[0]) if torch.cuda.is_initialized() else call


def timed(call: Call) -> tuple[object, float]:
    start = time.perf_counter()
    return finished(call)(), time.perf_counter() - start


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}"


@contextlib.contextmanager
def nothing_falls_back() -> Iterator[None]:
    """Code that is left as written gives the right result, and would be timed under jagfuse's name."""
    with records.compilations() as journals, records.retries() as retries:
        yield
    causes = [cause for _, cause in retries] + [str(each) for journal in journals for each in journal.declined]
    if causes:
        raise RuntimeError(f"some code ran as written: {causes[0]}")


def hold(contest: Contest, seconds: float) -> Result:
    """Raises if jagfuse differs from eager, or runs no kernel. A peer that differs, or fails, is left out and named."""
    expected, eager_seconds = timed(contest.eager)
    with nothing_falls_back(), watch.launches() as kernels:
        actual, first_call_seconds = timed(contest.ours)
    if not any(OPTIONS["target"] in ("auto", kernel.target) for kernel in kernels):
        raise RuntimeError("no kernel of jagfuse's ran")
    assert_close(actual, expected)
    calls, absent, once = {OURS: contest.ours}, dict(contest.absent), dict[str, float]()
    too_slow = max(SLOW_SECONDS, FAR_BEHIND * timed(contest.ours)[1])
    for name, peer in contest.peers.items():
        try:
            result, taken = timed(peer)
            if name not in contest.unchecked:
                assert_close(result, expected, PEER_SLACK)
            # The first call of any other peer may have compiled.
            if taken > too_slow and (name == EAGER or (taken := timed(peer)[1]) > too_slow):
                once[name] = 1000 * taken
            else:
                calls[name] = peer
        except Exception as error:
            absent[name] = summary(error)
    if contest.time_eager and eager_seconds < SLOW_SECONDS:
        calls[EAGER] = contest.eager
    with nothing_falls_back():
        milliseconds = once | take_turns({name: finished(call) for name, call in calls.items()}, seconds)
    if contest.time_eager and EAGER not in milliseconds:
        milliseconds[EAGER] = 1000 * (eager_seconds if eager_seconds > COLD_SECONDS else timed(contest.eager)[1])
    written = size_in_bytes(expected) if contest.bytes_written is None else contest.bytes_written
    return Result(milliseconds, absent, first_call_seconds, contest.bytes_read + written)


def allocations(call: Call) -> list[int]:
    """The bytes of each request to torch's CPU allocator during `call`, in order. A release is negative."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each start and stop prints a line
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def peak_bytes(call: Call, device: str = "cpu") -> int:
    """The most that one call holds at once, its result included. Buffers kept from earlier calls are not counted."""
    if device == "cpu":
        return max(itertools.accumulate(allocations(call), initial=0))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def in_new_process(function: Callable[..., object], *args: object, limit: float, cache: str | None = None) -> Any:
    """What `function(*args)` returns, passed back as JSON. It must be at the top level of a script in this folder.

    Raises `subprocess.TimeoutExpired` after `limit` seconds, and RuntimeError if it fails.
    """
    folder, file = os.path.split(os.path.abspath(inspect.getfile(inspect.unwrap(function))))
    module = file.removesuffix(".py")
    code = f"import json, {module}; print(); print(json.dumps({module}.{function.__name__}(*{args!r})))"
    environment = os.environ | ({"TORCHINDUCTOR_CACHE_DIR": cache, "JAGFUSE_CACHE_DIR": ""} if cache else {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A group of its own, so that the compilers that it starts end with it.
    with subprocess.Popen([sys.executable, "-c", code], cwd=folder, env=environment, process_group=0, **pipes) as child:
        try:
            output, errors = child.communicate(timeout=limit)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        cause = errors.strip().rpartition("\n")[2]
        raise RuntimeError(f"exit status {child.returncode}: {cause}\n{errors}")
    return json.loads(output.splitlines()[-1])


def describe_machine(device: str = "cpu") -> str:
    cpu = f"{torch.backends.cpu.get_cpu_capability()} CPU, {torch.get_num_threads()} threads"
    warning = "" if HAS_FBGEMM else ". FBGEMM is not installed, so its peers are missing and no target counts as met"
    return f"torch {torch.__version__}, {cpu if device == 'cpu' else torch.cuda.get_device_name()}{warning}"
