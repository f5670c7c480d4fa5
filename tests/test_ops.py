import pytest
import torch
from support import assert_batched, assert_compiles_for_gpus, assert_same, observe, ragged, without_inductor

from jagfuse import ops
from jagfuse.kernels import watch

pytestmark = pytest.mark.slow

FEATURES = 3


def request(batch, dtype=torch.float32, device="cpu"):
    values, lengths, _ = ragged(torch.randint(0, 4, (FEATURES * batch,)).tolist() or [0], device=device)
    return (values * 100).to(dtype), lengths[: FEATURES * batch].view(FEATURES, batch)


def rebatch_by_loops(requests):
    pieces = [values.split(lengths.sum(1).tolist()) for values, lengths in requests]
    return torch.cat([piece[f] for f in range(FEATURES) for piece in pieces]), torch.cat([n for _, n in requests], 1)


def segments(values, lengths, per_row):
    reduced = [each(values, lengths) for each in (ops.segment_sum, ops.segment_mean, ops.segment_max, ops.segment_min)]
    return *reduced, ops.segment_softmax(values, lengths), ops.segment_broadcast(per_row, lengths, len(values))


def segments_by_loops(values, lengths, per_row):
    rows = values.split(lengths.tolist())
    reduced = [torch.stack([each(row, 0) for row in rows]) for each in (torch.sum, torch.mean, torch.amax, torch.amin)]
    return *reduced, torch.cat([row.softmax(0) for row in rows]), per_row.repeat_interleave(lengths, 0)


def test_segment_functions(target, device):
    values, lengths, _ = ragged([2, 1, 40, 3], device=device)
    args = (values, lengths.int(), torch.randn(4, 2, device=device))
    expected = observe(segments_by_loops, args)
    assert_same(observe(segments, args), expected)
    with watch.launches() as kernels:
        assert_same(observe(torch.compile(segments, backend="jagfuse", options={"target": target}), args), expected)
    assert {kernel.target for kernel in kernels} == {target}
    assert_compiles_for_gpus(kernels)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_rebatch_and_back_eagerly(dtype):
    requests = [request(batch, dtype) for batch in (2, 0, 5, 1)]
    with watch.launches() as kernels:
        joined = ops.rebatch(requests)
    assert [kernel.name for kernel in kernels] == ["rebatch"]
    torch.testing.assert_close(joined, rebatch_by_loops(requests), rtol=0, atol=0)
    torch.testing.assert_close(ops.unbatch(*joined, [2, 0, 5, 1]), requests, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change", [lambda x: x.repeat_interleave(2, -1)[..., ::2], lambda x: x.double(), lambda x: x * 1j, torch._neg_view]
)
def test_requests_that_cannot_be_copied_as_bytes_are_joined_too(change):
    requests = [(torch.randn(3, 2), torch.tensor([[1], [2]])) for _ in range(2)]
    requests[1] = change(requests[1][0]), requests[1][1]
    values, _ = ops.rebatch(requests)
    (first, _), (second, _) = requests
    assert values.tolist() == torch.cat([first[:1], second[:1], first[1:], second[1:]]).tolist()


@pytest.mark.parametrize(
    "function", [ops.rebatch, rebatch_by_loops, lambda requests: ops.unbatch(*ops.rebatch(requests), [2, 0, 5])]
)
def test_rebatch_compiled_with_gradients(function, target, device):
    args = ([request(batch, device=device) for batch in (2, 0, 5)],)
    with watch.launches() as kernels:
        actual = observe(torch.compile(function, backend="jagfuse", options={"target": target}), args)
    assert_same(actual, observe(function, args))
    assert any("take" in kernel.name for kernel in kernels)
    assert_compiles_for_gpus(kernels)


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_way_back_written_as_loops_is_batched(dynamic):
    def unbatch_by_loops(values, lengths, batch_sizes):
        counts = torch.stack([part.sum(1) for part in lengths.split(batch_sizes, 1)], 1)
        per_feature = values.split(lengths.sum(1).tolist())
        pieces = [feature.split(count.tolist()) for feature, count in zip(per_feature, counts)]
        return [torch.cat([piece[number] for piece in pieces]) for number in range(len(batch_sizes))]

    with without_inductor():
        assert_batched(unbatch_by_loops, (*request(7), [2, 0, 5]), dynamic=dynamic)


def test_unpad_is_a_view_of_the_real_rows():
    padded = torch.randn(9, 2)
    real = ops.unpad(padded, torch.tensor([[1, 2], [0, 3]]))
    assert (real.shape, real.data_ptr()) == ((6, 2), padded.data_ptr())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (ops.unpad, (torch.ones(4), torch.tensor([3, 4])), "add up to 7, but the reply has 4"),
        (ops.unpad, (torch.ones(4), torch.tensor([3, -2])), "-2, at position 1"),
        (ops.segment_sum, (torch.ones(4), torch.tensor([2**62] * 4 + [4])), "but values has 4"),
        (
            ops.rebatch,
            ([(torch.ones(2), torch.ones(2, 1).long()), (torch.ones(3), torch.ones(3, 1).long())],),
            "3 features, but request 0 has 2",
        ),
        (
            ops.rebatch,
            ([(torch.ones(2), torch.ones(2, 1).long()), (torch.ones(5), torch.ones(2, 2).long())],),
            "add up to 4, but request 1 has 5",
        ),
        (ops.unbatch, (torch.ones(4), torch.ones(2, 2).long(), [1, 2]), "add up to 3, but the batch has 2"),
    ],
)
@pytest.mark.falls_back
def test_bad_input_gives_both_numbers(function, args, message, compiled):
    with pytest.raises(ValueError, match=message):
        (torch.compile(function, backend="jagfuse") if compiled else function)(*args)
