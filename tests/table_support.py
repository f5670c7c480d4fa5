"""What the tests of tables and exchanges share."""

import contextlib
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import jagfuse
from jagfuse.ir.diagnostics import Journal
from jagfuse.ir.options import Options
from jagfuse.ir.tables import Plan, lookup_tables
from jagfuse.lowering.bypass.tables import compile_around_tables
from jagfuse.passes.exchanges.merge import merge_exchanges
from jagfuse.passes.tables.group import group_lookups


class QuickBackend:
    """The table passes and kernels, with AOTAutograd alone where Inductor would take seconds for each graph."""

    def __init__(self, target="auto"):
        assert jagfuse.backend  # To ask for it hooks Dynamo, which keeps merged exchanges merged.
        self.options, self.journal, self.plans, self.shapes = Options(target, check=True), Journal(), [], []

    def __call__(self, module, inputs):
        merge_exchanges(module, self.journal)
        group_lookups(module, self.journal)
        module.graph.lint()
        module.recompile()
        for node in module.graph.nodes:
            if node.target is lookup_tables:
                self.plans.append(Plan.of(node.args[0]))
                self.shapes.append([result.shape for result in node.meta["example_value"]])
        return compile_around_tables(module, inputs, self.options, torch._dynamo.lookup_backend("aot_eager"))

    @property
    def groups(self):
        """For each grouped call, the number of features in each of its results."""
        return [[result.features for result in plan.results] for plan in self.plans]


def bags_of(rows, batch, generator=None, longest=5, device="cpu"):
    """Ids and their `batch + 1` offsets. Some bags are empty."""
    lengths = torch.randint(0, longest + 1, (batch,), generator=generator)
    ids = torch.randint(0, rows, (int(lengths.sum()),), generator=generator)
    return ids.to(device), F.pad(lengths.cumsum(0), (1, 0)).to(device)


class Waits(TorchFunctionMode):
    """Lists the calls by jagfuse that would wait for a GPU: reads of a tensor, and uploads from pageable memory."""

    READS = frozenset({"tolist", "item", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"})
    UPLOADS = frozenset({"tensor", "new_tensor"})

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1)
        is_ours = caller.f_globals.get("__name__", "").startswith("jagfuse.")
        # `status_of` reads a status only in the interpreter, or under `check`. On a GPU it asserts on the device.
        if is_ours and function.__name__ in self.READS | self.UPLOADS and caller.f_code.co_name != "status_of":
            self.calls.append(f"{function.__name__} in {caller.f_code.co_name}")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def one_rank(backend="gloo"):
    """A process group of this process alone."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _loopback())
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def row_wise_adagrad(weight, sums, lr, eps=1e-8):
    """One step from a dense `.grad`, in plain PyTorch."""
    sums += weight.grad.square().mean(1)
    weight.data -= lr * weight.grad / (sums.sqrt() + eps)[:, None]


def _loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def collectives():
    """How many collectives the default group has run."""
    return dist.group.WORLD._get_sequence_number_for_group()


def on_ranks(ranks, scenario, *args, timeout=120, limit=240, may_die=()):
    """Runs `scenario(rank, *args)` in a gloo group of new processes, and returns the ranks' results."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jagfuse._backend", "jagfuse.distributed", "jagfuse.training"])
    with tempfile.TemporaryDirectory() as folder:
        place = scenario.__code__.co_filename, scenario.__name__
        settings = ranks, folder, timeout, dict(os.environ), place, args
        processes = [context.Process(target=_rank, args=(rank, *settings)) for rank in range(ranks)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + limit
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        late = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for rank in late:
            processes[rank].kill()
        paths = {rank: f"{folder}/{rank}" for rank in range(ranks)}
        reports = {rank: torch.load(path, weights_only=False) for rank, path in paths.items() if os.path.exists(path)}
    failures = [f"rank {rank}: {report['error']}" for rank, report in reports.items() if "error" in report]
    assert not failures, "\n".join(failures)
    assert not late, f"ranks {late} were still running after {limit} s"
    assert set(paths) - set(reports) == set(may_die)
    return [report["result"] for report in reports.values()]


def _rank(rank, ranks, folder, timeout, environment, place, args):
    os.environ.update(environment)
    os.environ["GLOO_SOCKET_IFNAME"] = _loopback()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        scenario = runpy.run_path(place[0])[place[1]]
        store = dist.FileStore(f"{folder}/store", ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=timeout))
        report = {"result": scenario(rank, *args)}
    except BaseException:
        report = {"error": traceback.format_exc()}
    torch.save(report, f"{folder}/{rank}")
    os._exit(0)
