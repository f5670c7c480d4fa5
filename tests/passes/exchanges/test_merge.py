"""Hand-written exchanges on real gloo groups, against the same code run eagerly."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from support import assert_same, observe
from table_support import QuickBackend, bags_of, collectives, on_ranks
from torch import nn

from jagfuse.ir.exchange import ProtocolError

pytestmark = pytest.mark.slow

ROWS = 20
WIDTHS, MODES = (8, 3, 8, 5, 16), ("mean", "sum", "mean", "mean", "sum")


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, partial, received, sent):
        ctx.splits = sent, received
        return in_place(partial, received, sent)

    @staticmethod
    def backward(ctx, gradient):
        return in_place(gradient.contiguous(), *ctx.splits), None, None


class Halving(torch.autograd.Function):
    forward = Exchange.__dict__["forward"]

    @staticmethod
    def backward(ctx, gradient):
        return in_place(gradient / 2, *ctx.splits), None, None


def functional(partial, received, sent):
    return funcol.wait_tensor(funcol.all_to_all_single_autograd(partial, received, sent, dist.group.WORLD))


def in_place(partial, received, sent):
    arrived = partial.new_empty(sum(received), partial.shape[1])
    dist.all_to_all_single(arrived, partial, received, sent)
    return arrived


def flattened(partial, received, sent):
    width = partial.shape[1]
    return functional(partial.flatten(), [n * width for n in received], [n * width for n in sent]).view(-1, width)


def scattered(partial, received, sent):
    return funcol.wait_tensor(funcol.reduce_scatter_tensor_autograd(partial, "sum", 0, dist.group.WORLD))


class ByHand(nn.Module):
    """Each rank pools every rank's bags from its own rows, and the owner of a bag sums and divides."""

    def __init__(self, exchanges):
        super().__init__()
        self.exchanges = exchanges
        self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, w, mode="sum", include_last_offset=True) for w in WIDTHS)

    def forward(self, features, lengths, batches):
        fields = []
        for t, (bag, exchange) in enumerate(zip(self.bags, self.exchanges, strict=True)):
            own = len(lengths[t])
            arrived = exchange(bag(*features[t]), [own] * len(batches[t]), batches[t])
            pooled = arrived if exchange is scattered else arrived.view(len(batches[t]), own, WIDTHS[t]).sum(0)
            fields.append(pooled / lengths[t].clamp(min=1)[:, None] if MODES[t] == "mean" else pooled)
        return torch.cat(fields, 1) if len(set(map(len, lengths))) == 1 else fields


def inputs(rank, batches):
    """`batches` gives each table's batch size on each rank."""
    features = [bags_of(ROWS, sum(sizes)) for sizes in batches]
    return features, [torch.randint(0, 5, (sizes[rank],)) for sizes in batches], batches


def count_and_compare(model, compiled, args, grad=True):
    """The numbers of collectives that the compiled model makes forward and backward."""
    weights, start = list(model.parameters()), collectives()
    with torch.set_grad_enabled(grad):
        compiled(*args)
    forward = collectives() - start
    actual = observe(compiled, args, grad, weights)
    backward = collectives() - start - 2 * forward
    assert_same(actual, observe(model, args, grad, weights))
    return forward, backward


def five_exchanges(rank):
    torch.manual_seed(rank)
    model = ByHand([functional] * 5)
    return count_and_compare(model, torch.compile(model, backend="jagfuse"), inputs(rank, [[4, 4]] * 5))


def test_five_exchanges_become_one_collective_forward_and_one_backward():
    assert on_ranks(2, five_exchanges) == [(1, 1)] * 2


def every_form(rank):
    torch.manual_seed(rank)
    ranks = dist.get_world_size()
    even, uneven = [[4] * ranks] * 5, [[5, 0, 2][:ranks]] * 5
    differing = [[3, 2 + t, 4][:ranks] for t in range(5)]  # Rank 0's own rows can lie side by side, and rank 1's not.
    for exchanges, grad, calls, expected in [
        ([functional] * 5, True, [uneven, differing], (1, 1)),
        ([in_place] * 5, False, [uneven], (1, 0)),
        ([scattered, functional, scattered, Exchange.apply, Exchange.apply], True, [even, [[6] * ranks] * 5], (1, 1)),
        ([flattened] * 5, True, [even], (1, 1)),
        ([functional] * 4 + [Halving.apply], True, [even], (2, 2)),
    ]:
        torch._dynamo.reset()
        model, backend = ByHand(exchanges), QuickBackend()
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        for batches in calls:
            assert count_and_compare(model, compiled, inputs(rank, batches), grad) == expected, exchanges
        if flattened not in exchanges and Halving.apply not in exchanges:
            assert backend.groups[0] == [5], "the lookups write straight into the send buffer"
    assert "does more than an all-to-all" in backend.journal.declined[0].reason


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_form_of_exchange_merges_with_unequal_widths_and_splits(ranks):
    on_ranks(ranks, every_form)


