"""Every plan on real gloo ranks. Each rank also trains the unsharded model on all the ranks' batches."""

import copy
import dataclasses
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_same
from table_support import QuickBackend, bags_of, collectives, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

from jagfuse import capture, training
from jagfuse.distributed import ProtocolError, make_plan, shard

pytestmark = pytest.mark.slow

KINDS = ["rows", "tables", "columns", "replicated"]
MIXED = {"weighted": "columns", "mean": "replicated", "max": "rows", "tiny": "tables", "items": "columns"}
PLANS = [*KINDS, "auto", MIXED, "on some ranks"]
OPTIMIZERS = [
    lambda tables: training.RowWiseAdagrad(tables, lr=0.1, eps=1e-3, weight_decay=0.1),
    lambda tables: training.SparseAdam(tables, lr=0.05, eps=1e-3, weight_decay=0.1),
    lambda tables: torch.optim.Adagrad(tables, lr=0.1, eps=1e-3, foreach=True),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weighted = nn.EmbeddingBag(31, 8, mode="sum", padding_idx=4, include_last_offset=True)
        self.mean = nn.EmbeddingBag(900, 3, mode="mean", padding_idx=0)  # Too long to be all-reduced whole.
        self.max = nn.EmbeddingBag(41, 5, mode="max", padding_idx=7, include_last_offset=True)
        self.tiny = nn.EmbeddingBag(2, 2, mode="mean")  # Three ranks cannot all have a row, or a column.
        self.items = nn.Embedding(13, 4, padding_idx=12)
        self.tied = nn.Embedding(31, 8)
        self.tied.weight = self.weighted.weight
        self.max.weight.data.round_()  # Equal maxima, on different ranks.

    def forward(self, weighted, factors, mean, maxima, history):
        pooled = self.weighted(*weighted, factors), self.mean(*mean), self.max(*maxima), self.tiny(history % 2)
        rows = self.items(history).flatten(1), self.items(history[:, 0].int()), self.tied(history[:, 1])
        return torch.cat([*pooled, *rows], 1)


def sharded(plan, mesh=None, model=None):
    model, ranks = model or Model(), mesh.shape[-1] if mesh else dist.get_world_size()
    if plan == "on some ranks":
        plan = make_plan(model, ranks, MIXED | {"items": "rows"})
        some = (0, ranks - 1) if ranks > 2 else (ranks - 1,)
        tables = {
            name: each if each.kind in KINDS[1::2] else each._replace(ranks=some) for name, each in plan.tables.items()
        }
        plan = dataclasses.replace(plan, tables=tables)
    return shard(model, mesh, plan=plan)


def batch(rank, step):
    """Rank 1 starts with an empty batch."""
    size, generator = (
        [[6, 9], [0, 4], [3, 5], [2, 2]][rank][min(step, 1)],
        torch.Generator().manual_seed(9 * step + rank),
    )
    weighted, (ids, offsets), maxima = (bags_of(rows, size, generator, longest=9) for rows in (31, 900, 41))
    factors = torch.randn(len(weighted[0]), generator=generator).requires_grad_()
    return weighted, factors, (ids, offsets[:-1]), maxima, torch.randint(13, (size, 3), generator=generator)


def compiled(model, target="auto"):
    torch._dynamo.reset()
    capture.is_hooked = lambda: True  # In a rank's own process, the quick backend stands for jagfuse.
    return torch.compile(model, backend=QuickBackend(target), dynamic=True)


def whole(model):
    return [weight.detach().full_tensor() for weight in model.parameters()]


def train_both(rank, call, model, make_optimizer, steps):
    """From the start that `Model` has. Returns the numbers of collectives in the last forward and backward."""
    reference, ranks = Model(), dist.get_world_size()
    model.load_state_dict(reference.state_dict())
    optimizers = make_optimizer(model.parameters()), make_optimizer(reference.parameters())
    for step in steps:
        model.zero_grad()
        reference.zero_grad()
        batches, own, counts = [batch(other, step) for other in range(ranks)], batch(rank, step), [collectives()]
        expected, result = [reference(*each) for each in batches], call(*own)
        counts.append(collectives())
        result.sin().sum().backward()
        counts.append(collectives())
        (sum(each.sin().sum() for each in expected) / ranks).backward()
        assert_same((result, own[1].grad / ranks), (expected[rank], batches[rank][1].grad))
        torch.testing.assert_close(own, batch(rank, step), atol=0, rtol=0)
        assert_same(*(training.clip_grad_norm_(each.parameters(), 3.0) for each in (model, reference)))
        for optimizer in optimizers:
            optimizer.step()
    assert_same(whole(model), [weight.detach() for weight in reference.parameters()])
    return counts[1] - counts[0], counts[2] - counts[1]


def trains_alike(rank, is_all_compiled):
    ranks = dist.get_world_size()
    for plan in PLANS:
        model = sharded(plan)
        if is_all_compiled or plan == PLANS[-1]:  # DTensor takes seconds to plan a foreach optimizer's operators.
            train_both(rank, model, model, OPTIMIZERS[2], range(2))
        train_both(rank, model, model, OPTIMIZERS[1], range(3))
        if is_all_compiled or plan is MIXED:
            counts = train_both(rank, compiled(model), model, OPTIMIZERS[0], range(1, 4))
            # Backward has the gradients of rows and of sample weights. Replicas add a header, then an all-reduce for
            # short tables, and two all-to-alls for long ones.
            tables = make_plan(Model(), ranks, MIXED if plan == PLANS[-1] else plan).tables.values()
            is_short = {each.shape[0] < 900 for each in tables if each.kind == "replicated" and ranks > 1}
            assert counts == (3, 2 + bool(is_short) + (True in is_short) + 2 * (False in is_short)), plan
        else:
            train_both(rank, model, model, OPTIMIZERS[0], range(3))


@pytest.mark.parametrize("is_all_compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_plan_trains_to_the_unsharded_models_weights(ranks, is_all_compiled):
    on_ranks(ranks, trains_alike, is_all_compiled)


def on_a_mesh(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    for plan in (MIXED, "on some ranks"):
        model = sharded(plan, mesh)
        for make_optimizer in (lambda tables: torch.optim.SGD(tables, lr=0.5), OPTIMIZERS[0]):
            train_both(rank, model, model, make_optimizer, range(2))

    # Stochastic rounding must not let replicas drift apart.
    model = sharded(MIXED, mesh, Model().bfloat16())
    optimizer, (weighted, factors, *rest) = OPTIMIZERS[0](model.parameters()), batch(rank, 1)
    model(weighted, factors.bfloat16(), *rest).sin().sum().backward()
    optimizer.step()
    return whole(model)


def test_on_a_two_dimensional_mesh_replicas_average_their_gradients_and_stay_equal():
    first, *others = on_ranks(4, on_a_mesh)
    torch.testing.assert_close(others, [first] * 3, atol=0, rtol=0)


def with_torchs_tools(rank):
    for target in ("aten", "triton"):
        model = sharded(MIXED | {"max": "columns"})
        optimizer = lambda tables: training.RowWiseAdagrad(tables, eps=1e-3, weight_decay=0.1, target=target)  # noqa: B023, E731
        train_both(rank, compiled(model, target), model, optimizer, [1])

    # Only the first column of one table overflows.
    for kind in (training.SGD, torch.optim.SGD):
        model, scaler = sharded(MIXED | {"weighted": "replicated", "mean": "columns"}), torch.amp.GradScaler("cpu")
        optimizer, result = kind(model.parameters(), lr=1), model(*batch(rank, 1))
        scaler.scale(result.sum() + torch.inf * result[:, 8].sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2**15
        assert_same(whole(model), [weight.detach() for weight in Model().parameters()])

    # A dense gradient whose second row is zero in one rank's columns alone.
    gradient = torch.tensor([[0.0, 0], [0, 2], [3, 4]])
    for make_optimizer in OPTIMIZERS[:2]:
        reference = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False)
        model = shard(copy.deepcopy(reference), plan="columns")
        for each, weight in ((reference, reference.weight), (model, model.weight.full_tensor())):
            (weight * gradient).sum().backward()
            make_optimizer(each.parameters()).step()
        assert_same(whole(model), [reference.weight.detach()])

    with torch.device("meta"):
        model = Model()
    for weight in whole(sharded(MIXED, model=model))[:2]:
        assert (weight != 0).all(1).sum() == len(weight) - 1
        assert len(weight.unique()) > 0.95 * (weight.numel() - weight.shape[1])
    return whole(model)


def test_other_targets_a_scaler_dense_gradients_and_the_meta_device():
    torch.testing.assert_close(*on_ranks(2, with_torchs_tools), atol=0, rtol=0)


def partly_used(model, weighted, factors, mean, maxima, history):
    rows = model.items(history[:, 0]), model.items(history[:, 1])
    return model.weighted(*weighted, factors), model.mean(*mean), model.max(*maxima), *rows


def with_unused_results(rank):
    """No loss uses the first result or the last, and only rank 0's uses the second and the third."""
    for plan in ("rows", "columns", "replicated"):
        model, reference, own = sharded(plan), Model(), batch(rank, 1)
        optimizers = OPTIMIZERS[1](model.parameters()), OPTIMIZERS[1](reference.parameters())
        runs = [
            (rank, compiled(partly_used)(model, *own), 1),
            *((k, partly_used(reference, *batch(k, 1)), 2) for k in (0, 1)),
        ]
        for whose, results, divisor in runs:
            (sum(each.sin().sum() for each in results[1 + 2 * whose : 4]) / divisor).backward()
        assert model.weighted.weight.grad is None
        assert own[1].grad is None
        for optimizer in optimizers:
            optimizer.step()
        assert_same(whole(model), [weight.detach() for weight in reference.parameters()])


def test_a_result_that_the_loss_does_not_use_touches_no_row():
    on_ranks(2, with_unused_results)


def attention(table, ids, offsets):
    pooled = []
    for row in ids.split(offsets.diff().tolist()):
        items = table(row)
        pooled.append((items @ table(row[-1])).softmax(0) @ items if len(row) else torch.zeros(4))
    return torch.stack(pooled)


def in_a_row_loop(rank):
    reference, batches = Model().items, [bags_of(13, size, torch.Generator().manual_seed(1)) for size in (9, 4)]
    table, before = shard(copy.deepcopy(reference), plan="rows"), collectives()
    result = torch.compile(attention, backend="jagfuse", options={"strict": True})(table, *batches[rank])
    result.sin().sum().backward()
    assert collectives() - before == 4
    expected = [attention(reference, *each) for each in batches]
    (torch.cat(expected).sin().sum() / 2).backward()
    assert_same((result, table.weight.grad.full_tensor()), (expected[rank], reference.weight.grad))


def test_a_row_loop_makes_one_lookup_so_ranks_may_have_different_numbers_of_rows():
    on_ranks(2, in_a_row_loop)


def with_optimizers(plan):
    model = sharded(plan)
    tables = list(model.parameters())
    return model, [OPTIMIZERS[0](tables[::2]), OPTIMIZERS[1](tables[1::2])]


def state_of(model, optimizers, **options):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizers, options=StateDictOptions(**options))))


