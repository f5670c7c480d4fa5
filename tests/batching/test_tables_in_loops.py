"""A table that a loop looks up gets a sparse gradient where eager's does, or where its optimizer wants one."""

import copy

import pytest
import torch
from support import assert_batched, assert_same
from torch import nn

import jagfuse
from jagfuse import training
from jagfuse.inference import quantize


class Pooled(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.table, self.gain = nn.Embedding(30, 4, padding_idx=2, **settings), nn.Parameter(torch.randn(4))

    def forward(self, ids, lengths):
        pooled = []
        for row in ids.split(lengths.tolist()):
            scale = (self.gain * len(row)).tanh()
            pooled.append((self.table(row) * scale).sum(0))
        return torch.stack(pooled)


def arguments(sizes):
    return torch.arange(sum(sizes)) % 6, torch.tensor(sizes)


def gradients(call, model, args):
    return torch.autograd.grad(call(*args).square().sum(), [model.table.weight, model.gain])


@pytest.mark.slow
@pytest.mark.on_kernels
@pytest.mark.parametrize("is_sparse", [True, False], ids=["sparse=True", "under an optimizer"])
def test_the_gradient_is_sparse(is_sparse):
    model = Pooled(sparse=is_sparse)
    twin, optimizer = copy.deepcopy(model), None if is_sparse else training.SGD([model.table.weight], lr=0.1)
    compiled = torch.compile(model, backend="jagfuse", options={"strict": True}, dynamic=True)
    for args in (arguments([3, 0, 5]), arguments([1, 4, 2, 2])):
        table, gain = gradients(compiled, model, args)
        assert table.is_sparse and table.coalesce().indices().tolist() == [[0, 1, 3, 4, 5]]
        assert_same([table.to_dense(), gain], [each.to_dense() for each in gradients(twin, twin, args)])
    del optimizer


def test_any_other_table_stays_fused_with_its_loop():
    report = jagfuse.explain(Pooled(), *arguments([3, 0, 5]))
    assert [finding.pass_name for finding in report.rewrites] == ["batch"]


@pytest.mark.falls_back
def test_a_bad_id_raises():
    with pytest.raises(IndexError, match="index out of range in self"):
        torch.compile(Pooled(sparse=True), backend="jagfuse")(torch.tensor([1, 30, 3]), torch.tensor([2, 1]))


def test_rows_that_are_dropped_must_not_show_in_the_gradient():
    table = nn.Embedding(30, 4, sparse=True)

    def function(ids, lengths):
        kept = []
        for row in ids.split(lengths.tolist()):
            total = table(row).sum(0)
            if len(row) > 1:
                kept.append(total)
        return torch.stack(kept)

    assert "sparse=True" in jagfuse.explain(function, *arguments([3, 1, 5])).declined[0].reason


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_table_is_one_lookup_for_all_rows(bits):
    class Quantized(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.bag = nn.Embedding(30, 5), nn.EmbeddingBag(30, 4, padding_idx=2)

        def forward(self, ids, lengths):
            rows = ids.split(lengths.tolist())
            return torch.stack([torch.cat([self.table(row).sum(0), self.bag(row[None])[0]]) for row in rows])

    report = assert_batched(quantize(Quantized(), bits=bits), arguments([3, 0, 9]), passes=("batch", "tables"))
    assert "row by row" not in str(report)
