"""A mask by equality is a group-by: no row looks at every label."""

import pytest
import torch
import torch.nn.functional as F
from capture_support import cases
from support import assert_batched
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jagfuse.ir.groups import group
from jagfuse.kernels import watch
from jagfuse.lowering import inductor
from jagfuse.lowering.fusing.library import launch_library_kernels

GROUPS, ITEMS = 40, 90
LOOPS, loop = cases()


@loop
def read(x, labels, w):
    return torch.stack([x[labels == k].sum(0) for k in range(len(w))])


@loop
def turned_round(x, labels, w):
    return torch.cat([x[torch.eq(k, labels)] @ w[k] for k in torch.arange(len(w))])


@loop
def written(x, labels, w):
    out = torch.zeros_like(x)
    for k in range(len(w)):
        out[labels == k] = x[labels == k] @ w[k]
    return out


@loop
def filled(x, labels, w):
    out = x[:, 0].clone()
    for k in range(len(w)):
        mask = labels == k
        if not mask.any():
            continue
        out[mask] = x[mask].mean() / mask.sum()
    return out


@loop
def over_unique(x, labels, w):
    return torch.stack([x[labels == k].amax(0) for k in labels.unique()])


@loop
def over_a_list(x, labels, w):
    return torch.stack([x[labels == k].mean(0) for k in labels.unique().tolist()])


@loop
def routed(x, labels, w):
    out, chosen = torch.zeros_like(x), torch.stack([labels, labels.flip(0)], 1)
    for k in range(len(w)):
        token, slot = torch.where(chosen == k)
        out.index_add_(0, token, F.silu(x[token] @ w[k]) * x[token, slot, None])
    return out


@loop
def selected(x, labels, w):
    return torch.stack([torch.where((labels == k)[:, None], x, 0).sum(0) for k in torch.arange(len(w))])


@loop
def narrowed(x, labels, w):
    return torch.stack([x[(x[:, 0] > 0) & (labels == k)].sum(0) + (labels == k).float().sum() for k in range(len(w))])


@loop
def by_floats(x, labels, w):
    odd = torch.where(labels == 1, -0.0, torch.where(labels == 2, torch.nan, labels / 2))
    return torch.stack([x[odd == key].sum(0) for key in odd[: len(w)]])


@loop
def by_bytes(x, labels, w):
    return torch.cat([(labels.to(torch.uint8) == k + 240).nonzero() for k in range(len(w))])


class Largest(TorchDispatchMode):
    elements, has_grouped = 0, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.has_grouped |= op is torch.ops.jagfuse.group.default
        masks = [each for each in tree_leaves(result) if getattr(each, "dtype", None) == torch.bool]
        self.elements = max([self.elements, *map(torch.numel, masks)])
        return result


def arguments(items=ITEMS):
    return torch.randn(items, 3), torch.randint(-2, GROUPS + 2, (items,)), torch.randn(GROUPS, 3, 3)


@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
def test_a_mask_by_equality_costs_as_much_as_its_items(function, monkeypatch):
    largest, as_plain = Largest(), inductor.as_plain_function

    def watched(module, *args, **settings):
        def run(*inputs, function=as_plain(module)):  # noqa: B008
            with largest:
                return function(*inputs)

        return run

    monkeypatch.setattr(inductor, "compile_fx", watched)
    assert_batched(function, arguments())
    assert largest.has_grouped and largest.elements <= 6 * ITEMS


def test_a_mask_that_is_changed_or_used_whole_stays_a_mask():
    def changed(x, labels, w):
        sums = []
        for k in range(len(w)):
            mask = labels == k
            mask[0] = True
            sums.append(x[mask].sum(0) + x[labels != k].sum(0) + ((labels == k) * x[:, 0]).sum())
        return torch.stack(sums)

    assert_batched(changed, arguments())


def _with_library_kernels(function, *args):
    module = make_fx(lambda *given: function(*given), tracing_mode="symbolic")(*args)
    launch_library_kernels(module.graph, ())
    module.recompile()
    return module(*args)


@pytest.mark.parametrize("scale", [1, 2**59], ids=["close", "apart"])
@pytest.mark.parametrize("items", [0, 50])
@pytest.mark.parametrize("has_flags", [False, True])
def test_the_groups_are_those_of_the_masks(scale, items, has_flags):
    labels, keys = torch.randint(-6, 6, (items, 2))[:, 0] * scale, torch.tensor([3, -4, 3, 0, 9]) * scale
    if scale > 1:
        keys[-1] = labels[:4] = torch.iinfo(torch.int64).max
    kept = torch.rand(items) < 0.7 if has_flags else None
    with watch.launches() as kernels:
        by_the_kernel = _with_library_kernels(group, labels, keys, kept)
    assert [kernel.name for kernel in kernels] == ["group"]
    for order, starts, counts in (group(labels, keys, kept), by_the_kernel):
        for key, start, count in zip(keys, starts, counts, strict=True):
            mask = (labels == key) & kept if has_flags else labels == key
            assert order[start : start + count].tolist() == mask.nonzero()[:, 0].tolist()
