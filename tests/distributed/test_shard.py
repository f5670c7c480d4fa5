"""Real gloo groups. Every rank also runs the unsharded model on all the ranks' batches, which is the oracle."""

import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_same
from table_support import bags_of, collectives, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

import jagfuse
from jagfuse import training
from jagfuse.distributed import ProtocolError, shard
from jagfuse.kernels import watch

pytestmark = pytest.mark.slow

# The last table leaves the third of three ranks an empty shard.
TABLES = [(31, 8, "sum", 4), (17, 3, "mean", 0), (11, 5, "max", 7), (2, 8, "mean", None)]
READS = [0, 1, 2, 3, 1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(rows, width, mode=mode, padding_idx=padding, include_last_offset=True)
            for rows, width, mode, padding in TABLES
        )
        self.top = nn.Linear(27, 2)

    def pooled(self, features, factors):
        pairs = enumerate(zip(READS, features, strict=True))
        return torch.cat([self.bags[t](*feature, None if k else factors) for k, (t, feature) in pairs], 1)

    def forward(self, features, factors):
        return self.top(self.pooled(features, factors).tanh())


def fresh():
    torch.manual_seed(0)
    model = Model()
    model.bags[2].weight.data.round_()  # Equal maxima, on different ranks.
    return model


def summing():
    """Sharded, with the gradient of the sum of the ranks' losses."""
    return shard(fresh(), average_gradients=False)


def batch(rank, step, learns=False):
    """Ranks have different sizes, and recompile at different steps. Rank 1 starts with an empty batch."""
    size = [[6, 6, 9], [0, 4, 4], [3, 1, 5]][rank][min(step, 2)]
    generator = torch.Generator().manual_seed(100 * step + rank)
    features = [bags_of(TABLES[t][0], size, generator, longest=9) for t in READS]
    return features, torch.randn(len(features[0][0]), generator=generator).requires_grad_(learns)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compiled(model, target="auto"):
    return torch.compile(model, backend="jagfuse", options={"target": target})


def check_one_step(rank, call, model, step, learns):
    """Returns the numbers of collectives forward and backward."""
    reference, batches = fresh(), [batch(other, step, learns) for other in range(dist.get_world_size())]
    expected = [reference.pooled(*each) for each in batches]
    sum(result.sin().sum() for result in expected).backward()
    args = batch(rank, step, learns)
    model.zero_grad()
    counts = [collectives()]
    result = call(*args)
    counts.append(collectives())
    result.sin().sum().backward()
    counts.append(collectives())
    assert_same(result, expected[rank])
    assert_same([whole(p.grad) for p in model.bags.parameters()], [p.grad for p in reference.bags.parameters()])
    assert_same(args[1].grad, batches[rank][1].grad)
    torch.testing.assert_close(args, batch(rank, step), atol=0, rtol=0)
    return counts[1] - counts[0], counts[2] - counts[1]


def train(call, optimizers, steps, ranks):
    for step in steps:
        for optimizer in optimizers:
            optimizer.zero_grad()
        for rank in ranks:
            call(*batch(rank, step)).sin().sum().backward()
        training.clip_grad_norm_(optimizers[0].param_groups[0]["params"], 5.0)
        for optimizer in optimizers:
            optimizer.step()


def matches_the_unsharded_model(rank):
    model, ranks = summing(), range(dist.get_world_size())
    assert all(isinstance(weight, DTensor) for weight in model.bags.parameters())
    call = compiled(model.pooled)
    assert check_one_step(rank, call, model, 0, learns=False) == (3, 1)
    assert check_one_step(rank, call, model, 1, learns=True) == (3, 2)
    assert check_one_step(rank, model.pooled, model, 2, learns=True) == (15, 6)

    reference = fresh()
    train(call, [training.Adagrad(model.bags.parameters(), lr=0.05, eps=1e-3)], range(20), [rank])
    train(reference.pooled, [torch.optim.Adagrad(reference.bags.parameters(), lr=0.05, eps=1e-3)], range(20), ranks)
    assert all(weight.grad.is_sparse for weight in model.bags.parameters())
    assert_same([whole(p.detach()) for p in model.bags.parameters()], list(reference.bags.parameters()))


@pytest.mark.parametrize("ranks", [2, *(pytest.param(ranks, marks=pytest.mark.exhaustive) for ranks in (1, 3))])
def test_outputs_gradients_and_trained_weights_match_the_unsharded_model(ranks):
    on_ranks(ranks, matches_the_unsharded_model)


