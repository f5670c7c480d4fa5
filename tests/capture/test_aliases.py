"""What a loop keeps is a copy, so it is batched only if nothing can tell that eager's shares memory."""

import pytest
import torch
from capture_support import cases, is_batched

BATCHED, batched = cases()
LEFT, left = cases()
OFFSETS = [0, 2, 5, 6]


def arguments(offsets=OFFSETS):
    return torch.arange(-6.0, 6).view(6, 2), torch.tensor(offsets)


@batched
def two_lists_that_are_only_read(x, o):
    first, second = [], []
    for row in x:
        first.append(total := row * 2)
        second.append(total)
    return torch.stack(first) + torch.stack(second)


@batched
def one_list_that_is_changed(x, o):
    out = [row * 2 for row in x]
    for each in out:
        each += 1
    return out


@batched
def a_shared_tensor_that_is_stacked(x, o):
    zero = torch.zeros(2)
    return torch.stack([row * 2 if row[0] > 0 else zero for row in x])


@batched
def rows_of_a_result(x, o):
    y = x * 2
    return [y[i, :1] for i in range(len(y))]


@batched
def slices_of_a_result(x, o):
    y = x * 2
    return [y[o[i] : o[i + 1]] for i in range(len(o) - 1)]


@batched
def an_accumulator_that_is_changed_afterwards(x, o):
    total = torch.zeros(2)
    for row in x:
        if row[0] > 0:
            total = total + row
    total /= 2
    return total


@left
def two_lists_that_are_returned(x, o):
    first, second = [], []
    for row in x:
        first.append(total := row * 2)
        second.append(total)
    return first, second


@left
def twice_in_one_list(x, o):
    out = []
    for row in x:
        out += [total := row * 2, total]
    return out


@left
def twice_in_one_tuple(x, o):
    pairs = [(total := row * 2, total) for row in x]
    for first, _ in pairs:
        first += 1
    return torch.stack([second for _, second in pairs])


@left
def a_shared_tensor_that_is_changed(x, o):
    zero = torch.zeros(2)
    out = [row * 2 if row[0] > 0 else zero for row in x]
    for each in out:
        each += 1
    return torch.stack(out)


@left
def a_shared_tensor_in_an_inner_loop(x, o):
    out = []
    for row in x:
        total = row.sum()
        out.extend(total for each in row if each < 100)
    return out


@left
def an_arm_that_gives_a_view(x, o):
    return [row if row[0] > 0 else row * 2 for row in x]


@left
def a_change_after_the_append(x, o):
    out = []
    for row in x:
        total = row * 2
        if row[0] > 0:
            out.append(total)
        total += 1
    return torch.stack(out)


@left
def an_accumulator_that_no_row_replaces(x, o):
    total = x[0]
    for row in x:
        if row[0] > 100:
            total = total + row
    total += 1
    return total * 1


@left
def the_last_item_by_two_names(x, o):
    out = []
    for row in x:
        out.append(total := row * 2)
    total += 1
    return torch.stack(out)


@left
def an_argument_before_the_rows(x, o):
    return [x[0], *(row * 2 for row in x)]


@left
def sliding_windows(x, o):
    y = x * 2
    return [y[i : i + 2] for i in range(len(y))]


@left
def a_number_that_becomes_one_tensor(x, o):
    end, ends = 0, []
    for n in o:
        end += n
        ends.append(end)
    return torch.stack(ends)


@left
def a_cursor_with_a_second_name(x, o):
    end, out = 0, []
    for n in o.diff():
        start = end
        end += n
        out.append(x[start:end].sum(0))
    return torch.stack(out)


@left
def one_list_many_times(x, o):
    inner = [1]
    out = [inner for row in x if row[0] < 100]
    out[0].append(2)
    return out


@batched
def one_list_by_two_names(x, o):
    out = [row * 2 for row in x]
    return out, out


@batched
def lists_of_numbers(x, o):
    return [[k * 2 for k in row] for row in x.tolist()]


@left
def a_list_and_a_copy_of_it(x, o):
    out = [row * 2 for row in x]
    return out, list(out)


@left
def a_list_and_one_of_its_items(x, o):
    out = [row * 2 for row in x]
    return out, out[0]


