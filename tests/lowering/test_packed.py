"""A padded batch on generated kernels: its attention is tiles, and nothing that it allocates follows the padding."""

import pytest
import torch
import torch.nn.functional as F
from masked_support import masked_mean
from support import assert_same, observe, only_our_kernels

from jagfuse.kernels import watch

pytestmark = pytest.mark.slow


def model(x, mask, weight):
    for _ in range(2):
        q, k, v = F.linear(x, weight).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind(0)
        x = x + F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
    return x[:, 0]


def batch(lengths, width, device):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).to(device)
    return torch.randn(*mask.shape, 32, device=device), mask, torch.randn(96, 32, device=device) / 6


def test_attention_runs_as_tiles(target, device):
    compiled = torch.compile(model, backend="jagfuse", options={"target": target})
    with only_our_kernels(), watch.launches() as kernels:
        for args in (batch([3, 0, 20, 9], 20, device), batch([20, 20, 1, 2], 20, device)):
            assert_same(observe(compiled, args), observe(model, args))
    assert any({"cpp": "jf::multiply", "triton": "tl.dot"}[target] in kernel.source for kernel in kernels)


def test_what_is_saved_for_backward_does_not_follow_the_padding():
    def pooled(x, mask, weight):
        return masked_mean(F.gelu(F.linear(x, weight)), mask)

    def saved_floats(width):
        x, mask, weight = batch([3, 0, 20, 9], width, "cpu")
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            assert_same(compiled(x, mask, weight.requires_grad_()), pooled(x, mask, weight.detach()))
        return sum(each.numel() for each in saved if each.is_floating_point())

    compiled = torch.compile(pooled, backend="jagfuse", dynamic=True)
    assert 0 < saved_floats(200) == saved_floats(21)
