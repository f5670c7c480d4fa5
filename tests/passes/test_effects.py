"""No pass moves work across a write, however the write is spelled, or takes a user's operator for torch's."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_batched, assert_left, assert_same, observe, ragged, without_inductor
from torch.nn.utils.rnn import pad_sequence

import jagfuse


@pytest.fixture(autouse=True)
def reference_ops():
    with without_inductor():
        yield


def _lower(tensor: torch.Tensor) -> None:
    tensor.sub_(1)


declared = torch.library.custom_op("effects::declared", _lower, mutates_args=["tensor"])
# Unlike that one, an operator that is defined by its schema does not raise a tensor's version.
LIBRARY = torch.library.Library("effects", "FRAGMENT")
LIBRARY.define("by_schema(Tensor(a!) tensor) -> ()")
LIBRARY.impl("by_schema", _lower, "CPU")
LIBRARY.impl("by_schema", lambda tensor: None, "Meta")

WRITES = {
    "nothing": lambda tensor: None,
    "method": _lower,
    "custom_op": declared,
    "schema": lambda tensor: torch.ops.effects.by_schema(tensor),
    "data": lambda tensor: tensor.data.sub_(1),
    "positional_inplace": lambda tensor: F.threshold(tensor, 2, 1, True),
    "foreach": lambda tensor: torch._foreach_sub_([tensor.clone(), tensor], 1),
    "out": lambda tensor: torch.sub(tensor.clone(), 1, out=tensor),
}


def before_a_trim(write, values, lengths, weight):
    hidden = F.linear(values, weight)
    write(values)
    return hidden[:5]


def after_a_size_is_read(write, values, lengths, weight):
    cut, total = lengths.clone(), lengths.sum()
    real = values[: total.item()]
    write(total)
    return torch.stack([real[:length].sum(0) + real.sum(0) for length in cut.tolist()])


def between_reads_of_sizes(write, values, lengths, weight):
    first = lengths[0].item()
    write(lengths)
    return values[:first].sum(0), values[: lengths[1].item()].sum(0)


def between_unrolled_rows(write, values, lengths, weight):
    first = values[0].exp()
    write(values)
    return torch.stack([first, values[1].exp(), values[2].exp()])


def on_a_padded_tensor(write, values, lengths, weight):
    grid = pad_sequence(values.split(lengths.tolist()), batch_first=True)
    write(grid)
    return grid.sum(1)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    ("place", "name"),
    [
        (before_a_trim, "unpad"),
        (after_a_size_is_read, "unpad"),
        (between_reads_of_sizes, "scalars"),
        (between_unrolled_rows, "reroll"),
        (on_a_padded_tensor, "padding"),
    ],
)
def test_work_stays_on_its_side_of_a_write(place, name, write):
    args = (WRITES[write], *ragged([2, 3, 5])[:2], torch.randn(2, 4))
    compiled = torch.compile(place, backend="jagfuse")
    assert_same(observe(compiled, args, grad=False)[0], observe(place, args, grad=False)[0])
    assert (name in {each.pass_name for each in jagfuse.explain(compiled, *args).rewrites}) == (write == "nothing")


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.falls_back
def test_a_write_happens_once_when_the_call_runs_again_as_written(write):
    def function(values, offsets, steps):
        WRITES[write](steps)
        for i in range(len(offsets) - 1):
            values[offsets[i] : offsets[i] + 2] *= 2
        return values + 1

    args = torch.randn(6, 2), torch.tensor([0, 1, 4, 6]), torch.full((2,), 9.0)
    assert_left(function, args, "ran as written on this input", options={"verify": True})


def test_a_loop_that_writes_through_data_is_a_write():
    def function(values, weight):
        hidden, alias = F.linear(values, weight), values.data
        for i in range(len(values)):
            alias[i] -= 1
        return hidden[:5]

    assert_batched(function, (torch.randn(9, 4), torch.randn(2, 4)), grad=False)


@pytest.mark.parametrize("name", ["linear", "gelu", "sin"])
def test_an_operator_is_not_known_by_its_name_alone(name):
    LIBRARY.define(f"{name}(Tensor rows) -> Tensor")
    LIBRARY.impl(name, lambda rows: rows.flip(0), "CPU")
    LIBRARY.impl(name, torch.empty_like, "Meta")
    reverse, weight = getattr(torch.ops.effects, name), torch.randn(2, 4)

    def function(values):
        return F.linear(reverse(values), weight)[:3]

    values = torch.randn(8, 4)
    assert_same(torch.compile(function, backend="jagfuse")(values), function(values))


@pytest.mark.parametrize("join", [torch.stack, torch.cat, torch.concat, torch.concatenate])
def test_axis_means_dim(join):
    def function(x):
        return join([x[0].exp(), x[1].exp(), x[2].exp()], axis=1), torch.stack([r.exp() for r in x.unbind(axis=1)])

    x = torch.randn(3, 3, 3)
    compiled = torch.compile(function, backend="jagfuse", options={"lift": False})
    assert_same(compiled(x), function(x))
    assert jagfuse.explain(compiled, x).rewrites