def on_the_other_targets(rank):
    for target in ("aten", "triton") if os.environ.get("TRITON_INTERPRET") else ("aten",):
        model = summing()
        with watch.launches() as kernels:
            assert check_one_step(rank, compiled(model.pooled, target), model, 1, learns=True) == (3, 2)
        assert ("bucket_ids" in [kernel.name for kernel in kernels]) == (target == "triton")

    # A NaN wins only in first place, which one shard cannot tell from its own items.
    bag = nn.EmbeddingBag.from_pretrained(torch.tensor([[1.0], [-torch.inf], [torch.nan], [2.0]]), mode="max")
    ids = torch.tensor([[2, 0, 3], [0, 2, 3], [1, 2, 1], [1, 2, 0]])
    assert_same(shard(copy.deepcopy(bag))(ids), bag(ids))
    assert_same(torch.compile(shard(copy.deepcopy(bag)), backend="aot_eager")(ids), bag(ids))
    half = nn.EmbeddingBag(9, 4, dtype=torch.bfloat16)
    assert torch.equal(shard(copy.deepcopy(half))(ids), half.float()(ids).bfloat16())


def test_other_targets_backends_and_types():
    on_ranks(2, on_the_other_targets)


class WithRowLoop(Model):
    def __init__(self):
        super().__init__()
        # More than one of DDP's buckets, so that it cuts the graph.
        self.top = nn.Sequential(nn.Linear(27, 600), nn.Linear(600, 600), nn.Linear(600, 2))

    def forward(self, features, factors):
        pooled = self.pooled(features, factors)
        return self.top(torch.stack([row.tanh() * row[0] for row in pooled]))


def under_ddp(rank):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(WithRowLoop())
    model, reference = shard(models[0]), models[1]
    call = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend="jagfuse")
    ours = [training.SGD(model.bags.parameters(), lr=1e-3), torch.optim.SGD(model.top.parameters(), lr=1e-3)]
    stock = torch.optim.SGD(reference.parameters(), lr=1e-3)
    for _ in range(3):
        call(*batch(rank, 1)).sum().backward()
        (sum(reference(*batch(other, 1)).sum() for other in range(2)) / 2).backward()
        for optimizer in (*ours, stock):
            optimizer.step()
            optimizer.zero_grad()
    assert_same([whole(p.detach()) for p in model.parameters()], list(reference.parameters()))
    return {finding.pass_name for finding in jagfuse.explain(call, *batch(rank, 1)).rewrites}


def test_dense_layers_run_under_ddp_where_a_row_loop_is_still_batched():
    assert on_ranks(2, under_ddp) == [{"batch", "tables"}] * 2


def with_default_settings(rank):
    """Only row 0 overflows, and only in the batch of the rank that does not hold it."""
    ids = torch.tensor([[0], [5 + rank]])
    for kind, unscales_first in ((training.SGD, False), (training.SGD, True), (torch.optim.SGD, False)):
        torch.manual_seed(0)
        replica = nn.parallel.DistributedDataParallel(nn.EmbeddingBag(8, 2))
        bag, ends = shard(copy.deepcopy(replica.module)), []
        for model, optimizer in (
            (bag, kind(bag.parameters(), 0.1)),
            (replica, torch.optim.SGD(replica.parameters(), 0.1)),
        ):
            scaler = torch.amp.GradScaler("cpu")
            for factor in (torch.inf if rank else 1.0, 2.0):
                optimizer.zero_grad()
                scaler.scale((model(ids) * torch.tensor([[factor], [1.0]])).sum()).backward()
                if unscales_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 2**15
            ends.append(whole(next(model.parameters()).detach()))
        assert_same(*ends)


def test_by_default_shards_train_as_under_ddp_and_all_ranks_skip_an_overflow():
    on_ranks(2, with_default_settings)


def with_replicas(rank):
    """Rank 2's table starts out wrong, and the second shard of the one-row table is empty."""

    def build():
        torch.manual_seed(0)
        return nn.ModuleList([nn.EmbeddingBag(9, 3), nn.EmbeddingBag(1, 5, dtype=torch.float64)])

    def pooled(model, ids):
        return model[0](ids), model[1](ids * 0)

    def loss(call, model, rank):
        ids = torch.randint(0, 9, (rank, 2), generator=torch.Generator().manual_seed(rank))
        return sum(each.sin().sum() for each in call(model, ids))

    mesh, call = init_device_mesh("cpu", (2, 2)), torch.compile(pooled, backend="jagfuse", dynamic=True)
    for kind in (torch.optim.SGD, training.SGD):
        model, reference = build(), build()
        model[0].weight.data += rank == 2
        optimizers = kind(shard(model, mesh).parameters(), lr=1), torch.optim.SGD(reference.parameters(), lr=1)
        for _ in range(2):
            loss(call, model, rank).backward()
            (sum(loss(pooled, reference, other) for other in range(4)) / 4).backward()
            norms = training.clip_grad_norm_(model.parameters(), 1), nn.utils.clip_grad_norm_(reference.parameters(), 1)
            assert_same(*(norm.float() for norm in norms))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        found, expected = ([whole(p.detach()).float() for p in each.parameters()] for each in (model, reference))
        assert_same(found, expected)


