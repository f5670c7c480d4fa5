"""Scatters that may collide run on all of a CPU's threads, and give the same bits each time."""

import pytest
import torch
from support import assert_same, observe, only_our_kernels, ragged, threads

from jagfuse.ir.jagged import ops
from jagfuse.kernels import watch

pytestmark = pytest.mark.slow

LENGTHS = (700, 0, 3, *[40] * 30)


def scattered(places, accumulates):
    def graph(values, lengths, ids):
        weights = (values * ops.broadcast(ops.reduce(values, lengths, "amax"), lengths, len(values))).mean(1, True)
        return ops.put(values.new_ones(places, values.shape[1]), [ids], values * weights, accumulates)

    return graph


def run(graph, args, count):
    with only_our_kernels(), threads(count), watch.launches() as kernels:
        return torch.compile(graph, backend="jagfuse", fullgraph=True)(*args), [each.source for each in kernels]


@pytest.mark.parametrize("accumulates", [True, False])
def test_each_place_of_a_large_result_is_written_by_one_thread_in_order(accumulates):
    values, lengths, _ = ragged(LENGTHS, 32)
    graph, args = scattered(1000, accumulates), (values, lengths, torch.randint(50, (len(values),)) * 20)
    (alone, _), (together, sources) = run(graph, args, 1), run(graph, args, 3)
    assert "for_rows_together" in sources[-1] and "total" not in sources[-1].partition("run_row")[2]
    assert torch.equal(alone, together)
    with threads(1):
        torch.testing.assert_close(together, graph(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_a_small_sum_is_taken_in_parts(dtype):
    def graph(values, lengths, ids):
        return ops.put(values.new_ones(5, 32), [ids], values * ops.positions(lengths, len(values))[:, None], True)

    values, lengths, _ = ragged(LENGTHS, 32)
    args = (values * 9).to(dtype), lengths, torch.randint(5, (len(values),))
    (first, sources), (second, _) = run(graph, args, 3), run(graph, args, 3)
    assert "for_parts" in sources[-1] and torch.equal(first, second)
    assert_same(first, graph(*args))


@pytest.mark.parametrize("places", [5, 1000])
def test_a_bad_place_raises(places):
    values, lengths, _ = ragged(LENGTHS, 32)
    ids = torch.zeros(len(values), dtype=torch.long)
    ids[-7] = places
    with pytest.raises(IndexError):
        run(scattered(places, True), (values, lengths, ids), 3)


@pytest.mark.parametrize("spoil", ["nothing", "a repeat", "a short last row"])
def test_a_shuffle_needs_no_zeros_only_if_it_writes_each_place_once(spoil):
    def loop(items, order, offsets):
        return torch.stack([items[order[offsets[i] : offsets[i + 1]]].sum(0) * i for i in range(len(offsets) - 1)])

    def gradient(function):
        return torch.autograd.grad(function(items, order, offsets).square().sum(), items)[0]

    items, _, offsets = ragged(LENGTHS, 32)
    items.requires_grad_()
    order = torch.randperm(len(items)) - len(items) * (torch.arange(len(items)) % 2)
    order[5] = order[900 if spoil == "a repeat" else 5]
    offsets[-1] -= 3 * (spoil == "a short last row")
    with threads(3), watch.launches() as kernels:
        actual = gradient(torch.compile(loop, backend="jagfuse", fullgraph=True))
    assert any("places.cover" in kernel.source for kernel in kernels)
    torch.testing.assert_close(actual, gradient(loop), rtol=1e-4, atol=1e-2)


def test_a_shuffle_into_part_of_each_place_keeps_its_zeros():
    def graph(values, lengths, ids):
        scaled = values * ops.positions(lengths, len(values))[:, None]
        return ops.put(values.new_zeros(len(values), 2, 32), [ids, torch.zeros_like(ids)], scaled, True)

    values, lengths, _ = ragged(LENGTHS, 32)
    args = values, lengths, torch.randperm(len(values))
    actual, sources = run(graph, args, 3)
    assert "places.cover" not in sources[-1]
    assert_same(actual, graph(*args))


def test_a_bad_place_in_a_shuffle_raises():
    def graph(values, lengths, ids):
        return ops.put(torch.zeros_like(values), [ids], values * ops.positions(lengths, len(values))[:, None], True)

    values, lengths, _ = ragged(LENGTHS, 32)
    ids = torch.randperm(len(values))
    assert "places.cover" in run(graph, (values, lengths, ids), 3)[1][-1]
    ids[-7] = 2**40
    with pytest.raises(IndexError):
        run(graph, (values, lengths, ids), 3)


PARTS = {
    "all": (lambda rows: rows, True),
    "a transpose": (lambda rows: rows.transpose(1, 2), True),
    "a diagonal": (lambda rows: rows.diagonal(0, 1, 2), False),
}


@pytest.mark.parametrize(("part", "skips_zeros"), PARTS.values(), ids=PARTS)
def test_runs_that_cover_a_gradient_need_no_zeros_only_if_they_fill_each_item(part, skips_zeros):
    def loop(items, offsets):
        return torch.stack([part(items[offsets[i] : offsets[i + 1]]).square().sum(0) for i in range(len(offsets) - 1)])

    def gradient(function):
        return torch.autograd.grad(function(items, offsets).sum(), items)[0]

    items, _, offsets = ragged((5, 0, 3, 9), 16)
    items = items.view(-1, 4, 4).requires_grad_()
    with watch.launches() as kernels:
        actual = gradient(torch.compile(loop, backend="jagfuse", fullgraph=True))
    assert any(".cover(" in kernel.source for kernel in kernels) == skips_zeros
    assert_same(actual, gradient(loop))


def test_two_reads_of_a_row_add_their_gradients_to_one_buffer(target, device):
    def differences(padded, lengths):
        out = []
        for i, n in enumerate(lengths.tolist()):
            out.append(sum((padded[i, t + 1] * padded[i, n - 1 - t] for t in range(n)), padded.new_zeros(2)))
        return torch.stack(out)

    args = torch.randn(4, 6, 2, device=device), torch.tensor([5, 1, 2, 3], device=device)
    compiled = torch.compile(differences, backend="jagfuse", options={"target": target, "strict": True})
    with only_our_kernels(), watch.launches() as kernels:
        assert_same(observe(compiled, args), observe(differences, args))
    (backward,) = (kernel for kernel in kernels if "put" in kernel.name)
    assert "out1" not in backward.source
