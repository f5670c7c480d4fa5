"""Products and pairs within a row run as tiles, store nothing for a pair, and equal eager."""

import pytest
import torch
from product_programs import MASKED, PAIRS, PRODUCTS, causal_heads, each_row, gated, plain_attention, ranking
from support import assert_same, observe, only_our_kernels, ragged, threads

from jagfuse.kernels import row_launchers, watch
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


@pytest.mark.parametrize("function", [causal_heads, ranking, PRODUCTS[-2], PRODUCTS[-1]], ids=lambda f: f.__name__)
def test_threads_share_a_long_row_and_give_the_same_each_time(function, monkeypatch):
    monkeypatch.setattr(thread_tiles, "LONG_ROW_WORK", 2**12)
    args = ragged([5, 2100, 0, 130], 16, torch.float64)[:2]
    with threads(3):
        (first, source, _), (second, _, _) = run(function, args), run(function, args)
    assert "share.merge" in source
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert_close(first, observe(function, args))
