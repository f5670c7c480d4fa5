"""Ids that come in one tensor, feature after feature, are looked up where they lie."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import assert_compiles_for_gpus, assert_same, observe, without_inductor
from torch import nn
from torch._dynamo.utils import counters

import jagfuse
from jagfuse.inference import quantize
from jagfuse.ir.tables import TableInputError

pytestmark = pytest.mark.slow

OFFSETS = {
    "padded": (True, lambda lengths, k: F.pad(lengths[k].cumsum(0), (1, 0))),
    "joined": (True, lambda lengths, k: torch.cat([lengths.new_zeros(1), lengths.unbind()[k].cumsum(-1)])),
    "all at once": (True, lambda lengths, k: F.pad(lengths.cumsum(1), (1, 0))[k]),
    "less the lengths": (False, lambda lengths, k: lengths[k].cumsum(0) - lengths[k]),
    "less the last": (False, lambda lengths, k: F.pad(lengths[k].cumsum(0), (1, 0))[:-1]),
}


class Features(nn.Module):
    """Reads the features out of order, one of them twice, and leaves one out."""

    def __init__(self, closed, offsets, keys=(2, 0, 2, 3), modes=("sum", "mean", "max", "sum")):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(9, 5, mode=each, include_last_offset=closed) for each in modes)
        self.offsets, self.keys = offsets, keys

    def forward(self, values, weights, lengths):
        sizes, pooled = lengths.sum(1).tolist(), []
        ids, factors = values.split(sizes), weights.split(sizes)
        for bag, k in zip(self.bags, self.keys):
            pooled.append(bag(ids[k], self.offsets(lengths, k), factors[k] if k == 3 else None))
        return torch.cat(pooled, 1)


def batch(bags, device="cpu"):
    lengths = torch.randint(4, (4, bags), device=device)
    return torch.randint(9, (count := int(lengths.sum()),), device=device), torch.randn(count, device=device), lengths


def is_keyed(report):
    """No feature has offsets of its own any more, and no size is read on the host."""
    code = report.stages[-1].code
    return (
        "as_strided" in code
        and not re.search(r"\.cumsum\(0\)|\.item\(|read_integers|\.split\(", code)
        and not report.declined
    )


@pytest.mark.parametrize("spelling", OFFSETS)
@without_inductor()
def test_each_way_to_make_offsets(spelling):
    model = Features(*OFFSETS[spelling])
    compiled = torch.compile(model, backend="jagfuse", options={"target": "aten"})
    args = batch(6)
    assert is_keyed(jagfuse.explain(compiled, *args))
    assert_same(observe(compiled, args, True, [*model.parameters()]), observe(model, args, True, [*model.parameters()]))


@pytest.mark.parametrize("bits", [None, 8])
def test_the_kernels_for_any_batch(bits, target, device):
    model = Features(*OFFSETS["padded"]).to(device)
    model = quantize(model, bits=bits) if bits else model
    compiled = torch.compile(model, backend="jagfuse", dynamic=True, options={"target": target})
    with torch.no_grad():
        report = jagfuse.explain(compiled, *batch(7, device))
        assert is_keyed(report)
        before = counters["stats"]["unique_graphs"]
        for args in (batch(9, device), batch(70, device)):
            assert_same(compiled(*args), model(*args))
    assert counters["stats"]["unique_graphs"] == before
    if target == "triton":
        assert_compiles_for_gpus([each for each in report.kernels if each.name == "lookup_tables"])


def test_more_features_than_a_list_of_rows_may_have():
    bags = nn.ModuleList(nn.EmbeddingBag(9, 2, include_last_offset=True) for _ in range(65))

    def function(values, lengths):
        features = zip(bags, values.split(lengths.sum(1).tolist()), lengths)
        return torch.cat([bag(ids, F.pad(own.cumsum(0), (1, 0))) for bag, ids, own in features], 1)

    lengths = torch.randint(3, (65, 2), dtype=torch.int64)
    args, compiled = (torch.randint(9, (int(lengths.sum()),)), lengths), torch.compile(function, backend="jagfuse")
    with torch.inference_mode():
        assert is_keyed(jagfuse.explain(compiled, *args))
        assert_same(compiled(*args), function(*args))


@pytest.mark.falls_back
def test_bad_input_raises_as_in_eager():
    model, (values, weights, lengths) = Features(*OFFSETS["padded"]), batch(6)
    compiled, shifted = torch.compile(model, backend="jagfuse"), lengths.clone()
    shifted[1, :2] += torch.tensor([-9, 9])  # A feature that nothing looks up may have any lengths.
    with torch.no_grad():
        assert_same(compiled(values, weights, shifted), model(values, weights, shifted))
        for args in ((values, weights, lengths + 1), (values, weights, lengths * 0), (values + 9, weights, lengths)):
            with pytest.raises(RuntimeError) as caught:
                compiled(*args)
            assert not isinstance(caught.value, TableInputError)


def overwritten(lengths, k):
    (offsets := F.pad(lengths[k].cumsum(0), (1, 0)))[1] = 0
    return offsets


NEAR_MISSES = {
    "the offsets are written": overwritten,
    "the bags are in another order": lambda lengths, k: F.pad(lengths[k].flip(0).cumsum(0), (1, 0)),
    "the zero is at the end": lambda lengths, k: F.pad(lengths[k].cumsum(0), (0, 1)).sort().values,
    "the lengths are another feature's": lambda lengths, k: F.pad(lengths[1].cumsum(0), (1, 0)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@without_inductor()
def test_other_offsets_are_used_as_they_are(name):
    model, lengths = Features(True, NEAR_MISSES[name]), torch.tensor([[1, 2, 3], [3, 3, 0], [2, 0, 4], [1, 1, 4]])
    args, compiled = (torch.randint(9, (24,)), torch.randn(24), lengths), torch.compile(model, backend="jagfuse")
    with torch.no_grad():
        code = jagfuse.explain(compiled, *args).stages[-1].code
        assert "lookup_tables" in code and "as_strided" not in code
        assert_same(compiled(*args), model(*args))


def test_a_keyed_jagged_tensor_can_be_used_again_without_compiling_again():
    torchrec, keys = pytest.importorskip("torchrec"), [*"abcd"]
    tables = torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(9, 4, key, feature_names=[key]) for key in keys]
    )

    def model(features):
        return tables(features).values()

    compiled, counts = torch.compile(model, backend="jagfuse", options={"target": "aten"}), []
    with torch.no_grad():
        for bags in [3] * 8 + [*range(2, 10)]:
            lengths = torch.randint(2, (4 * bags,)).index_fill(0, torch.tensor([0, 1]), 1)
            features = torchrec.KeyedJaggedTensor(keys, torch.randint(9, (int(lengths.sum()),)), lengths=lengths)
            results = [compiled(features) for _ in range(3)]
            assert_same(results, [model(features)] * 3)
            counts.append(counters["stats"]["unique_graphs"])
        assert "tables" in [each.pass_name for each in jagfuse.explain(compiled, features).rewrites]
    assert len(set(counts)) == 1