def even(tensor):
    return funcol.wait_tensor(funcol.all_to_all_single(tensor, None, None, dist.group.WORLD))


def near_misses(rank):
    def chained(a, b):
        return even(even(a) + b)

    def across_another_collective(a, b):
        return even(a), funcol.wait_tensor(funcol.all_reduce(a, "sum", dist.group.WORLD)), even(b)

    def through_one_buffer(a, b):
        first = even(a).clone()
        return first, even(a.copy_(b))

    torch.manual_seed(rank)
    for function in (chained, across_another_collective, through_one_buffer):
        backend, args = QuickBackend(), (torch.randn(4, 3), torch.randn(4, 3))
        assert_same(observe(torch.compile(function, backend=backend), args, False), observe(function, args, False))
        assert not backend.journal.rewrites

    def pooling(divisor_of):
        def function(table, ids, lengths):
            results = []
            for _ in range(2):
                partial = F.embedding_bag(ids, table, lengths.cumsum(0) - lengths, mode="sum")
                results.append(even(partial) / divisor_of(lengths)[:, None])
            return results

        return function

    def overwriting(lengths):
        lengths[lengths == 0] = 1
        return lengths

    args = torch.randn(ROWS, 4), torch.arange(9), torch.tensor([0, 3, 2, 4])
    for divisor_of, lines in ((overwriting, [overwriting.__code__.co_firstlineno + 1]), (lambda n: n.clamp(min=1), [])):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = observe(torch.compile(pooling(divisor_of), backend=QuickBackend()), args, False)
        assert_same(actual, observe(pooling(divisor_of), args, False))
        assert [warning.lineno for warning in caught if "writes to lengths" in str(warning.message)] == lines


def test_dependent_exchanges_stay_apart_and_overwritten_lengths_warn():
    on_ranks(2, near_misses)


def breaking_at_first(rank):
    def function(x):
        first = even(x), even(x)
        if rank == 1:
            torch._dynamo.graph_break()
        return first, even(x), even(x)

    start = collectives()
    with pytest.raises(ProtocolError, match="2 of torch"):
        torch.compile(function, backend=QuickBackend())(torch.ones(2, 2))
    assert collectives() == start


def test_ranks_that_merge_differently_raise_before_anything_is_sent():
    on_ranks(2, breaking_at_first, limit=60)


def unable_later(rank, cause):
    def function(x, breaks):
        results = []
        for _ in range(3):
            if breaks:
                torch._dynamo.graph_break()
            results.append(even(x))
        return results

    compiled = torch.compile(function, backend=QuickBackend())
    torch._dynamo.config.recompile_limit = 1 if cause == "limit" else 8
    compiled(torch.ones(2, 2), False)
    start = collectives()
    if rank == 0:
        with pytest.raises(RuntimeError):  # Rank 1 has left.
            compiled(torch.ones(2, 2), False)
        return
    for _ in range(2):
        with pytest.raises(ProtocolError, match="cannot be compiled that way again"):
            compiled(torch.ones(2, 2), True) if cause == "break" else compiled(torch.ones(2, 2).T, False)
    assert collectives() == start


@pytest.mark.parametrize("cause", ["limit", "break"])
def test_a_rank_that_can_no_longer_merge_raises_and_sends_nothing(cause):
    on_ranks(2, unable_later, cause, timeout=30, limit=90)


def never_merging(rank):
    if rank == 0:
        compiled, start = torch.compile(lambda x: (even(x), even(x)), backend=QuickBackend()), collectives()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), dist.group.WORLD)
        with pytest.raises(ProtocolError, match="some rank did not"):
            compiled(torch.ones(2, 2))
        assert collectives() == start
    else:
        with pytest.raises(RuntimeError):
            even(torch.ones(2, 2))


def test_a_rank_does_not_merge_against_one_that_runs_eagerly():
    on_ranks(2, never_merging, timeout=30, limit=90)
