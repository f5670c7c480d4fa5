"""The launches that real calls make, compiled by Triton's own JIT for sm_90."""

import collections
import gc
import weakref

import pytest
import torch
from support import assert_batched, assert_same, ragged
from table_support import bags_of
from torch import nn

from jagfuse import training
from jagfuse.ir.tables import Feature, Plan, Result, Table
from jagfuse.kernels import triton_loader, tuning
from jagfuse.kernels.tables.bucket import Blocks, Bucketer

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.parametrize("target", ["triton"])]


@pytest.fixture
def compiled_launches(monkeypatch):
    """For the name and source of each kernel that is launched, the different PTX that its launches compile to."""
    found, launch = collections.defaultdict(set), triton_loader.launch

    def compiling(kernel, device, grid, arguments):
        source, name, options = kernel.source, kernel.name, dict(kernel.options)
        described = [(str(x.dtype), x.data_ptr() % 256) if isinstance(x, torch.Tensor) else x for x in arguments]
        found[name, source].add(triton_loader.compile_launch(source, name, described, 90, options).asm["ptx"])
        launch(kernel, device, grid, arguments)

    monkeypatch.setattr(triton_loader, "launch", compiling)
    return found


def assert_compiled_once(launches):
    assert {name: len(versions) for (name, _), versions in launches.items() if len(versions) > 1} == {}


def assert_exact_division(launches):
    assert not any("div.full" in ptx or "div.approx" in ptx for versions in launches.values() for ptx in versions)


def attention(table, ids, offsets, query):
    pooled = []
    for i in range(len(query)):
        history = table[ids[offsets[i] : offsets[i + 1]]]
        pooled.append((history @ query[i]).softmax(0) @ history)
    return torch.stack(pooled)


def test_row_kernels_compile_once_for_all_sizes(compiled_launches, target, device):
    compiled = torch.compile(attention, backend="jagfuse", options={"target": target})
    table = torch.randn(9, 16, device=device, requires_grad=True)
    for rows, length, first_id in [(3, 2, 0), (16, 1, 1), (17, 16, 2), (32, 3, 0)]:
        ids = torch.randint(9, (rows * length + first_id,), device=device)[first_id:]
        args = table, ids, ragged([length] * rows, device=device)[2], torch.randn(rows, 16, device=device)
        for each in args[1:]:
            torch._dynamo.mark_dynamic(each, 0)
        assert_same(result := compiled(*args), attention(*args))
        result.sum().backward()
    assert len(compiled_launches) >= 2
    assert_compiled_once(compiled_launches)


def test_table_kernels_compile_once_for_all_sizes(compiled_launches, target, device):
    bag = nn.EmbeddingBag(300, 16, mode="mean", include_last_offset=True, device=device)
    compiled = torch.compile(lambda *args: bag(*args), backend="jagfuse", options={"target": target})
    optimizer = training.RowWiseAdagrad(bag.parameters(), target=target)
    plan = Plan((Table("a", 16, torch.float32),), (Feature(0, "sum", "bounds"),), (Result(1, torch.float32),))
    bucketer = Bucketer(plan, [Blocks(150, 2)], target)
    for bags in (3, 16, 33):
        ids, offsets = bags_of(300, bags, device=device)
        compiled(ids, offsets).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        bucketer.sort([bag.weight.detach(), ids, offsets])
    sums = {key: compiled_launches.pop(key) for key in list(compiled_launches) if key[0] == "sum_shares"}
    assert [len(versions) for versions in sums.values()] == [2], "it is launched twice, with a switch"
    assert {"lookup_tables", "list_shares", "update_tables", "bucket_ids"} <= {name for name, _ in compiled_launches}
    assert_compiled_once(compiled_launches)
    assert_exact_division(compiled_launches)


def test_a_quotient_that_is_whole_stays_whole(compiled_launches, target, device):
    def buckets(values, lengths, widths):
        rows = zip(values.split(lengths.tolist()), widths)
        return torch.cat([(row / width).long() * (row.exp() > 0) for row, width in rows])

    widths, lengths = torch.arange(1.0, 51, device=device), torch.full((50,), 20, device=device)
    values = (widths[:, None] * torch.arange(20, device=device)).flatten()
    compiled = torch.compile(buckets, backend="jagfuse", options={"target": target})
    assert compiled(values, lengths, widths).tolist() == list(range(20)) * 50
    assert_exact_division(compiled_launches)
    assert any("div.rn.f32" in ptx for versions in compiled_launches.values() for ptx in versions)


def test_division_by_a_python_number_rounds_as_eager_does_on_the_device(target, device):
    def buckets(values, lengths):
        return torch.cat([(row / 41).long() for row in values.split(lengths.tolist())])

    args = 41 * torch.arange(200.0, device=device), torch.tensor([50, 150], device=device)
    assert assert_batched(buckets, args, options={"target": target}).kernels


def test_a_launch_keeps_no_hold_on_its_inputs(target, device):
    """CUDA graphs count on it, and a cycle would keep activations until the next collection."""
    compiled = torch.compile(attention, backend="jagfuse", options={"target": target})
    args = torch.tensor([1, 0, 2]), torch.tensor([0, 2, 3]), torch.randn(2, 4)
    args = [each.to(device) for each in args]
    compiled(torch.randn(3, 4, device=device), *args)
    gc.disable()
    try:
        compiled(table := torch.randn(3, 4, device=device), *args)
        held = weakref.ref(table)
        del table
        assert held() is None
    finally:
        gc.enable()


@pytest.fixture
def choices(monkeypatch):
    """For each launch that the tuner is asked about: the elements that it was told of, and the flag after it."""
    seen = []

    def choose(self, device, rows, elements, trial):
        self.flag(device).zero_()
        trial(0)
        tuning.wait_for(device)
        seen.append((elements, bool(self.flag(device))))
        return 0

    monkeypatch.setattr(tuning.Tuner, "choose", choose)
    return seen


@pytest.mark.parametrize("kind", ["row loop", "table"])
def test_the_tuner_hears_of_long_rows_and_not_of_a_tables_size(kind, choices, target, device):
    def looped(table, ids, offsets):
        return torch.stack([table[ids[offsets[i] : offsets[i + 1]]].sum(0) for i in range(len(offsets) - 1)])

    def bag(table, ids, offsets):
        return nn.functional.embedding_bag(ids, table, offsets, mode="sum", include_last_offset=True)

    compiled = torch.compile(bag if kind == "table" else looped, backend="jagfuse", options={"target": target})
    table, longest = torch.zeros(tuning.TUNED_ELEMENTS // 64, 64, device=device), tuning.LONG_ROW_ELEMENTS // 64 + 1
    for offsets in ([0, 1, 3], [0, 1, 1 + longest]):
        compiled(table, torch.zeros(offsets[-1], dtype=torch.long, device=device), torch.tensor(offsets, device=device))
    assert choices == [(3 * 64, False), ((1 + longest) * 64, True)]