def load(model, optimizers, folder):
    dcp.load(state := state_of(model, optimizers), checkpoint_id=folder)
    set_state_dict(model, optimizers, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def gathered(model, optimizers):
    state = state_of(model, optimizers, full_state_dict=True)
    return copy.deepcopy((state["model"], state["optimizer"]["state"]))


def step(rank, model, optimizers):
    model(*batch(rank, 1)).sin().sum().backward()
    for optimizer in optimizers:
        optimizer.step()


def save(rank, folder):
    model, optimizers = with_optimizers(MIXED)
    step(rank, model, optimizers)
    dcp.save(state_of(model, optimizers), checkpoint_id=f"{folder}/0")
    return gathered(model, optimizers)


def pass_on(rank, folder):
    """Each plan loads what the one before it saved."""
    found = []
    for k, plan in enumerate([*KINDS, "on some ranks", "rows"]):
        model, optimizers = with_optimizers(plan)
        load(model, optimizers, f"{folder}/{k}")
        dcp.save(state_of(model, optimizers), checkpoint_id=f"{folder}/{k + 1}")
        found.append(gathered(model, optimizers))
        step(rank, model, optimizers)

    # Format 1, saved by two ranks with no plan, after a step in which rows 1 and 6 had gradients of 1 and 2.
    start, gradient = torch.arange(21.0).view(7, 3), torch.tensor([0.0, 1, 0, 0, 0, 0, 2])
    for plan in KINDS:
        model = shard(nn.ModuleList(nn.EmbeddingBag(7, 3) for _ in range(2)), plan=plan)
        optimizers = [training.RowWiseAdagrad(model[0].parameters()), training.SparseAdam(model[1].parameters())]
        load(model, optimizers, Path(__file__).parents[1] / "data" / "sharded_checkpoint_1")
        moments = {"exp_avg": gradient[:, None].repeat(1, 3) / 2, "exp_avg_sq": gradient[:, None].repeat(1, 3) ** 2 / 4}
        state = {"0.weight": {"step": 1, "sum": gradient**2}, "1.weight": {"step": 1, **moments}}
        torch.testing.assert_close(gathered(model, optimizers), ({"0.weight": start, "1.weight": start + 100}, state))
        assert [optimizer.param_groups[0]["lr"] for optimizer in optimizers] == [0.25, 0.25]

    for plan in KINDS:
        model = sharded(plan)
        stock, ours = torch.optim.Adagrad(model.parameters()), training.RowWiseAdagrad(model.parameters())
        for state in stock.state.values():
            state["sum"].copy_(
                next(weight for weight in model.parameters() if weight.shape == state["sum"].shape).detach()
            )
        ours.load_state_dict(stock.state_dict())
        assert_same(
            [state["sum"].full_tensor() for state in ours.state.values()], [each.mean(1) for each in whole(model)]
        )
        step(rank, model, [ours])
    return found


def test_a_checkpoint_loads_under_any_other_plan_and_number_of_ranks(tmp_path):
    saved, _ = on_ranks(2, save, str(tmp_path))
    assert saved[1]["weighted.weight"]["sum"].any()
    for found in on_ranks(3, pass_on, str(tmp_path)):
        torch.testing.assert_close(found, [saved] * len(found), atol=0, rtol=0)


def with_faults(rank):
    for kind in KINDS:
        model = sharded(kind)
        for call, place, table, bad in ((model, 3, "max", 41), (compiled(model), 4, "tied|items", -1)):
            args = batch(0, 0)
            if rank == 1:
                args[place][0][1] = bad
            with pytest.raises(IndexError, match=rf"on rank 1, table '({table}).weight': index {bad} at position"):
                call(*args)
        train_both(rank, model, model, OPTIMIZERS[0], [1])
        with pytest.raises(ProtocolError, match="not at the same group of sharded lookups"):
            (model.items if rank else model.tied)(torch.tensor(1))

    with pytest.raises(ProtocolError, match="not at the same group of sharded lookups"):
        sharded(KINDS[rank])(*batch(rank, 1))

    table = shard(nn.Embedding(4, 2), plan="columns")
    optimizer, before = training.RowWiseAdagrad(table.named_parameters()), whole(table)
    table.weight.grad = torch.eye(4, 2)[:, rank, None].expand(4, 2).to_sparse(1)
    with pytest.raises(ProtocolError, match="'weight': the ranks that hold its columns have gradients for different"):
        optimizer.step()
    assert_same(whole(table), before)


def test_under_every_kind_a_fault_on_one_rank_raises_on_all():
    on_ranks(2, with_faults, limit=120)