@left
def a_change_to_each_record(x, o):
    records = [{"sum": row.sum()} for row in x]
    for record in records:
        record["sum"] = record["sum"] * 2
    return torch.stack([record["sum"] for record in records])


@left
def a_change_to_each_inner_list(x, o):
    lists = [row.tolist() for row in x]
    for numbers in lists:
        numbers.append(1.0)
    return lists


@left
def a_list_that_grows_under_its_loop(x, o):
    work = o.tolist()
    for k in work:
        if k > 4:
            work.append(k - 1)
    return torch.tensor(work)


@left
def a_list_that_grows_under_an_iterator(x, o):
    sums = [row.sum() for row in x]
    numbered = enumerate(sums)
    sums.append(x.sum())
    return torch.stack([each * k for k, each in numbered])


@left
def rows_of_a_tensor_that_is_then_transposed(x, o):
    square = x[:2] * 1
    rows = square.unbind()
    square.t_()
    return torch.stack([row * 2 for row in rows])


@pytest.mark.parametrize("function", BATCHED + LEFT)
@pytest.mark.falls_back
def test_aliases_are_eagers(function):
    assert is_batched(function, arguments) == (function in BATCHED)


@pytest.mark.falls_back
def test_slices_that_overlap_stay_views():
    assert not is_batched(slices_of_a_result, lambda: arguments([0, 5, 2, 6]))


def learning():
    return torch.randn(6, 2, requires_grad=True), torch.tensor([2, 0, 3, 1])


RETURNED, returned = cases()


@returned
def stacked_items(x, n):
    return [row.sum(0) for row in x.split(n.tolist())]


@returned
def scalars(x, n):
    return tuple(row.sum() for row in x.split(n.tolist()))


@returned
def pieces_along_a_later_dimension(x, n):
    return [{"items": row.T * 2, "count": len(row)} for row in x.split(n.tolist())]


@returned
def constants_among_the_items(x, n):
    return [(row.mean(0) if len(row) else torch.zeros(2)) + 1 for row in x.split(n.tolist())]


@returned
def constants_among_the_kept_items(x, n):
    return [row.sum(0) if len(row) > 2 else row.detach().sum(0) for row in x.split(n.tolist()) if len(row)]


@returned
def constants_that_a_second_loop_passes_on(x, n):
    means = [row.mean(0) if len(row) else torch.zeros(2) for row in x.split(n.tolist())]
    return [mean * 2 for mean in means]


@returned
def constants_that_a_weight_multiplies(x, n):
    return [(row.mean(0) if len(row) else torch.zeros(2)) * x[0] for row in x.split(n.tolist())]


@pytest.mark.parametrize("function", RETURNED)
def test_each_returned_item_has_its_own_memory_and_history(function):
    assert is_batched(function, learning)
    for item in torch.utils._pytree.tree_leaves(torch.compile(function, backend="jagfuse")(*learning())):
        assert not isinstance(item, torch.Tensor) or item.untyped_storage().nbytes() == item.nbytes


@pytest.mark.falls_back
def test_a_result_of_constants_alone_requires_no_gradient():
    def function(x, n):
        return torch.stack([row.mean(0) if len(row) > 2 else torch.zeros(2) for row in x.split(n.tolist())])

    assert is_batched(function, learning)
    assert not is_batched(function, lambda: (learning()[0], torch.tensor([2, 2, 1, 1])))


def test_a_returned_split_is_views_of_the_argument():
    def function(x, n):
        rows = x.split(n.tolist())
        return rows, torch.stack([row.sum(0) for row in rows])

    assert is_batched(function, learning)


@pytest.mark.parametrize("statement", ["row[:1] = 0", "row *= 2", "y[i] = row * 2"])
@pytest.mark.falls_back
def test_a_change_to_an_iterated_row_raises_with_gradients_as_in_eager(statement):
    source = f"def function(x):\n y = x * 1\n for i, row in enumerate(y):\n  {statement}\n return y"
    exec(source, namespace := {})
    assert is_batched(namespace["function"], lambda: (torch.randn(4, 2),))
    with pytest.raises(RuntimeError, match="inplace"):
        torch.compile(namespace["function"], backend="jagfuse")(torch.randn(4, 2, requires_grad=True))
