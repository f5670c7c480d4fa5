"""What lies between a lookup's forward and its backward, for grouped and sharded tables alike."""

import pytest
import torch
from support import assert_same
from table_support import QuickBackend, one_rank
from torch import nn

from jagfuse.distributed import shard
from jagfuse.inference import quantize


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bags = nn.ModuleList(nn.EmbeddingBag(9, 4, mode=mode) for mode in ("sum", "mean", "max"))

    def forward(self, ids, offsets, factors, pairs, triples):
        sums, means, maxima = self.bags
        return torch.cat([sums(ids, offsets, factors), means(ids, offsets), means(pairs), maxima(triples)], 1)


def inputs(device="cpu"):
    ids, offsets, factors = torch.tensor([1, 7, 7, 2, 5]), torch.tensor([0, 2]), torch.linspace(1, 2, 5)
    pairs, triples = torch.tensor([[3, 4], [8, 3]]), torch.tensor([[6, 1, 2], [5, 8, 4]])
    ids, offsets, factors, pairs, triples = (each.to(device) for each in (ids, offsets, factors, pairs, triples))
    return [ids, offsets, factors.requires_grad_(), pairs, triples]


def gradients(result, model, args):
    found = torch.autograd.grad(result.sin().sum(), [*model.parameters(), args[2]])
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]


@pytest.fixture(params=["grouped", "sharded"])
def lookup(request):
    """A model, and the call that runs its lookups as jagfuse's."""
    if request.param == "grouped":
        model = Bags()
        yield model, torch.compile(model, backend=QuickBackend(), fullgraph=True)
    else:
        with one_rank():
            model = shard(Bags())
            yield model, model


@pytest.fixture
def expected():
    model, args = Bags(), inputs()
    result = model(*args)
    return result.detach(), gradients(result, model, args)


def test_backward_uses_what_forward_read_though_numpy_has_refilled_it(lookup, expected):
    model, call = lookup
    for refilled in range(5):
        args = inputs()
        result = call(*args)
        args[refilled].detach().numpy()[:] = 0
        assert_same(gradients(result, model, args), expected[1])


def test_each_target_uses_what_forward_read(target, device, expected):
    model, args = Bags().to(device), inputs(device)
    result = torch.compile(model, backend=QuickBackend(target), fullgraph=True)(*args)
    for each in args:
        each.data.zero_()
    assert_same([each.cpu() for each in gradients(result, model, args)], expected[1])


def test_a_write_that_autograd_sees_still_raises(lookup):
    args = inputs()
    result = lookup[1](*args)
    args[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_double_backward_raises_though_the_incoming_gradient_is_constant(lookup):
    (model, call), args = lookup, inputs()
    table = model.bags[0].weight
    for first, second in ((args[2], table), (table, args[2])):
        (gradient,) = torch.autograd.grad(call(*args).sum(), first, create_graph=True)
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(gradient.square().sum(), second, allow_unused=True)


def test_create_graph_alone_gives_the_usual_gradients(lookup, expected):
    args = inputs()
    (gradient,) = torch.autograd.grad(lookup[1](*args).sin().sum(), args[2], create_graph=True)
    assert_same(gradient.detach(), expected[1][-1])


def negated(tensor):
    return torch._neg_view(-tensor.detach()).requires_grad_(tensor.requires_grad)


def test_lazily_negated_inputs_and_gradients_keep_their_sign(lookup, expected):
    model, call = lookup
    call(*inputs())
    args = [negated(each) for each in inputs()]
    result = call(*args)
    result.register_hook(negated)
    assert_same((result.detach(), gradients(result, model, args)), expected)


def test_lazily_negated_tables_keep_their_sign(expected):
    model, args = Bags(), inputs()
    for bag in model.bags:
        bag.weight = nn.Parameter(negated(bag.weight))
    result = torch.compile(model, backend=QuickBackend(), fullgraph=True)(*args)
    assert_same((result.detach(), gradients(result, model, args)), expected)


def test_an_uncompiled_quantized_bag_honours_lazily_negated_weights():
    served, args = quantize(Bags()), inputs()
    assert_same(served(*map(negated, args)), served(*args))
