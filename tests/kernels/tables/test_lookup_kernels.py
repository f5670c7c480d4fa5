"""The lookup kernels, called directly, against eager PyTorch."""

import warnings

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from jagfuse.ir.options import Options
from jagfuse.ir.tables import Feature, Plan, Result, Table, TableInputError, lookup_tables
from jagfuse.kernels import tuning, watch
from jagfuse.kernels.tables import on_triton
from jagfuse.kernels.tables.bucket import Blocks, Bucketer
from jagfuse.kernels.tables.lookup import GroupedLookup, launcher_for
from jagfuse.kernels.tables.operands import describe, describe_in_python, joined

pytestmark = pytest.mark.slow

ROWS = 23
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=["cpp", "aten", pytest.param("triton", marks=pytest.mark.gpu)])
def target(request):
    return request.param


def run(plan, operands, target):
    return GroupedLookup(plan, Options(target, check=True), operands[0].device).run(operands)


def operands_for(plan, bags, device, longest=6):
    operands = [torch.randn(ROWS, table.width, dtype=table.dtype) for table in plan.tables]
    for k, feature in enumerate(plan.features):
        lengths, integer = torch.randint(0, longest, (bags,)), (torch.int64, torch.int32)[k % 2]
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(integer)
        shape = (bags, 4) if feature.bags == "rows" else (int(lengths.sum()),)
        operands.append(torch.randint(0, ROWS, (*shape, 2), dtype=integer)[..., 0])
        operands += {"rows": [], "bounds": [offsets], "starts": [offsets[:-1]]}[feature.bags]
        if feature.weighting != "none":
            factors = torch.randn(shape, dtype=plan.tables[feature.table].dtype)
            operands.append(factors > 0 if feature.weighting == "mask" else factors)
    return [tensor.to(device).requires_grad_(tensor.is_floating_point()) for tensor in operands]


def assert_matches_eager(plan, operands, target):
    """Eager runs in float64, since its half-precision backward rounds after every id."""
    wide = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in operands]
    exact = plan._replace(results=tuple(result._replace(dtype=torch.float64) for result in plan.results))
    actual, expected = run(plan, operands, target), lookup_tables(exact, wide)
    assert [x.dtype for x in actual] == [result.dtype for result in plan.results]
    seeds = [torch.randn_like(x) for x in actual]
    actual += torch.autograd.grad(actual, [x for x in operands if x.requires_grad], seeds)
    expected += torch.autograd.grad(expected, [x for x in wide if x.requires_grad], [x.double() for x in seeds])
    tolerance = max(TOLERANCE[table.dtype] for table in plan.tables)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.layout == wanted.layout
        torch.testing.assert_close(got.to_dense().double(), wanted.to_dense(), atol=tolerance, rtol=tolerance)


MIXED = Plan(
    (Table("a", 3, torch.float32), Table("b", 50, torch.float32, sparse=True), Table("c", 139, torch.float32)),
    (
        Feature(0, "mean", "starts", padding=2),
        Feature(1, "sum", "bounds", "scale", padding=1),
        Feature(2, "max", "bounds", padding=3),
        Feature(1, "sum", "rows", "mask", padding=4, reads_padding=True),
        Feature(2, "mean", "rows", padding=0, reads_padding=True),
        Feature(0, "max", "rows"),
        Feature(0, "sum", "rows", "scale", padding=5, reads_padding=True),
    ),
    (Result(3, torch.float32), Result(1, torch.float32), Result(3, torch.float32, stacked=True)),
)
TYPES = Plan(
    tuple(Table(str(dtype), 20, dtype) for dtype in TOLERANCE),
    (Feature(0, "max", "bounds"), Feature(1, "mean", "rows"), Feature(2, "sum", "starts", "scale"), Feature(3, "mean")),
    (Result(2, torch.float64), Result(1, torch.float16), Result(1, torch.float32)),
)


def single(mode="sum", bags="bounds", dtype=torch.float32):
    return Plan((Table("clicks", 16, dtype),), (Feature(0, mode, bags),), (Result(1, dtype),))


@pytest.mark.parametrize("plan", [MIXED, TYPES], ids=["modes", "types"])
@pytest.mark.parametrize("bags", [1, 19])
def test_results_and_gradients_match_eager(plan, bags, target, device):
    assert_matches_eager(plan, operands_for(plan, bags, device), target)


def test_an_empty_batch_gives_empty_results_and_zero_gradients(target, device):
    operands = operands_for(MIXED, 0, device)
    results = run(MIXED, operands, target)
    assert [x.shape for x in results] == [(0, 192), (0, 50), (0,)]
    sum(x.sum() for x in results).backward()
    assert all(not table.grad.to_dense().any() for table in operands[:3])


@pytest.mark.parametrize("plan", [MIXED, single()], ids=["many tables", "one table"])
def test_threads_change_no_bit(plan):
    operands, threads = operands_for(plan, 3000, "cpu"), torch.get_num_threads()
    found = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results = run(plan, operands, "cpp")
            found.append([*results, *torch.autograd.grad(results, operands[: len(plan.tables)], results)])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found[0], found[1], atol=0, rtol=0)
    torch.testing.assert_close(tuple(found[1][: len(plan.results)]), lookup_tables(plan, operands))


