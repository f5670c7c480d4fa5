"""Which failures are device assertions, and how often the host waits, with lengths and ids on either device."""

import pytest
import torch
import torch.nn.functional as F
from pretend_gpu import fuse
from support import assert_batched, assert_same, ragged

from jagfuse.ir import jagged, table_rows
from jagfuse.ir.errors import CheckFailed
from jagfuse.kernels import triton_loader

needs_interpreter = pytest.mark.skipif(not triton_loader.interpreting(), reason="runs Triton kernels on the CPU")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def attention(table, ids, offsets, query):
    pooled = []
    for i in range(len(query)):
        history = table[ids[offsets[i] : offsets[i + 1]]]
        pooled.append(torch.softmax(history @ query[i], 0) @ history)
    return torch.stack(pooled)


def embedded(table, ids, offsets, query):
    return torch.stack([F.embedding(ids[offsets[i] : offsets[i + 1]], table).sum(0) for i in range(len(query))])


def reply(padded, lengths):
    features = padded[: lengths.sum().item()].split(lengths.sum(1).tolist())
    return torch.cat([torch.stack([row.sum(0) for row in v.split(n.tolist())]) for v, n in zip(features, lengths)], 1)


def branching(padded, lengths):
    rows = [padded[i, : lengths[i]].mean(0) if lengths[i] > 0 else padded[i, 0] for i in range(len(padded))]
    return torch.stack(rows)


def split(values, lengths):
    return torch.stack([row.sum(0) for row in values.split(lengths.tolist())])


def largest(values, offsets):
    return torch.stack([values[offsets[i] : offsets[i + 1]].amax(0) for i in range(len(offsets) - 1)])


def raising(values, offsets):
    out = []
    for i in range(len(offsets) - 1):
        if offsets[i + 1] <= offsets[i]:
            raise ValueError("an empty row")
        out.append(values[offsets[i] : offsets[i + 1]].sum(0))
    return torch.stack(out)


def flattened(values, offsets):
    return torch.cat([values[offsets[i] : offsets[i + 1]][1:] * 2 for i in range(len(offsets) - 1)])


def lookups():
    return torch.randn(9, 4), torch.randint(9, (7,)), torch.tensor([0, 3, 3, 7]), torch.randn(3, 4)


def by_lengths():
    return ragged([2, 1, 3])[:2]


def by_offsets():
    return ragged([2, 1, 3])[::2]


MIXED = [
    (attention, lookups, (1, 2)),
    (attention, lookups, (1,)),
    (embedded, lookups, (2,)),
    (reply, lambda: (torch.randn(12, 4), torch.tensor([[2, 0, 1], [1, 3, 1]])), (1,)),
    (branching, lambda: (torch.randn(3, 4, 2), torch.tensor([2, 0, 4])), (1,)),
    (split, by_lengths, (1,)),
    (largest, by_offsets, (1,)),
    (flattened, by_offsets, (1,)),
]


@needs_interpreter
@pytest.mark.parametrize(("function", "make", "on_host"), MIXED)
def test_host_arguments_are_uploaded_once_with_no_wait(function, make, on_host):
    args = make()
    fused = fuse(function, args, on_host)
    assert (fused.uploads, fused.waits) == (len(on_host), [])
    assert len(fused.kernels()) <= len(fuse(function, args).kernels())
    assert_same(*fused.run(), function(*args))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(("function", "make", "on_host"), MIXED)
def test_host_arguments_beside_values_on_a_gpu(function, make, on_host):
    args = [each if place in on_host else each.cuda() for place, each in enumerate(make())]
    assert assert_batched(function, args).kernels
    compiled = torch.compile(function, backend="jagfuse")
    compiled(*args)
    torch.cuda.set_sync_debug_mode("error")
    try:
        compiled(*args)
    finally:
        torch.cuda.set_sync_debug_mode("default")


CATCHABLE = [(split, by_lengths, RuntimeError), (largest, by_offsets, IndexError), (raising, by_offsets, ValueError)]


