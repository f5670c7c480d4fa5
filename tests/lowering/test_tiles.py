"""Products and pairs within a row run as tiles, store nothing for a pair, and equal eager."""

import pytest
import torch
from product_programs import (
    MASKED,
    PAIRS,
    PRODUCTS,
    causal_heads,
    each_row,
    gated,
    in_a_branch,
    own_weights,
    plain_attention,
    ranking,
    sliding_window,
)
from support import assert_batched, assert_same, observe, only_our_kernels, ragged, threads, without_inductor

from jagfuse.kernels import row_launchers, triton_loader, watch
from jagfuse.lowering.scheduling import thread_tiles

pytestmark = pytest.mark.slow

LENGTHS = (3, 0, 53, 1, 7)
PRODUCT = {"cpp": "jf::multiply", "triton": "tl.dot"}


def run(function, args, target="cpp", grad=True):
    """What can be seen of a compiled call, the source of its kernels, and the size of their largest result."""
    sizes, launcher = [0], row_launchers.CppLauncher if target == "cpp" else row_launchers.TritonLauncher
    launch = launcher.__call__

    def measuring(*arguments):
        results = launch(*arguments)
        sizes.extend(each.numel() for each in results)
        return results

    compiled = torch.compile(function, backend="jagfuse", options={"target": target, "strict": True})
    with only_our_kernels(), watch.launches() as kernels, pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "__call__", measuring)
        seen = observe(compiled, args, grad)
    return seen, "".join(kernel.source for kernel in kernels), max(sizes)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, equal_nan=True)


@pytest.mark.parametrize("function", PRODUCTS + MASKED + PAIRS, ids=lambda function: function.__name__)
def test_tiles_equal_eager(function, target, device):
    args = ragged(LENGTHS, 16, device=device)[:2]
    seen, source, largest = run(function, args, target)
    assert_close(seen, observe(function, args))
    assert (PRODUCT[target] in source) == (function not in PAIRS)
    assert ("may_skip" in source) == (function in MASKED)
    assert 0 < largest < 53 * 53


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_types_and_an_odd_strided_width(dtype, target, device):
    items, lengths, _ = ragged(LENGTHS, 38, dtype, device)
    args = items[:, ::2] / 2, lengths
    seen, source, largest = run(plain_attention, args, target)
    assert_same(seen, observe(plain_attention, args), dtype)
    assert PRODUCT[target] in source or (target, dtype) == ("triton", torch.float64)
    assert largest < 53 * 53


def test_scores_in_half_precision_are_scaled_before_they_could_overflow(target, device):
    @each_row
    def attend(row):
        return torch.nn.functional.scaled_dot_product_attention(row[None], row[None], row[None])[0]

    items, lengths, _ = ragged([5, 9], 64, torch.float16, device)
    seen, _, _ = run(attend, (items * 60, lengths), target, grad=False)
    assert seen[0].isfinite().all()
    assert_same(seen, observe(attend, (items * 60, lengths), grad=False), torch.float16)


@pytest.mark.falls_back
@pytest.mark.parametrize("narrow", range(3), ids=["query", "key", "value"])
def test_attention_of_two_dtypes_raises_as_in_eager(narrow):
    def attend(items, lengths):
        out = []
        for row in items.split(lengths.tolist()):
            operands = [row[None].half() if place == narrow else row[None] for place in range(3)]
            out.append(torch.nn.functional.scaled_dot_product_attention(*operands)[0])
        return torch.cat(out)

    for call in (attend, torch.compile(attend, backend="jagfuse")):
        with without_inductor(), pytest.raises(RuntimeError, match=r"dtype|scalar type"):
            call(*ragged([5, 9], 16)[:2])


def test_one_graph_serves_every_size_and_a_large_result_is_streamed():
    def loop(items, lengths, weights):
        return torch.cat([row @ weights[i] for i, row in enumerate(items.split(lengths.tolist()))])

    for lengths in ([3, 50], [1, 0, 9], [70] * 500):
        args = *ragged(lengths, 64)[:2], torch.randn(len(lengths), 64, 64) / 8
        seen, source, _ = run(loop, args)
        assert_close(seen, observe(loop, args))
    assert "write_lines" in source and "jf::multiply" in source


def test_a_large_weight_for_each_row_goes_to_blas():
    def loop(items, lengths, weights):
        rows = items.split(lengths.tolist())
        return torch.cat([(weights[i] @ row.T).T @ weights[i] for i, row in enumerate(rows) if len(row)])

    args = *ragged([3, 0, 5], 256)[:2], torch.randn(3, 256, 256) / 16
    with without_inductor():
        assert assert_batched(loop, args).stages[-1].code.count("row_products.default(") == 2


@pytest.mark.parametrize("function", [sliding_window, ranking], ids=lambda function: function.__name__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tiles_compile_for_a_gpu_without_spills(function, dtype):
    with only_our_kernels(), watch.launches() as kernels:
        observe(torch.compile(function, backend="jagfuse"), ragged([3, 4], 16, dtype)[:2])
    tiled = [twin for kernel in kernels for twin in kernel.on_cuda if "[1, 1, 1" in twin.source]
    assert len(tiled) >= 2
    for kernel in tiled:
        compiled = triton_loader.compile_for(
            kernel.source, kernel.name, dict(kernel.signature), 90, **dict(kernel.options)
        )
        assert compiled.usage()[1] == 0
        assert ("mma" in compiled.asm["ptx"]) == ("tl.dot" in kernel.source)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_masked_place_that_is_not_finite_spreads_as_in_eager(value, target, device):
    items, lengths, _ = ragged([70, 70], 16, device=device)
    items[0, 3] = value
    seen, source, _ = run(gated, (items, lengths), target, grad=False)
    assert seen[0][69].isnan().any() and "may_skip" in source
    assert_close(seen, observe(gated, (items, lengths), grad=False))


def test_a_softmax_of_masked_places_alone_is_nan(target, device):
    @each_row
    def far_behind(row):
        places = torch.arange(len(row), device=row.device)
        return (row @ row.T).masked_fill(places > places[:, None] - 40, -torch.inf).softmax(1) @ row

    args = ragged([70], 16, device=device)[:2]
    seen, source, _ = run(far_behind, args, target, grad=False)
    assert seen[0][:40].isnan().all() and "may_skip" in source
    assert_close(seen, observe(far_behind, args, grad=False))


@pytest.mark.parametrize("function", [causal_heads, ranking, in_a_branch, own_weights], ids=lambda f: f.__name__)
def test_threads_share_a_long_row_and_give_the_same_each_time(function, monkeypatch):
    monkeypatch.setattr(thread_tiles, "LONG_ROW_WORK", 2**12)
    args = ragged([5, 2100, 0, 130], 16, torch.float64)[:2]
    with threads(3):
        (first, source, _), (second, _, _) = run(function, args), run(function, args)
    assert "share.merge" in source
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert_close(first, observe(function, args))
