"""Weight decay, `maximize`, stochastic rounding, and taking over from torch's optimizers."""

import copy

import pytest
import torch
from support import assert_same
from torch import nn

from jagfuse import training
from jagfuse.kernels import watch

pytestmark = pytest.mark.slow

USED = torch.tensor([1, 2, 5])
TWINS = {"SGD": torch.optim.SGD, "Adagrad": torch.optim.Adagrad, "SparseAdam": torch.optim.AdamW}


def give(table, values, layout="sparse"):
    sparse = torch.sparse_coo_tensor(USED[None], values, table.shape, check_invariants=True).to(table.device)
    table.grad = sparse if layout == "sparse" else sparse.to_dense()


@pytest.mark.parametrize("layout", ["sparse", "dense"])
@pytest.mark.parametrize("name", [*TWINS, "RowWiseAdagrad"])
def test_the_used_rows_decay_as_in_torch_and_no_others(name, layout, target, device):
    start, settings = torch.randn(7, 21), {"lr": 0.1, "weight_decay": 0.3, "maximize": True}
    table, rows, sums = nn.Parameter(start.clone().to(device)), nn.Parameter(start[USED]), torch.zeros(3, 1)
    ours = getattr(training, name)([table], **settings, target=target)
    stock = TWINS[name]([rows], **settings) if name in TWINS else None
    for _ in range(3):
        rows.grad = torch.randn(3, 21)
        give(table, rows.grad, layout)
        ours.step()
        if stock:
            stock.step()
        else:
            gradient = 0.3 * rows.data - rows.grad
            sums += gradient.square().mean(1, keepdim=True)
            rows.data -= 0.1 * gradient / (sums.sqrt() + 1e-8)
    assert_same(table.detach().cpu(), start.index_copy(0, USED, rows.detach()))


def test_large_tables_which_get_code_for_their_width_step_like_small_ones():
    shapes, found = [(8000, 21), (7, 21), (7, 5)], []
    for target in ("cpp", "aten"):
        torch.manual_seed(0)
        tables = [nn.Parameter(torch.randn(shape)) for shape in shapes]
        for table in tables:
            give(table, torch.randn(3, table.shape[1]))
        with watch.launches() as kernels:
            training.RowWiseAdagrad(tables, lr=0.1, weight_decay=0.1, target=target).step()
        assert target == "aten" or any("width == 21" in kernel.source for kernel in kernels)
        found.append([table.detach() for table in tables])
    assert_same(*found)


def test_a_lazily_negated_table_decays_towards_zero():
    table = nn.Parameter(torch._neg_view(-torch.ones(2, 4)))
    table.grad = torch.ones(2, 4)
    training.SGD([table], lr=0.25, weight_decay=1.0).step()
    assert_same(table.detach().resolve_neg(), torch.full((2, 4), 0.5))


def stepped(start, change, steps=1, **settings):
    table = nn.Parameter(start.clone())
    optimizer = training.SGD([table], lr=change, **settings)
    for _ in range(steps):
        table.grad = torch.ones_like(table)
        optimizer.step()
    return table.detach().cpu()


@pytest.mark.parametrize(
    ("dtype", "value", "neighbour"),
    [
        (torch.bfloat16, 1.0, 1 - 2**-8),
        (torch.bfloat16, -1.0, -1 - 2**-7),
        (torch.float16, 1.0, 1 - 2**-11),
        (torch.float16, 0.0, -(2**-24)),
        (torch.float16, 2**-14, 2**-14 - 2**-24),
    ],
)
def test_a_quarter_of_a_spacing_moves_a_quarter_of_the_elements_on_every_target(
    dtype, value, neighbour, target, device
):
    start, change = torch.full((64, 37), value, dtype=dtype), (value - neighbour) / 4
    found = stepped(start.to(device), change, target=target)
    assert set(found.unique().tolist()) == {value, neighbour}
    assert abs((found == neighbour).float().mean() - 0.25) < 0.03
    assert torch.equal(found, stepped(start, change, target="aten"))
    assert torch.equal(stepped(start.to(device), change, target=target, stochastic_rounding=False), start)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_leaves_every_exact_value_alone(dtype, target, device):
    start = torch.arange(1 << 16).to(torch.int16).view(dtype).view(16, -1)
    found = stepped(start.to(device), 0.0, target=target)
    torch.testing.assert_close(found, start, atol=0, rtol=0, equal_nan=True)


def test_small_updates_add_up_in_each_element_and_advance_no_generator():
    state = torch.get_rng_state()
    found = stepped(torch.ones(64, 16, dtype=torch.bfloat16), 0.001, steps=200).float()
    assert abs(found.mean() - 0.8) < 0.003
    assert 0.02 < found.std() < 0.03  # That of 200 independent draws is 0.024.
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("SGD", {}), ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}), ("SparseAdam", {"eps": 0.1})],
)
def test_a_job_switches_over_from_torch_and_goes_on_alike(name, settings, steps_before):
    reference = nn.Parameter(torch.randn(7, 4))
    stock = getattr(torch.optim, name)([reference], lr=0.2, maximize=True, **settings)
    for _ in range(steps_before):
        give(reference, torch.randn(3, 4))
        stock.step()
    table = copy.deepcopy(reference)
    ours = getattr(training, name)([table], stochastic_rounding=False)
    ours.load_state_dict(stock.state_dict())
    ours.load_state_dict(ours.state_dict())
    for values in torch.randn(2, 3, 4):
        for each, optimizer in ((table, ours), (reference, stock)):
            give(each, values.clone())
            optimizer.step()
    assert_same(table, reference)
    assert ours.param_groups[0]["stochastic_rounding"] is False


def test_row_wise_adagrad_takes_the_mean_of_torchs_sums():
    table = nn.Parameter(torch.ones(7, 4))
    stock, ours = torch.optim.Adagrad([table]), training.RowWiseAdagrad([table])
    give(table, torch.randn(3, 4), "dense")
    stock.step()
    ours.load_state_dict(stock.state_dict())
    assert_same(ours.state[table]["sum"], table.grad.square().mean(1))


@pytest.mark.parametrize(
    ("name", "stock", "message"),
    [
        ("SGD", torch.optim.Adagrad, "takes over only from torch.optim.SGD"),
        ("Adagrad", torch.optim.RMSprop, "takes over only from torch.optim.Adagrad"),
        ("SGD", lambda tables: torch.optim.SGD(tables, momentum=0.9), "momentum=0.9"),
        ("SparseAdam", lambda tables: torch.optim.Adam(tables, weight_decay=0.1), "decays as AdamW does"),
    ],
)
def test_the_state_of_another_algorithm_is_refused(name, stock, message):
    tables = [nn.Parameter(torch.ones(7, 4))]
    with pytest.raises(ValueError, match=message):
        getattr(training, name)(tables).load_state_dict(stock(tables).state_dict())


def test_a_negative_decay_is_refused():
    tables = [nn.Parameter(torch.ones(7, 4))]
    for params, settings in ((tables, {"weight_decay": -1}), ([{"params": tables, "weight_decay": -1}], {})):
        with pytest.raises(ValueError, match="weight_decay must not be negative"):
            training.SGD(params, **settings)