@needs_interpreter
@pytest.mark.parametrize(("function", "make", "error"), CATCHABLE)
@pytest.mark.parametrize("on_host", [(), (1,)])
def test_an_error_that_eager_lets_the_caller_catch_is_no_device_assert(function, make, error, on_host):
    args = make()
    fused = fuse(function, args, on_host)
    checking = {node for node, kernel in fused.kernels("cpu" if on_host else "cuda:0").items() if kernel.failures}
    assert checking
    for node, kernel in fused.kernels().items():
        if "device_assert" in kernel.source:
            assert checking <= {each.args[0] for each in node.args[1] if each.args}, "it may run before the check"
    args[1][1] = 0
    with pytest.raises(CheckFailed):
        fused.run()


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "make", "error"), CATCHABLE)
@pytest.mark.parametrize("target", ["triton"])
@pytest.mark.falls_back
def test_a_call_after_a_caught_error_works(function, make, error, target, device):
    good, bad = ([each.to(device) for each in make()] for _ in range(2))
    bad[1][1] = 0
    compiled = torch.compile(function, backend="jagfuse", options={"target": target})
    with pytest.raises(error):
        compiled(*bad)
    assert_same(compiled(*good), function(*good))


@needs_interpreter
def test_the_host_waits_for_the_lengths_to_be_checked_and_not_for_the_pairs():
    def paired(values, lengths):
        return torch.cat([(row @ row.T).softmax(1) @ row for row in values.split(lengths.tolist())])

    fused = fuse(paired, args := by_lengths())
    checking, working = fused.kernels().values()
    assert (bool(checking.failures), "tl.dot" in checking.source) == (True, False)
    assert (bool(working.failures), "tl.dot" in working.source) == (False, True)
    assert_same(*fused.run(), paired(*args))


@needs_interpreter
def test_a_bad_id_is_a_device_assert_as_in_eager_and_costs_no_wait():
    fused = fuse(attention, lookups())
    (kernel,) = fused.kernels().values()
    assert "device_assert" in kernel.source
    assert fused.waits == []


@needs_interpreter
def test_a_bad_index_into_a_host_tensor_is_no_device_assert():
    def remapped(table, ids, offsets, remap):
        return torch.stack([table[remap[ids[offsets[i] : offsets[i + 1]]]].sum(0) for i in range(len(offsets) - 1)])

    args = *lookups()[:3], torch.randperm(9)
    fused = fuse(remapped, args, (1, 2, 3))
    assert fused.waits == []
    assert any("IndexError" in failure for kernel in fused.kernels("cpu").values() for failure in kernel.failures)
    assert_same(*fused.run(), remapped(*args))


def test_a_table_on_the_host_is_not_uploaded():
    def offloaded(table, ids, offsets, query):
        rows = (table[ids[offsets[i] : offsets[i + 1]]].to(query.device) for i in range(len(query)))
        return torch.stack([row.sum(0) * each for row, each in zip(rows, query)])

    with pytest.raises(Exception, match="values both on the CPU and on cuda"):
        fuse(offloaded, lookups(), (0, 1, 2))


class Reads(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes whether the host reads a tensor's value."""

    found = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.found |= op is torch.ops.aten._local_scalar_dense.default
        return op(*args, **(kwargs or {}))


def test_a_reference_op_that_reads_its_data_stays_out_of_cuda_graphs():
    (values, lengths, offsets), ids = ragged([2, 1]), torch.tensor([0, 2, 1])
    calls = {
        jagged.rows: (values,),
        jagged.starts: (lengths,),
        jagged.total: (lengths,),
        jagged.positions: (lengths, 3),
        jagged.broadcast: (values[:2], lengths, 3),
        jagged.reduce: (values, lengths, "sum"),
        jagged.scan: (values, lengths),
        jagged.take: (values, [ids]),
        jagged.put: (values, [ids], values, False),
        jagged.require: (lengths > 0, "ValueError", ""),
        table_rows.quantized_bag: (torch.zeros(3, 12).byte(), ids, offsets, None, 8, 4, "sum", True, None),
    }
    for op, args in calls.items():
        with Reads() as reads:
            op._init_fn(*args)
        assert (torch.Tag.cudagraph_unsafe in op._opoverload.tags) == reads.found, op
