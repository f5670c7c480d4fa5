import copy
import gc
import io

import pytest
import torch
from support import assert_same
from table_support import QuickBackend, Waits, bags_of, one_rank, row_wise_adagrad
from torch import nn

from jagfuse import training
from jagfuse.kernels import watch

pytestmark = pytest.mark.slow

ROWS = 40
COUNTERPARTS = {
    "SGD": (torch.optim.SGD, {"lr": 0.05}),
    "Adagrad": (torch.optim.Adagrad, {"lr": 0.1, "lr_decay": 0.01, "initial_accumulator_value": 0.1}),
    "SparseAdam": (torch.optim.SparseAdam, {"lr": 0.01, "betas": (0.8, 0.99)}),
}
NAMES = [*COUNTERPARTS, "RowWiseAdagrad"]


class Tables(nn.Module):
    def __init__(self, sparse=False, modes=("sum", "mean")):
        super().__init__()
        torch.manual_seed(0)
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(ROWS, width, mode=mode, sparse=sparse, include_last_offset=True)
            for width, mode in zip((8, 36), modes, strict=True)
        )

    def forward(self, features):
        return torch.cat([self.bags[k % 2](*feature) for k, feature in enumerate(features)], 1)


def compiled(model, target="auto"):
    return torch.compile(model, backend=QuickBackend(target), dynamic=True)


def batch(step, device="cpu", features=3):
    generator = torch.Generator().manual_seed(step)
    return [bags_of(ROWS, 6, generator, device=device) for _ in range(features)]


def loss(call, step, device="cpu"):
    return (call(batch(step, device)) - 1).square().sum() / 20


def train(call, optimizer, steps, device="cpu"):
    for step in steps:
        optimizer.zero_grad()
        loss(call, step, device).backward()
        optimizer.step()


def weights(model):
    return [weight.detach().cpu().clone() for weight in model.parameters()]


def pair(name, device="cpu", **extra):
    """A model with our optimizer, and a sparse one with torch's."""
    stock, settings = COUNTERPARTS[name]
    model, reference = Tables().to(device), Tables(sparse=True)
    ours = getattr(training, name)(model.parameters(), **settings, **extra)
    return model, ours, reference, stock(reference.parameters(), **settings)


@pytest.mark.parametrize("name", COUNTERPARTS)
def test_each_optimizer_matches_torch(name, target, device):
    model, ours, reference, stock = pair(name, device, target=target)
    steps = range(2 if device == "cpu" and target == "triton" else 100)  # The interpreter takes a second a step.
    train(compiled(model, target), ours, steps, device)
    train(reference, stock, steps)
    assert_same(weights(model), weights(reference))


def test_row_wise_adagrad_matches_its_formula(target, device):
    model, reference = Tables().to(device), Tables()
    steps = range(2 if device == "cpu" and target == "triton" else 30)
    optimizer = training.RowWiseAdagrad(model.parameters(), lr=0.1, target=target)
    train(compiled(model, target), optimizer, steps, device)
    sums = torch.zeros(2, ROWS)
    for step in steps:
        reference.zero_grad()
        loss(reference, step).backward()
        for weight, own in zip(reference.parameters(), sums):
            row_wise_adagrad(weight, own, 0.1)
    assert_same(weights(model), weights(reference))
    assert_same(torch.stack([state["sum"].cpu() for state in optimizer.state.values()]), sums)


def repeat_a_row(gradient):
    gradient._indices()[0, 0] = gradient._indices()[0, -1]


