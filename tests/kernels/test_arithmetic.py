"""The hand-written arithmetic of the C++ kernels, against torch in double precision."""

import pytest
import torch
from support import only_our_kernels, ragged, threads

from jagfuse.ir.diagnostics import Kernel
from jagfuse.ir.jagged import ops
from jagfuse.kernels import cpp, watch
from jagfuse.kernels.native import BAD_ARGUMENT, NativeKernel

pytestmark = pytest.mark.slow

TALL_PRODUCT = NativeKernel(Kernel("tall_product", "cpp", '#include "tall_product.h"\n'), results=1)


@pytest.mark.parametrize(("function", "ulps"), [(torch.exp, 2), (torch.log, 2), (torch.erf, 8)])
def test_a_function_is_close_for_floats_of_every_size(function, ulps):
    spread = torch.arange(-(2**31), 2**31, 2**15 + 1).int().view(torch.float32)
    numbers = torch.cat([spread, torch.tensor([0.0, -0.0, 1.0, torch.inf, -torch.inf])])[:, None]
    with only_our_kernels(), watch.launches() as kernels:
        found = torch.compile(lambda x: function(ops.rows(x)), backend="jagfuse")(numbers)
    assert f"jf::{function.__name__}<float>" in next(iter(kernels)).source
    expected = function(numbers.double()).float()
    torch.testing.assert_close(found, expected, rtol=ulps * 2**-23, atol=2**-148, equal_nan=True)


def _laid_out(matrix, layout):
    spread = matrix.repeat_interleave(2, 1)[:, ::2]
    return {"rows": matrix, "columns": matrix.T.contiguous().T, "strided": spread}[layout]


@pytest.mark.parametrize("shape", [(0, 9, 8), (8, 0, 9), (1, 8, 8), (7, 300, 23), (1001, 50, 33), (19, 5003, 40)])
@pytest.mark.parametrize("left_layout", ["rows", "columns", "strided"])
def test_a_tall_product_of_any_shape_and_layout(shape, left_layout):
    left, right = torch.randn(shape[:2]), torch.randn(shape[1:])
    for right_layout in ("rows", "columns", "strided"):
        with threads(3):
            status, (result,) = TALL_PRODUCT([_laid_out(left, left_layout), _laid_out(right, right_layout)], ())
        assert not status
        torch.testing.assert_close(result, (left.double() @ right.double()).float(), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("shape", [(1001, 50, 33), (19, 5003, 40)])
def test_a_tall_product_in_bfloat16_rounds_once(shape):
    left, right = torch.randn(shape[1::-1]).bfloat16().T, torch.randn(shape[1:]).bfloat16()
    (result,) = TALL_PRODUCT([left, right], ())[1]
    torch.testing.assert_close(result, (left.double() @ right.double()).bfloat16(), rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("value", [1.0, torch.inf, torch.nan])
def test_the_zeros_of_a_sparse_factor_are_skipped_only_beside_finite_numbers(value):
    gradient, weight, items = (
        torch.randn(500, 40) * (torch.rand(500, 40) < 0.02),
        torch.randn(40, 9),
        torch.randn(500, 9),
    )
    weight[3, 4] = items[300, 2] = gradient[7, 7] = value
    for left, right in ((gradient, weight), (gradient.T, items)):
        torch.testing.assert_close(TALL_PRODUCT([left, right], ())[1][0], left @ right, equal_nan=True)


def test_a_tall_product_refuses_other_tensors():
    for right in (torch.ones(4, 8), torch.ones(3, 8).double(), torch.ones(3)):
        assert TALL_PRODUCT([torch.ones(5, 3), right], ())[0] == BAD_ARGUMENT


@pytest.mark.parametrize("is_untuned", [False, True])
def test_a_small_shared_weight_goes_to_our_kernel_only_where_blas_is_slow(is_untuned, monkeypatch):
    def loop(items, lengths, weight):
        return torch.stack([(row @ weight).relu().sum(0) for row in items.split(lengths.tolist())])

    monkeypatch.setattr(cpp, "slow_product_dtypes", lambda: (torch.float32,) * is_untuned)
    args = *ragged([3, 0, 50], 16)[:2], torch.randn(16, 9)
    with only_our_kernels(), watch.launches() as kernels:
        torch.testing.assert_close(torch.compile(loop, backend="jagfuse")(*args), loop(*args), rtol=1e-4, atol=1e-4)
    assert ("tall_product" in {kernel.name for kernel in kernels}) == is_untuned
