"""A list argument is packed into one tensor only where nothing can tell its items from the copy."""

import pytest
import torch
from capture_support import cases, is_batched

import jagfuse

BATCHED, batched = cases()
LEFT, left = cases()


def leaves():
    return ([torch.randn(n, 3, requires_grad=True) for n in (2, 0, 4, 1)],)


@batched
def takes_every_item(items):
    return torch.stack([x.sum(0) for x in reversed(items)]) * items[0].shape[1]


@batched
def skips_short_items(items):
    return torch.stack([x.sum(0) for x in items if len(x) > 1])


@batched
def works_before_it_skips(items):
    total = 0
    for x in items:
        square = x.square().sum()
        if len(x) < 2:
            continue
        total = total + square
    return total


@batched
def chooses_a_constant_for_empty_items(items):
    return torch.stack([x.mean(0) if len(x) else torch.zeros(3) for x in items])


@batched
def writes_some_items(items):
    out = torch.zeros(len(items), 4, 3)
    for i, x in enumerate(items):
        if len(x) > 0:  # noqa: SIM102
            if len(x) < 4:
                out[i, : len(x)] = x
    return out


@batched
def skips_in_one_loop_only(items):
    return torch.stack([x.sum() for x in items if len(x) > 1]).sum() + torch.cat(items).sum()


@batched
def asks_what_all_items_share(items):
    return torch.stack([x.sum(0) for x in items if x.requires_grad])


@left
def takes_the_first_item(items):
    return torch.stack([x.detach().sum() for x in items]) * items[0].sum()


@left
def takes_all_but_the_first(items):
    return torch.stack([x.sum(0) for x in items[1:]])


@left
def filters_in_a_second_loop(items):
    sums = [x.sum() for x in items]
    return torch.stack([each for each in sums if each != 0])


@left
def asks_for_leaves(items):
    return torch.stack([x.sum() * (2 if x.is_leaf else 3) for x in items])


@left
def asks_for_gradients(items):
    return torch.stack([x.sum() * (2 if getattr(x, "grad") is None else 3) for x in items])  # noqa: B009


@left
def asks_for_offsets(items):
    return torch.tensor([x.storage_offset() + len(x) for x in items])


@left
def returns_some_items(items):
    return [x for x in items if len(x)]


@left
def zips_with_something_shorter(items):
    return torch.stack([x.sum() * scale for x, scale in zip(items, torch.ones(2))])


@left
def returns_a_copy_of_the_list(items):
    return list(items), torch.stack([x.sum() for x in items])


@pytest.mark.parametrize("function", BATCHED + LEFT)
def test_gradients_are_eagers_and_so_are_the_absent_ones(function):
    assert is_batched(function, leaves) == (function in BATCHED)


def test_only_some_items_require_gradients():
    def make():
        return ([x.detach() if len(x) == 4 else x for x in leaves()[0]],)

    assert is_batched(skips_short_items, make)
    assert not is_batched(asks_what_all_items_share, make)
    assert not is_batched(lambda items: [x * 2 for x in items], make)


def test_items_keep_their_history_when_the_function_turns_gradients_on():
    def function(items):
        with torch.enable_grad():
            return torch.stack([x.sum(0) for x in items]).sum()

    assert is_batched(function, leaves)
    (items,) = leaves()
    with torch.no_grad():
        total = torch.compile(function, backend="jagfuse")(items)
    total.backward()
    assert items[0].grad.eq(1).all()


def plain():
    return [torch.randn(n, 3) for n in (2, 3, 1)]


def test_an_item_may_be_another_argument():
    def make():
        return (items := plain()), items[1]

    assert not is_batched(lambda items, one: torch.stack([x.sum() for x in items if x is not one]), make)
    assert not is_batched(lambda items, one: torch.stack([x.sum() for x in items if x not in {one}]), make)


@pytest.mark.falls_back
def test_a_written_argument_is_checked_against_the_items():
    def function(out, items):
        out += 1
        return torch.stack([x.sum(0) for x in items])

    def views():
        return (base := torch.randn(6, 3)), list(base.split([1, 2, 3]))

    assert is_batched(function, lambda: (torch.randn(6, 3), plain()))
    compiled = torch.compile(function, backend="jagfuse")
    base, items = views()
    torch.testing.assert_close(compiled(base, items), torch.stack([x.sum(0) for x in items]))


def test_a_list_that_is_changed_by_another_name():
    def function(items, same):
        same.append(torch.ones(5, 3))
        return torch.stack([x.sum(0) for x in items])

    is_batched(function, lambda: (plain(),) * 2)


def test_a_write_to_an_item_that_needs_no_copy_to_be_contiguous():
    def function(items):
        return torch.stack([x.contiguous().add_(1).sum() for x in items])

    assert not is_batched(function, lambda: ([torch.randn(3, n) for n in (2, 4, 3)],))


def test_items_that_are_not_contiguous():
    def make():
        return ([torch.randn(3, n).T for n in (2, 4, 3)],)

    assert is_batched(lambda items: torch.stack([x.sum(0) for x in items]), make)
    assert not is_batched(lambda items: torch.tensor([x.stride(0) * len(x) for x in items]), make)
    with pytest.raises(RuntimeError, match="view"):
        torch.compile(lambda items: torch.cat([x.view(-1) for x in items]), backend="jagfuse")(*make())


def test_an_attribute_of_an_item():
    def make():
        items = plain()
        items[1].is_frozen = True
        return (items,)

    assert not is_batched(lambda items: torch.stack([x.sum() for x in items if not hasattr(x, "is_frozen")]), make)


@pytest.mark.falls_back
def test_a_result_of_frozen_items_alone_requires_no_gradient():
    def make():
        return ([torch.randn(1, 3, requires_grad=True), torch.randn(5, 3)],)

    assert not is_batched(lambda items: torch.stack([x.mean(0) for x in items if len(x) > 1]), make)


def test_max_after_a_loop_that_is_left_passes_over_a_later_nan():
    def function(items):
        sums = []
        for x in items:
            sums.append(x.sum())
        return max(sums)

    items = [torch.ones(2, requires_grad=True), torch.full((3,), torch.nan, requires_grad=True)]
    compiled = torch.compile(function, backend="jagfuse")
    assert compiled(items) == 2 and jagfuse.explain(compiled, items).declined
