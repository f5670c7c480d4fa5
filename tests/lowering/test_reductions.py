"""Each record of `REDUCTIONS`, from a user's loop to a kernel for each target."""

import pytest
import torch
from support import assert_batched, assert_compiles_for_gpus, only_our_kernels, without_inductor

from jagfuse.ir.reductions import REDUCTIONS
from jagfuse.kernels import watch


def arguments(kind, device="cpu"):
    """The columns of the first row have no zero, one and two. Their items tie, too."""
    lengths = torch.tensor([3, 1, 11, 2] if REDUCTIONS[kind].picks else [3, 0, 11, 1], device=device)
    values = torch.rand(int(lengths.sum()), 3, device=device) + 0.5
    values[:3] = torch.tensor([[2.0, 0.0, 0.0], [-1.0, 3.0, 0.0], [2.0, 0.5, -4.0]])
    return values, lengths


@pytest.mark.slow
@pytest.mark.parametrize("kind", REDUCTIONS)
def test_a_reduction_over_the_items_of_each_row_is_one_kernel(kind, target, device):
    def reduced(row):
        return getattr(row, kind)(0).values if kind in ("max", "min") else getattr(row, kind)(0)

    def function(values, lengths):
        return torch.stack([reduced(row * 1.5) for row in values.split(lengths.tolist())])

    with only_our_kernels(), watch.launches() as kernels:
        report = assert_batched(function, arguments(kind, device), options={"target": target})
    assert [kernel.target for kernel in report.kernels if "reduce" in kernel.name] == [target]
    assert_compiles_for_gpus(kernels)


@pytest.mark.parametrize(
    "product",
    [
        lambda row: row.prod(),
        lambda row: row.prod(1).sum(),
        lambda row: torch.prod(row, dim=0, keepdim=True),
        lambda row: (row > 0).prod(0),
        lambda row: (row * 9).to(torch.int8).prod(0, dtype=torch.int16),
    ],
    ids=["of all", "of lanes", "keywords", "flags", "narrow integers"],
)
def test_other_spellings_of_a_product(product):
    def function(values, lengths):
        return torch.stack([product(row) for row in values.split(lengths.tolist())])

    with without_inductor():
        assert_batched(function, arguments("prod"))
