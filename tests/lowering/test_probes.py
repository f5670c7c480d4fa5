"""Inductor's probes of the machine run beside a process's first trace."""

import sys
import threading

from jagfuse.lowering import probes


def test_they_run_once_on_another_thread_and_a_failure_is_left_to_inductor(monkeypatch):
    def probe():
        threads.append(threading.current_thread())
        raise RuntimeError("no vector unit")

    probes.finish()
    threads, interval = [], sys.getswitchinterval()
    monkeypatch.setattr(probes, "pick_vec_isa", probe)
    monkeypatch.setattr(probes.torch.cuda, "is_initialized", lambda: False)
    probes.start.cache_clear()
    for _ in range(2):
        probes.start()
        probes.finish()
    assert len(threads) == 1 and threads[0] is not threading.current_thread() and not threads[0].is_alive()
    assert sys.getswitchinterval() == interval