@pytest.mark.exhaustive
def test_a_two_dimensional_mesh_keeps_the_replicas_of_each_shard_equal():
    on_ranks(4, with_replicas)


def on_the_meta_device(rank):
    with torch.device("meta"):
        model = Model()
        model.large = nn.EmbeddingBag(1001, 64, padding_idx=1000)
    with torch.profiler.profile(profile_memory=True) as profile:
        shard(model)
    block = model.large.weight.to_local()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == block.nbytes
    assert model(*batch(rank, 2)).isfinite().all()
    return block.detach()


def test_a_model_on_the_meta_device_is_sharded_without_a_whole_table():
    first, second = on_ranks(2, on_the_meta_device)
    assert (len(first), len(second)) == (501, 500)
    assert abs(first.std() - 1) < 0.05
    assert not torch.equal(first[0], second[0])
    assert not second[-1].any()


def with_optimizer():
    model = shard(fresh())
    return model, training.RowWiseAdagrad(model.bags.parameters(), lr=0.1)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_then_lose_a_rank(rank, folder):
    model, optimizer = with_optimizer()
    train(model.pooled, [optimizer], range(3), [rank])
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    saved = copy.deepcopy(tree_map(whole, state_of(model, optimizer)))
    dist.barrier()
    if rank == 1:
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        train(model.pooled, [optimizer], [3], [rank])
    return saved, time.monotonic() - start


def load(rank, folder):
    model, optimizer = with_optimizer()
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    loaded = copy.deepcopy(tree_map(whole, state_of(model, optimizer)))
    train(model.pooled, [optimizer], [3], [rank])
    return loaded


def test_a_dead_rank_fails_the_others_and_the_checkpoint_loads_on_more_ranks(tmp_path):
    ((saved, waited),) = on_ranks(2, save_then_lose_a_rank, str(tmp_path), timeout=30, may_die=[1])
    assert waited < 35
    assert saved["optimizer"]["state"]["bags.0.weight"]["sum"].any()
    for loaded in on_ranks(3, load, str(tmp_path)):
        torch.testing.assert_close(loaded["model"], saved["model"], atol=0, rtol=0)
        torch.testing.assert_close(loaded["optimizer"]["state"], saved["optimizer"]["state"], atol=0, rtol=0)


def with_faults(rank):
    model = summing()
    call, (features, factors) = compiled(model.pooled), batch(0, 0)
    if rank == 1:
        features[1][0][2] = 17
    with pytest.raises(IndexError, match=r"on rank 1, table 'bags.1.weight': index 17 at position 2"):
        call(features, factors)
    assert all(weight.grad is None for weight in model.parameters())
    check_one_step(rank, call, model, 0, learns=False)

    def breaks_on_one_rank(features):
        first = model.bags[0](*features[0])
        if rank == 1:
            torch._dynamo.graph_break()
        return first, model.bags[1](*features[1])

    with pytest.raises(ProtocolError, match="not at the same group of sharded lookups"):
        torch.compile(breaks_on_one_rank, backend="jagfuse")(batch(0, 0)[0])

    limited = torch.compile(lambda features: [model.bags[t](*features[t]) for t in (0, 1)], backend="jagfuse")
    with torch._dynamo.config.patch(recompile_limit=1):
        limited(batch(0, 0)[0])
        with pytest.raises(ProtocolError):
            limited(batch(0, 2 * rank)[0])

    def checkpointed(features):
        return torch.utils.checkpoint.checkpoint(model.bags[0], *features[0], use_reentrant=False)

    with pytest.raises(RuntimeError, match="cannot be compiled inside a checkpointed region"):
        compiled(checkpointed)(batch(0, 0)[0])
    with pytest.raises(ValueError, match="sharded already"):
        shard(model)
    with pytest.raises(ValueError, match="max_norm"):
        shard(nn.EmbeddingBag(4, 4, max_norm=1.0))


def test_a_bad_id_a_graph_break_or_the_recompile_limit_on_one_rank_raises_on_all():
    on_ranks(2, with_faults, limit=120)


def test_sharding_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        shard(Model())