def clip(table):
    training.clip_grad_norm_(table, 0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("before", "after", "sorts"),
    [
        (None, None, False),
        (None, lambda table, again: clip(table), False),
        (None, lambda table, again: again(), True),
        (None, lambda table, again: repeat_a_row(table.grad), True),
        (None, lambda table, again: (clip(table), repeat_a_row(table.grad)), True),
        (lambda table: table.register_hook(repeat_a_row), None, True),
        (lambda table: table.register_post_accumulate_grad_hook(lambda table: repeat_a_row(table.grad)), None, True),
    ],
    ids=["fresh", "clipped", "accumulated", "edited", "clipped and edited", "hook", "hook after accumulation"],
)
def test_a_step_sorts_and_waits_only_if_the_rows_may_be_out_of_order(before, after, sorts):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bag = nn.EmbeddingBag(ROWS, 8, device=device)
    call, ids = compiled(bag, "triton"), torch.tensor([[7, 3], [3, 1]], device=device)
    optimizer, expected = training.RowWiseAdagrad(bag.parameters(), target="triton"), bag.weight.detach().clone()
    if before:
        before(bag.weight)
    call(ids).square().sum().backward()
    with watch.launches() as earlier:
        if after:
            after(bag.weight, lambda: call(ids + 1).sum().backward())
    assert sorts or not earlier
    gradient = bag.weight.grad
    expected.grad = torch.zeros_like(expected).index_add_(0, gradient._indices()[0], gradient._values())
    with Waits() as waits, watch.launches() as kernels:
        optimizer.step()
    row_wise_adagrad(expected, expected.new_zeros(ROWS), 0.01)
    assert_same(bag.weight.detach(), expected)
    assert len(waits.calls) == sorts
    # A first check that failed would be a device assert on a GPU.
    assert [kernel.name for kernel in kernels].count("check_rows") == 1
    assert any(kernel.name == "sum_shares" for kernel in kernels) == sorts


def test_row_wise_adagrad_matches_fbgemm():
    tbe = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    model = Tables(modes=("sum", "sum"))
    specs = [(*weight.shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for weight in model.parameters()]
    peer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        specs, [0, 0, 1], optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.1, eps=1e-8
    )
    for packed, weight in zip(peer.split_embedding_weights(), weights(model), strict=True):
        packed.copy_(weight)

    def with_peer(features):
        features = [features[k] for k in (0, 2, 1)]
        lengths = torch.cat([torch.zeros(1, dtype=torch.int64), *(offsets.diff() for _, offsets in features)])
        return peer(torch.cat([ids for ids, _ in features]), lengths.cumsum(0))

    train(compiled(model), training.RowWiseAdagrad(model.parameters(), lr=0.1), range(100))
    for step in range(100):
        loss(with_peer, step).backward()
    assert_same(weights(model), list(peer.split_embedding_weights()))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("sparse", "other"), [(True, "cpp"), (False, "cpp"), (True, "aten"), (False, "triton")])
def test_an_uncompiled_model_trains_alike_on_every_target(name, sparse, other):
    device = "cuda" if other == "triton" and torch.cuda.is_available() else "cpu"
    model, uncompiled = Tables(), Tables(sparse).to(device)
    train(compiled(model), getattr(training, name)(model.parameters(), lr=0.05), range(3))
    train(uncompiled, getattr(training, name)(uncompiled.parameters(), lr=0.05, target=other), range(3), device)
    assert_same(weights(uncompiled), weights(model))


def test_gradients_are_sparse_while_a_table_optimizer_exists():
    model = Tables()
    call = compiled(model)

    def layouts():
        model.zero_grad()
        loss(call, 0).backward()
        return {weight.grad.layout for weight in model.parameters()}

    assert layouts() == {torch.strided}
    optimizer = training.SGD(model.parameters())
    assert layouts() == {torch.sparse_coo}
    with watch.launches() as kernels:
        optimizer.step()
    assert [kernel.name for kernel in kernels] == ["update_tables"]
    del optimizer
    gc.collect()
    assert layouts() == {torch.strided}


def test_a_lone_embedding_gets_a_sparse_gradient():
    table = nn.Embedding(ROWS, 8)
    optimizer = training.SGD(table.parameters())
    compiled(lambda ids: table(ids))(torch.tensor([3, 1, 3])).sum().backward()
    assert optimizer.param_groups[0]["params"][0].grad._indices().tolist() == [[1, 3]]


def accumulating(call, model, optimizer):
    for step in range(6):
        loss(call, step).backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def two_losses(call, model, optimizer):
    result = call(batch(0))
    result.sum().backward(retain_graph=True)
    (result.square().mean() + loss(call, 1)).backward()
    optimizer.step()


def skipping(call, model, optimizer):
    loss(call, 0).backward()
    model.zero_grad()
    optimizer.step()
    train(call, optimizer, [1, 2])


