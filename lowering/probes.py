"""Runs Inductor's probes of the machine on a thread, while a process's first function is traced and rewritten.

Even with warm caches, Inductor starts a process for each vector unit before it looks a graph
up. That takes longer than our passes do, and is mostly waiting.
"""

import contextlib
import functools
import os
import sys
import threading

import torch

from jagfuse.ir.compat.inductor import CacheBase, pick_vec_isa, torch_key
from jagfuse.kernels import cache, cpp

# After each of its hundreds of system calls, the thread waits this long for the interpreter. The default is 5 ms.
_SWITCH_SECONDS = 1e-4

_threads: dict[int, threading.Thread] = {}


@functools.cache
def start() -> None:
    """With a GPU in use, the CPU's vector units may never be asked about."""
    if not torch.cuda.is_initialized():
        cache.make_room_for_inductor()
        _threads.setdefault(os.getpid(), threading.Thread(target=_probe, name="jagfuse-probes")).start()


def finish() -> None:
    """Inductor remembers the answers, but would ask again for one that it has not yet got."""
    if thread := _threads.pop(os.getpid(), None):
        torch_key(), CacheBase.get_system()  # Its hashes of torch and Triton fill the wait.
        thread.join()


def _probe() -> None:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        with contextlib.suppress(Exception):  # Inductor meets any failure again, and reports it.
            if cpp.compiler():
                pick_vec_isa()
    finally:
        sys.setswitchinterval(usual)
