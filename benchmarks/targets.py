"""The rows of the speed table: what each one runs, and the speed that it should reach."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import table_peers
import torch
import torch.nn.functional as F
from contest import BUILDERS, EAGER, Contest, forward, size_in_bytes
from table_steps import Call, _stepper
from torch import Tensor, nn
from workloads import HAS_FBGEMM, Workload

import jagfuse
from jagfuse import inference

LEARNING_RATE, EPSILON = 0.01, 1e-8
HOST_ONLY = "this peer needs fbgemm_gpu and tables on the CPU"


class Target(NamedTuple):
    workload: str
    speed: float
    variant: str = ""
    contest: Callable[[Workload], Contest] = forward
    against: str | None = None
    """The rival that `speed` is a multiple of, if not the fastest."""
    gradients: bool = False
    has_triton: bool = True
    share: float = 1
    """Of the workload's usual batch."""

    @property
    def name(self) -> str:
        return f"{self.workload} {self.variant}".strip()

    def build(self, batch: int, device: str) -> Workload:
        batch = max(2, round(batch * self.share))
        with torch.device(device):
            if self.variant and self.workload.startswith("tables"):
                return table_peers.summed(self.workload, batch=batch)
            return BUILDERS[self.workload](batch)


class _SparseLookups(torch.overrides.TorchFunctionMode):
    """Otherwise an eager loop fills a gradient the size of the table for every row, which takes minutes."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is Tensor.__getitem__ and args[0].is_leaf and args[0].requires_grad and _picks_rows(*args):
            ids = args[1].nonzero()[:, 0] if args[1].dtype == torch.bool else args[1]
            return F.embedding(ids, args[0], sparse=True)
        return function(*args, **(kwargs or {}) | ({"sparse": True} if function is F.embedding else {}))


def _picks_rows(table: Tensor, index: Any) -> bool:
    return table.dim() == 2 and isinstance(index, Tensor) and index.dim() == 1


def with_backward(work: Workload) -> Contest:
    """Eager is checked against, but is timed only as a peer: in most, its backward is quadratic in the rows."""
    plain = forward(work)

    def measured() -> Tensor:
        result = plain.eager()
        contest.bytes_read = 2 * (plain.bytes_read + result.nbytes)  # Backward reads them again, and a gradient.
        return result

    def eager() -> list[Tensor]:
        with _SparseLookups():
            return [gradient.to_dense() for gradient in work.with_backward(measured)()]

    peers = {name: work.with_backward(peer) for name, peer in plain.peers.items()}
    contest = Contest(eager, work.with_backward(plain.ours), peers, 0, time_eager=False)
    return contest


def direct_rebatch(work: Workload) -> Contest:
    return dataclasses.replace(forward(work), ours=lambda: jagfuse.ops.rebatch(*work.args)[0])


def _eager_stepper(model: nn.Module, optimizer: str, args: tuple, gradient: Tensor) -> Call:
    """A step in plain PyTorch, on sparse gradients."""
    for bag in model.bags:
        bag.sparse = True
    weights = list(model.parameters())
    moments = [weight.new_zeros(len(weight)) for weight in weights]

    def step() -> None:
        gradients = torch.autograd.grad(model(*args), weights, gradient)
        for weight, moment, change in zip(weights, moments, gradients, strict=True):
            if optimizer == "SGD":
                weight.detach().add_(change, alpha=-LEARNING_RATE)
                continue
            change = change.coalesce()
            rows, values = change.indices()[0], change.values()
            moment[rows] += values.square().mean(1)
            weight.detach().index_add_(0, rows, values / (moment[rows, None].sqrt() + EPSILON), alpha=-LEARNING_RATE)

    return step


def training_step(work: Workload, optimizer: str) -> Contest:
    """Each contender trains its own copy of the tables, and returns them to be checked."""
    model, twin = work.eager, copy.deepcopy(work.eager)
    gradient = torch.randn_like(twin(*work.args))

    def returning(tables: Any, step: Call) -> Call:
        tables = [table.detach() for table in tables]
        return lambda: (step(), tables)[1]

    peers, absent = {}, {"FBGEMM": HOST_ONLY}
    if HAS_FBGEMM and gradient.is_cpu:
        peer, trained = table_peers.fbgemm_step(work, optimizer, LEARNING_RATE)
        peers, absent = {"FBGEMM": returning(trained, lambda: peer(gradient))}, {}
    eager = returning(twin.parameters(), _eager_stepper(twin, optimizer, work.args, gradient))
    ours = returning(model.parameters(), _stepper(model, optimizer, work.args, gradient))
    # The rows are read in forward, then read and written by the update.
    read, written = 2 * work.bytes_read + gradient.nbytes, work.bytes_read + gradient.nbytes
    return Contest(eager, ours, peers, read, written, absent=absent)


def int8_lookup(work: Workload) -> Contest:
    """Eager is the quantized model, not compiled. torch's own quantized bags must agree with it."""
    weight, ids = work.eager.bags[0].weight, work.args[0]
    has_peers = HAS_FBGEMM and weight.is_cpu
    peers = table_peers.int8_peers(work) if has_peers else {}
    row_bytes = weight.shape[1] + 8  # with its scale and bias
    bytes_read = sum(map(len, ids)) * row_bytes + size_in_bytes(work.args)
    contest = forward(Workload(inference.quantize(work.eager), work.args, peers, bytes_read))
    return dataclasses.replace(contest, unchecked={"FBGEMM"}, absent={} if has_peers else {"FBGEMM": HOST_ONLY})


PRODUCTS = {"self_attention": 1.5, "gated_attention": 2.0, "experts": 1.5, "large_experts": 0.95}
PRODUCTS |= {"pairwise_loss": 1.5, "target_attention": 1.5, "maxsim": 2.0, "group_by": 1.0}
WITH_STATE = {"recurrent": 1.5, "discounted_returns": 3.0}

TARGETS = [
    *(Target(name, speed) for name, speed in PRODUCTS.items()),
    *(Target(name, speed, "with backward", with_backward, gradients=True) for name, speed in PRODUCTS.items()),
    *(Target(name, speed) for name, speed in WITH_STATE.items()),
    *(Target(name, speed, "with backward", with_backward, gradients=True) for name, speed in WITH_STATE.items()),
    Target("padded_attention", 1.3),
    Target("sentence_encoder", 1.15),
    Target("padded_attention", 1.3, "with backward", with_backward, gradients=True),
    Target("sentence_encoder", 1.15, "with backward", with_backward, gradients=True, share=0.5),
    Target("mask_loop", 0.9),
    Target("jagged_broadcast", 1.5),
    Target("segment_mean", 1.2),
    Target("attention_pool", 2.5),
    Target("tables_26", 1.3),
    Target("tables_300", 0.8),
    Target("tables_300_keyed", 1.0),
    Target("remote_pool", 1.2),
    Target("rebatch", 6.0, against=EAGER),
    Target("rebatch", 1.0, "by ops.rebatch", direct_rebatch, against="FBGEMM", has_triton=False),
    *(
        Target(name, 1.5, "with backward", with_backward, gradients=True)
        for name in ("jagged_broadcast", "segment_mean", "attention_pool")
    ),
    *(
        Target(name, speed, f"step, {optimizer}", partial(training_step, optimizer=optimizer), gradients=True)
        for name, speed in (("tables_26", 1.5), ("tables_300", 1.0))
        for optimizer in table_peers.OPTIMIZERS
    ),
    Target("tables_26", 1.3, "8-bit", int8_lookup),
    Target("tables_300", 0.8, "8-bit", int8_lookup),
]
