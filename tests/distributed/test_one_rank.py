"""What a process group of one rank can show, with no new process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_same
from table_support import Waits, bags_of, one_rank, row_wise_adagrad
from torch import nn
from torch.nn.utils import parametrize, prune

from jagfuse import training
from jagfuse.distributed import _shard, shard
from jagfuse.kernels import watch
from jagfuse.kernels.distributed import lookup

ROWS = 20


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        modes = ("sum", "mean", "max")
        self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, 8, mode=mode, include_last_offset=True) for mode in modes)

    def forward(self, ids, offsets):
        return torch.cat([bag(ids, offsets) for bag in self.bags], 1)


@pytest.fixture
def group(device):
    with one_rank("nccl" if device == "cuda" else "gloo"):
        yield


def test_a_sharded_step_matches_the_unsharded_model_and_waits_little(group, target, device):
    reference, features = Bags().to(device), bags_of(ROWS, 6, device=device)
    model = shard(copy.deepcopy(reference))
    optimizer = training.RowWiseAdagrad(model.parameters(), lr=0.1, target=target)
    result, expected = (
        torch.compile(model, backend="jagfuse", options={"target": target})(*features),
        reference(*features),
    )
    assert_same(result, expected)
    for each in (result, expected):
        each.square().sum().backward()
    with Waits() as waits, watch.launches() as kernels:
        optimizer.step()
    for ours, weight in zip(model.parameters(), reference.parameters()):
        assert_same(ours.grad.to_dense(), weight.grad)
        row_wise_adagrad(weight, weight.new_zeros(ROWS), 0.1)
        assert_same(ours.detach().full_tensor(), weight.detach())
    assert not waits.calls
    assert {kernel.name for kernel in kernels} <= {"check_rows", "update_tables"}


def test_a_sharded_forward_waits_twice_and_names_a_bad_id(group, target, device):
    call = torch.compile(shard(Bags().to(device)), backend="jagfuse", options={"target": target})
    ids, offsets = bags_of(ROWS, 6, device=device)
    waits, run = Waits(), lookup.ShardedLookup.run
    # Entered under Dynamo, the mode would be traced.
    with mock.patch.object(lookup.ShardedLookup, "run", lambda *args: _within(waits, run, *args)):
        call(ids, offsets)
    assert waits.calls == ["tolist in exchange_headers", "tolist in read"]
    ids[1] = ROWS
    with pytest.raises(IndexError, match=r"on rank 0, table 'bags.0.weight': index 20 at position 1"):
        call(ids, offsets)


def pools_in_a_loop(bag, embedding, ids):
    return torch.stack([bag(row[None]) for row in ids])


def stops_early(bag, embedding, ids):
    total = torch.zeros(8)
    for row in ids:
        total = total + embedding(row).sum(0)
        if total.sum() > 3:
            break
    return total


def feeds_back(bag, embedding, ids):
    state = torch.ones(8)
    for row in ids:
        state = embedding(row[0] + state.argmax())
    return state


def without_gradients(bag, embedding, ids):
    found = []
    for row in ids:
        with torch.no_grad():
            found.append(embedding(row))
    return torch.stack(found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (pools_in_a_loop, "pools in a sharded bag"),
        (stops_early, "can stop early"),
        (feeds_back, "depends on its last step"),
        (without_gradients, "under no_grad"),
    ],
)
def test_a_loop_that_cannot_make_one_sharded_lookup_says_why(loop, reason):
    with one_rank(), pytest.raises(Exception, match=reason):
        tables = shard(nn.ModuleList([nn.EmbeddingBag(ROWS, 8), nn.Embedding(ROWS, 8)]), plan="rows")
        torch.compile(loop, backend="jagfuse", options={"strict": True})(*tables, torch.randint(9, (20, 3)))


def _within(context, function, *args):
    with context:
        return function(*args)


@pytest.mark.parametrize(
    ("backends", "has_gpu", "held", "expected"),
    [
        ("cuda:nccl", True, ["cpu"], "cuda"),  # What a plain `init_process_group()` makes beside a GPU.
        ("cuda:nccl", True, ["meta"], "cuda"),
        ("cpu:gloo,cuda:nccl", True, ["cuda", "cpu"], "cuda"),
        ("cpu:gloo,cuda:nccl", True, ["cpu", "cuda"], "cpu"),
        ("cpu:gloo,cuda:nccl", True, ["meta"], "cuda"),
        ("cpu:gloo,cuda:nccl", True, ["meta", "cpu"], "cpu"),
        ("cpu:gloo,cuda:nccl", False, ["meta"], "cpu"),
        ("cpu:gloo,cuda:gloo", True, ["cuda"], "cuda"),
        ("cpu:gloo,cuda:gloo", True, ["meta"], "cpu"),
    ],
)
def test_with_no_mesh_tables_go_where_the_model_is_or_the_group_needs(monkeypatch, backends, has_gpu, held, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda: backends)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert _shard._device_type(held) == expected


@pytest.mark.gpu
def test_a_group_whose_backend_torch_chose_puts_tables_on_its_device():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with one_rank(None):
        bag = shard(nn.EmbeddingBag(ROWS, 8, device="meta"))
        assert bag(torch.tensor([[1, 2]], device=device)).device.type == device


def test_shard_keeps_module_hooks_attributes_and_buffers():
    model, seen = nn.Sequential(nn.EmbeddingBag(ROWS, 8), nn.Linear(8, 1, device="meta")), []
    bag, head = model
    bag.table_name, bag.weight.tag, head.weight.tag = "mine", 1, 2
    bag.register_buffer("counts", torch.arange(ROWS))
    bag.register_forward_hook(lambda *_: seen.append("forward"))
    bag.register_state_dict_pre_hook(lambda *_: seen.append("state"))
    head.weight.register_hook(lambda _: seen.append("gradient"))
    with one_rank():
        shard(model)(torch.tensor([[1, 2]])).sum().backward()
        assert model.state_dict()["0.counts"].tolist() == list(range(ROWS))
    assert seen == ["forward", "gradient", "state"]
    assert (bag.table_name, bag.weight.tag, head.weight.tag) == ("mine", 1, 2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda bag: bag.weight.register_hook(torch.neg), "has a hook on its weight"),
        (lambda bag: bag.weight.register_post_accumulate_grad_hook(print), "has a hook on its weight"),
        (lambda bag: setattr(bag, "forward", bag.forward), "has a forward of its own"),
        (lambda bag: parametrize.register_parametrization(bag, "weight", nn.Tanh()), "has a parametrization"),
        (lambda bag: prune.identity(bag, "weight"), "has a parametrization"),
        (lambda bag: setattr(bag, "alias", bag.weight), "shares its weight with 'bags.2.alias'"),
    ],
)
def test_shard_refuses_a_table_that_would_lose_something_and_changes_nothing(change, reason):
    model = Bags()
    change(model.bags[2])
    with one_rank(), pytest.raises(ValueError, match=f"table 'bags.2' {reason}"):
        shard(model)
    assert type(model.bags[0]) is nn.EmbeddingBag


def test_shard_warns_of_an_optimizer_that_it_leaves_behind():
    model = Bags()
    _optimizer = training.SGD(model.bags[1].parameters())
    with one_rank(), pytest.warns(RuntimeWarning, match="table 'bags.1' has an optimizer"):
        shard(model)
