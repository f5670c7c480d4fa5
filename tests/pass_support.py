"""What the tests of the passes share: a comparison with eager that hides nothing, and that names who rewrote."""

import torch
from support import TOLERANCES
from torch.utils._pytree import tree_leaves, tree_map_only

import jagfuse
from jagfuse.capture import records


def learning(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _tensors(values):
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return [each.values() if each.is_nested else each for each in tensors]


def _layout(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1] if tensor.numel() else []
    return sorted(range(len(strides)), key=strides.__getitem__)


def outcome(function, make):
    """What a caller sees of `function(*make())`. A gradient that eager leaves None is None here."""
    torch.manual_seed(0)
    args = make()
    result = function(*args)
    results, given = _tensors(result), [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
    leaves, learned = [each for each in given if each.requires_grad], [each for each in results if each.grad_fn]
    seeds = [torch.linspace(-1, 2, each.numel()).view(each.shape).to(each.dtype) for each in learned]
    gradients = torch.autograd.grad(learned, leaves, seeds, allow_unused=True) if learned and leaves else ()
    return {
        "result": tree_map_only(torch.Tensor, lambda each: each.values() if each.is_nested else each, result),
        "layouts": [_layout(each) for each in results if each.layout == torch.strided],
        "flags": [(each.requires_grad, each.is_inference()) for each in results],
        "arguments": _tensors(args),
        "gradients": [each.to_dense() if each is not None and each.is_sparse else each for each in gradients],
    }


def compiled_outcome(function, make, **settings):
    """With the passes that rewrote `function`, and the reasons for which the call ran again as written."""
    torch._dynamo.reset()
    with records.retries() as retries, records.watching() as journals:
        found = outcome(torch.compile(function, backend="jagfuse", **settings), make)
    return found, {finding.pass_name for journal in journals for finding in journal.rewrites}, retries


def assert_close(found, expected, dtype=torch.float32):
    torch.testing.assert_close(found, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype], equal_nan=True)


def assert_as_eager(function, make, name, rewrites, dtype=torch.float32, **settings):
    """`function` equals eager without running again as written, and the pass `name` rewrote it, or else did not."""
    found, passes, retries = compiled_outcome(function, make, **settings)
    assert_close(found, outcome(function, make), dtype)
    assert not retries
    assert (name in passes) == rewrites, jagfuse.explain(
        torch.compile(function, backend="jagfuse", **settings), *make()
    )