def test_one_hot_row_gets_the_whole_sum(target, device):
    table = torch.randn(ROWS, 16, device=device, requires_grad=True)
    ids = torch.tensor([[1, 7, 7, 7, 7]] * 90, device=device)
    assert_matches_eager(single(bags="rows"), [table, ids], target)


def test_the_first_maximum_wins_and_nan_only_in_first_place(target, device):
    table = torch.tensor([1.0, 1.0, torch.nan, -torch.inf, -torch.inf])[:, None].repeat(1, 16).to(device)
    ids = torch.tensor([[1, 0, 3], [2, 0, 1], [0, 2, 1], [4, 3, 2]], device=device)
    plan, found = single("max", "rows"), []
    for call in (lambda *args: run(*args, target), lookup_tables):
        (result,) = call(plan, [table.requires_grad_(), ids])
        found.append((result, *torch.autograd.grad(result, table, torch.ones_like(result))))
    torch.testing.assert_close(*found, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_round_once_to_nearest(dtype, target, device):
    table = (torch.randn(200, 16) * 10.0 ** torch.randint(-8, 6, (200, 16))).to(device, dtype)
    ids = torch.randint(0, 200, (64, 2), device=device)
    (result,) = run(single(bags="rows", dtype=dtype), [table, ids], target)
    torch.testing.assert_close(result, table[ids].float().sum(1).to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([0, 23, 1], [0, 1, 3], "index 23 at position 1 is out of range for its 23 rows"),
        ([0, 1, -1], [0, 1, 3], "index -1 at position 2"),
        ([2**62, 1, 1], [0, 1, 3], "at position 0"),
        ([0, 1, 2], [0, 2, 1, 3], "offsets fall from 2 to 1 at position 2"),
        ([0, 1, 2], [0, -5, 3], "offsets fall from 0 to -5 at position 1"),
        ([0, 1, 2], [0, 1, 2**40], r"offsets\[2\] is 1099511627776, but there are only 3 ids"),
        ([0, 1, 2], [1, 2, 3], "must start at 0"),
        ([0, 1, 2], [], "offsets"),
    ],
)
def test_bad_input_names_the_table_and_the_position(ids, offsets, message, target, device):
    operands = [torch.randn(ROWS, 16), torch.tensor(ids), torch.tensor(offsets, dtype=torch.int64)]
    with pytest.raises(TableInputError, match=f"table 'clicks'.*{message}"):
        run(single(), [x.to(device) for x in operands], target)


def test_a_table_of_another_shape_is_refused(target, device):
    ids = torch.zeros(2, 2, dtype=torch.int64, device=device)
    run(single(bags="rows"), [torch.randn(ROWS, 16, device=device), ids], target)
    for table in (torch.randn(ROWS, 8), torch.randn(16, ROWS).T, torch.randn(ROWS, 16).half()):
        with pytest.raises(TableInputError, match="expected contiguous rows of 16"):
            run(single(bags="rows"), [table.to(device), ids], target)


def test_ids_past_the_last_offset_are_ignored(target, device):
    table = torch.randn(ROWS, 16, device=device)
    (result,) = run(single(), [table, *(torch.tensor(x, device=device) for x in ([3, 4, 999], [0, 1, 2]))], target)
    torch.testing.assert_close(result, table[3:5])


def test_ids_changed_behind_autograd_do_not_reach_backward_whose_kernel_checks_them_too(target, device):
    table, ids = torch.randn(ROWS, 16, device=device, requires_grad=True), torch.zeros(2, 2, device=device).long()
    (result,) = run(single(bags="rows"), [table, ids], target)
    ids.data[1, 1] = 10**9
    result.sum().backward()
    assert table.grad[:, 0].tolist() == [4] + [0] * (ROWS - 1)
    with pytest.raises(TableInputError, match=r"position \(1, 1\)"):
        launcher_for(single(bags="rows"), target, True).table_gradients([table, ids], [result], None, ["dense"])


def test_gradients_that_are_still_held_keep_their_memory():
    plan = Plan((Table("wide", 16, torch.float32, sparse=True),), *single(bags="rows")[1:])
    table, ids = torch.randn(40_000, 16, requires_grad=True), torch.arange(40_000)[:, None]
    held = [torch.autograd.grad(run(plan, [table, ids], "cpp")[0].sum() * k, table)[0] for k in (1, 2, 3)]
    assert [gradient._values().unique().tolist() for gradient in held] == [[1], [2], [3]]
    place = held.pop()._values().data_ptr()
    assert torch.autograd.grad(run(plan, [table, ids], "cpp")[0].sum(), table)[0]._values().data_ptr() == place


def test_results_are_freed_with_their_last_reference(target, device):
    memory = [StorageWeakRef(each.untyped_storage()) for each in run(MIXED, operands_for(MIXED, 5, device), target)]
    assert [each.expired() for each in memory] == [True] * len(MIXED.results)