def scheduled(call, model, optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in range(5):
        train(call, optimizer, [step])
        scheduler.step()


def scaled(call, model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for step in range(4):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            scaler.scale(loss(call, step) * (torch.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15


def with_a_closure(call, model, optimizer):
    assert optimizer.step(lambda: loss(call, 0).backward() or 7) == 7


@pytest.mark.parametrize("loop", [accumulating, two_losses, skipping, scheduled, scaled, with_a_closure])
@pytest.mark.parametrize("name", ["Adagrad", "SparseAdam"])
def test_training_loops_behave_as_with_torch(name, loop):
    model, ours, reference, stock = pair(name)
    loop(compiled(model), model, ours)
    loop(reference, reference, stock)
    assert_same(weights(model), weights(reference))
    assert not torch.equal(weights(model)[0], weights(Tables())[0])


def test_each_group_has_its_own_rate():
    models = Tables(), Tables()
    for model, kind, wrap in zip(models, (training.SGD, torch.optim.SGD), (compiled, lambda m: m), strict=True):
        optimizer = kind(model.bags[0].parameters(), lr=0.1)
        optimizer.add_param_group({"params": model.bags[1].parameters(), "lr": 0.01})
        train(wrap(model), optimizer, range(3))
    assert_same(*map(weights, models))


@pytest.mark.parametrize("order", [2.0, 1.0, torch.inf])
def test_clipping_takes_sparse_and_dense_gradients_together(order):
    found = []
    for sparse, clip in ((True, training.clip_grad_norm_), (False, nn.utils.clip_grad_norm_)):
        model = nn.Sequential(Tables(sparse), nn.Linear(52, 2))
        loss(model, 0).backward()
        found.append((clip(model.parameters(), 0.1, order), [p.grad.to_dense() for p in model.parameters()]))
    assert found[0][0] > 0.1
    assert_same(*found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_saving_and_resuming_midway_changes_nothing(name, dtype):
    model, resumed, file = Tables().to(dtype), Tables().to(dtype), io.BytesIO()
    optimizer, call = getattr(training, name)(model.parameters(), lr=0.05), compiled(model)
    train(call, optimizer, range(50))
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    train(call, optimizer, range(50, 100))

    second = getattr(training, name)(resumed.parameters(), lr=123.0)
    for owner, state in zip((resumed, second), torch.load(io.BytesIO(file.getvalue())), strict=True):
        owner.load_state_dict(state)
    train(compiled(resumed), second, range(50, 100))
    torch.testing.assert_close(weights(resumed), weights(model), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["param_groups"][0].update(format_version=2), "format version 2"),
        (lambda saved: saved["param_groups"][0].update(algorithm="adam"), "from adam"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"hold \[1\] tables"),
        (lambda saved: saved["state"][1].update(sum=torch.ones(3, 3)), r"'sum' for bags.1.weight is \(3, 3\)"),
        (lambda saved: saved["state"][1].pop("sum"), "no 'sum' for bags.1.weight"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(spoil, message):
    optimizer = training.Adagrad(Tables().named_parameters())
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["sum"] += 1
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert not optimizer.state_dict()["state"][0]["sum"].any()


@pytest.mark.parametrize("fault", ["row", "state"])
def test_a_failed_step_changes_nothing(fault):
    model = Tables()
    optimizer = training.SparseAdam(model.named_parameters())
    loss(compiled(model), 0).backward()
    last = model.bags[1].weight
    if fault == "row":
        last.grad._indices()[0, -1] = ROWS
    else:
        optimizer.state[last]["exp_avg"] = torch.zeros(2, 36)
    before = weights(model), copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises((IndexError, ValueError), match=r"bags\.1\.weight"):
        optimizer.step()
    torch.testing.assert_close((weights(model), optimizer.state_dict()["state"]), before, atol=0, rtol=0)


def test_a_step_invalidates_a_backward_that_needs_the_old_rows():
    bag, factors = nn.EmbeddingBag(ROWS, 8, mode="sum"), torch.ones(1, 2, requires_grad=True)
    optimizer = training.SGD(bag.parameters())
    result = compiled(lambda ids: bag(ids, per_sample_weights=factors))(torch.tensor([[1, 2]])).sum()
    result.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match=r"bias is \(2,\)"):
        training.SGD(nn.Linear(2, 2).named_parameters())
    with pytest.raises(ValueError, match="lr must not be negative"):
        training.Adagrad(Tables().parameters(), lr=-1)
    with pytest.raises(ValueError, match="betas"):
        training.SparseAdam(Tables().parameters(), betas=(0.9, 1.0))


@pytest.mark.parametrize("name", COUNTERPARTS)
def test_maximize_in_a_group_is_honoured_whenever_it_is_set(name):
    model, ours, reference, stock = pair(name)
    for call, optimizer in ((compiled(model), ours), (reference, stock)):
        train(call, optimizer, range(2))
        optimizer.param_groups[0]["maximize"] = True
        train(call, optimizer, range(2, 4))
    assert_same(weights(model), weights(reference))


@pytest.mark.parametrize("setting", ["momentum", "nesterov", "amsgrad", "differentiable"])
def test_a_setting_that_cannot_be_applied_is_refused_however_it_arrives(setting):
    model, refused = Tables(), pytest.raises(ValueError, match=f"group 1 has {setting}=1")
    first, second = model.parameters()
    optimizer = training.SGD([{"params": [first], setting: 0}])
    with refused:
        optimizer.add_param_group({"params": [second], setting: 1})
    optimizer.add_param_group({"params": [second]})
    saved = optimizer.state_dict()
    saved["param_groups"][1][setting] = 1
    with refused:
        optimizer.load_state_dict(saved)
    loss(model, 0).backward()
    optimizer.param_groups[1][setting] = 1
    with refused:
        optimizer.step()
    assert_same(weights(model), weights(Tables()))


def test_hooks_run_as_in_torch_and_decide_what_is_loaded():
    table, seen = nn.Parameter(torch.ones(3, 2, dtype=torch.bfloat16)), []
    optimizer, exact = training.Adagrad([table]), torch.full((3, 2), 1.001)
    for kind in ("step_pre", "step_post", "state_dict_pre", "load_state_dict_pre"):
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: seen.append(kind))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    state = {0: {"step": torch.tensor(4.0), "sum": exact, "note": 7}}
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"] | {"state": state})
    optimizer.register_load_state_dict_post_hook(lambda own: own.state[table].update(sum=2 * own.state[table]["sum"]))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["step_pre", "step_post", "state_dict_pre", "load_state_dict_pre"]
    torch.testing.assert_close(optimizer.state[table], {"step": 4, "sum": 2 * exact, "note": 7}, atol=0, rtol=0)


def test_gradients_can_be_clipped_again_in_inference_mode():
    model = Tables(sparse=True)
    loss(model, 0).backward()
    with torch.inference_mode():
        training.clip_grad_norm_(model.parameters(), 0.1)
        assert_same(training.clip_grad_norm_(model.parameters(), 1.0), torch.tensor(0.1))


def test_cleared_state_starts_afresh():
    model, ours, reference, stock = pair("SparseAdam")
    for call, optimizer in ((compiled(model), ours), (reference, stock)):
        train(call, optimizer, [0])
        optimizer.state.clear()
        train(call, optimizer, [1])
    assert_same(weights(model), weights(reference))


@pytest.mark.parametrize("negated", ["table", "gradient"])
def test_a_step_honours_lazily_negated_views(negated, target, device):
    table, gradient = torch.randn(2, 5, 4, device=device)
    expected = table - 0.5 * gradient
    table = nn.Parameter(torch._neg_view(-table) if negated == "table" else table)
    table.grad = torch._neg_view(-gradient) if negated == "gradient" else gradient
    training.SGD([table], lr=0.5, target=target).step()
    assert_same(table.detach().resolve_neg(), expected)


@pytest.mark.parametrize("sparse", [False, True])
def test_tables_that_ddp_replicates_get_the_gradient_that_it_expects(sparse):
    model, reference = Tables(sparse), Tables()
    with one_rank():
        call = compiled(nn.parallel.DistributedDataParallel(model))
        train(call, training.Adagrad(model.parameters()), range(3))
    train(reference, torch.optim.Adagrad(reference.parameters()), range(3))
    assert all(weight.grad.is_sparse == sparse for weight in model.parameters())
    assert_same(weights(model), weights(reference))