def test_a_result_larger_than_the_caches():
    plan = Plan((Table("a", 80, torch.float32),), (Feature(0), Feature(0, "mean")), (Result(2, torch.float32),))
    operands = [tensor.detach() for tensor in operands_for(plan, 14_000, "cpu")]
    torch.testing.assert_close(tuple(run(plan, operands, "cpp")), lookup_tables(plan, operands))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, ::2], lambda x: x.T, lambda x: x[1:, :0], torch.flatten])
def test_many_tensors_are_joined_whatever_their_layout(view):
    tensors = [view(torch.randint(99, (k % 4, k % 5), dtype=torch.int32)) for k in range(70)]
    assert joined(tensors).tolist() == [each for tensor in tensors for each in tensor.flatten().tolist()]


def test_both_ways_of_describing_tensors_agree():
    tensors = [torch.zeros(5, 3).T, torch.zeros(5, 4)[1:, :2], torch.zeros(6).long()[::2], torch.zeros(0, 2).half()]
    assert describe(tensors).tolist() == describe_in_python(tensors).tolist()


@pytest.mark.parametrize("flags", ["-mno-avx512f", "-mno-avx2 -mno-f16c"])
def test_narrower_vectors_give_the_same_results(flags, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("these flags are for x86")
    monkeypatch.setenv("JAGFUSE_CXXFLAGS", flags)
    # A table of its own width makes the source differ from that of the kernels which are loaded already.
    plan = TYPES._replace(tables=tuple(table._replace(width=60 + len(flags)) for table in TYPES.tables))
    assert_matches_eager(plan, operands_for(plan, 9, "cpu"), "cpp")


@pytest.mark.exhaustive
def test_the_last_row_of_a_table_with_more_than_two_billion_elements(target, device):
    rows = 2**31 // 16 + 5
    table = torch.empty(rows, 16, dtype=torch.bfloat16, device=device)
    table[-1] = torch.arange(16)
    plan = Plan((Table("huge", 16, torch.bfloat16, sparse=True),), *single("sum", "rows", torch.bfloat16)[1:])
    (result,) = run(plan, [table.requires_grad_(), torch.tensor([rows - 1], dtype=torch.int32, device=device)], target)
    assert result.tolist() == [list(range(16))]
    result.sum().backward()
    assert table.grad._indices().tolist() == [[rows - 1]]


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton"])
@pytest.mark.parametrize("way", range(1, len(on_triton.schedules_for(64))))
def test_every_triton_schedule_gives_the_same_result(way, target, device, monkeypatch):
    monkeypatch.setattr(tuning.Tuner, "choose", lambda *_: way)
    features = (Feature(0, "mean", "starts", padding=3), Feature(1, "sum", "bounds", "scale"))
    plan = Plan((Table("a", 8, torch.float32), Table("b", 72, torch.float32)), features, (Result(2, torch.float32),))
    operands = [tensor.detach() for tensor in operands_for(plan, 5, device, longest=40)]
    with watch.launches() as kernels:
        torch.testing.assert_close(tuple(run(plan, operands, target)), lookup_tables(plan, operands))
    (kernel,) = kernels
    assert f"SPLIT = tl.constexpr({on_triton.schedules_for(64)[way].split})" in kernel.source


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton"])
@pytest.mark.parametrize(("start", "stride", "alignment"), [(0, 8, 16), (1, 8, 0), (0, 9, 0)])
def test_vector_accesses_are_promised_only_for_aligned_rows(start, stride, alignment, target, device):
    plan = Plan((Table("a", 8, torch.float32),), (Feature(0),), (Result(1, torch.float32),))
    table = torch.randn(100, device=device).as_strided((5, 8), (stride, 1), start)
    operands = [table, torch.randint(5, (3, 2), device=device)]
    with watch.launches() as kernels:
        torch.testing.assert_close(tuple(run(plan, operands, target)), lookup_tables(plan, operands))
    (kernel,) = kernels
    assert f"ALIGNMENT = tl.constexpr({alignment})" in kernel.source


def test_without_a_compiler_lookups_run_as_plain_ops(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with warnings.catch_warnings(action="ignore"), watch.launches() as kernels:
        assert_matches_eager(MIXED, operands_for(MIXED, 5, "cpu"), "auto")
    assert not kernels


@pytest.mark.parametrize("target", ["cpp", pytest.param("triton", marks=pytest.mark.gpu)])
def test_ids_are_bucketed_for_their_ranks_as_by_plain_ops(target, device):
    features = (Feature(0, "mean", "starts", padding=3), Feature(0, "sum", "bounds", "scale"))
    plan = Plan((Table("a", 8, torch.float32),), features, (Result(2, torch.float32),))
    operands = [tensor.detach() for tensor in operands_for(plan, 19, device)]
    found = []
    blocks = [Blocks(-(-len(operands[0]) // count), count) for count in (3, 2)]
    for each in (target, "aten"):
        bags, ids, extras, sizes, lengths, starts, _ = Bucketer(plan, blocks, each).sort(operands)
        found.append((bags, ids[: sizes.sum()], extras[: sizes.sum()], sizes, lengths, starts))
    torch.testing.assert_close(*found)
