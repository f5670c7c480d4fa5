"""What the items of rows can be: objects, lists of lists, tensors ragged in several dimensions, NumPy's scalars."""

import collections
import dataclasses

import numpy
import pytest
import torch
from capture_support import cases, is_batched
from support import assert_batched, assert_left, assert_same, ragged
from torch.nn.utils.rnn import pad_sequence

import jagfuse

pytestmark = pytest.mark.slow

Pair = collections.namedtuple("Pair", "total count")


@dataclasses.dataclass(frozen=True)
class Frozen:
    total: torch.Tensor
    name: str = "row"


class Boxes:
    def __init__(self, corners, mode="xy"):
        self.corners, self.mode, self.count = corners, mode, len(corners)

    def area(self):
        return self.corners.prod(1) if self.mode == "xy" else self.corners.sum(1)


def rows_of(values, lengths):
    return values.split(lengths.tolist())


def split_arguments():
    values, lengths, _ = ragged([3, 1, 4, 2])
    return values.requires_grad_(), lengths


@pytest.mark.parametrize(
    "make",
    [
        lambda row: Pair(row.sum(0), len(row)),
        lambda row: Frozen(row * 2),
        lambda row: Boxes(row + 1),
        lambda row: row.max(0),
    ],
    ids=["named tuple", "frozen dataclass", "plain object", "a result of torch"],
)
def test_objects_are_returned(make):
    def function(values, lengths):
        return [make(row) for row in rows_of(values, lengths)]

    def described(item):
        fields = dict(enumerate(item)) if isinstance(item, tuple) else vars(item)
        return {key: [*value.encode()] if isinstance(value, str) else value for key, value in fields.items()}

    args = split_arguments()
    found, expected = torch.compile(function, backend="jagfuse")(*args), function(*args)
    assert [*map(type, found)] == [*map(type, expected)]
    assert_same([*map(described, found)], [*map(described, expected)])
    assert not jagfuse.explain(function, *args).declined


def boxes(sizes=(3, 1, 4), mode="xy"):
    return ([Boxes(torch.randn(size, 2, requires_grad=True), mode) for size in sizes],)


def test_a_list_of_objects_is_packed_and_a_changed_setting_is_seen():
    def function(items):
        return torch.stack([item.area().sum() / item.count for item in items])

    compiled = torch.compile(function, backend="jagfuse")
    for mode in ("xy", "wh"):
        args = boxes(mode=mode)
        assert_same(compiled(*args), function(*args))
        assert bool(jagfuse.explain(compiled, *args).rewrites) == (mode == "xy")


def test_an_object_that_the_loop_changes_is_the_callers():
    def function(items):
        for item in items:
            item.corners = item.corners * 2

    (items,) = boxes()
    before = [item.corners for item in items]
    torch.compile(function, backend="jagfuse")(items)
    assert_same([item.corners for item in items], [each * 2 for each in before])


BATCHED, batched = cases()
LEFT, left = cases()


@batched
def objects_in_a_second_loop(values, lengths):
    found = [Boxes(row * 2) for row in rows_of(values, lengths)]
    return torch.cat([each.area() * each.count for each in found])


@left
def an_object_is_changed_later(values, lengths):
    found = [Boxes(row * 2) for row in rows_of(values, lengths)]
    for each in found:
        each.corners = each.corners + 1
    return torch.cat([each.corners for each in found])


@left
def objects_are_compared(values, lengths):
    found = [Boxes(row * 2) for row in rows_of(values, lengths)]
    return [left is right for left, right in zip(found, found)]


@batched
def ragged_results_of_some_rows(values, lengths):
    return [row * 2 for row in rows_of(values, lengths) if len(row) > 1]


@batched
def ragged_results_of_an_inner_loop(values, lengths):
    return torch.cat([row * scale for row in rows_of(values, lengths) for scale in row[:, 0]])


@batched
def slots_are_filled(values, lengths):
    out = [None] * len(lengths)
    for i, row in enumerate(rows_of(values, lengths)):
        if len(row) > 2:
            out[i] = row * 2
        else:
            out[i] = row + 1
    return out


@batched
def slots_are_filled_in_an_inner_loop(values, lengths):
    out = []
    for row in rows_of(values, lengths):
        own = [None] * len(row)
        for j in range(len(row)):
            own[j] = row[j] * j
        out.append(torch.stack(own).sum(0))
    return torch.stack(out)


@left
def some_slots_are_filled(values, lengths):
    out = [values[0]] * len(lengths)
    for i, row in enumerate(rows_of(values, lengths)):
        if len(row) > 2:
            out[i] = row.sum(0)
    return torch.stack(out)


@left
def slots_are_read(values, lengths):
    out = [values[0]] * len(lengths)
    for i, row in enumerate(rows_of(values, lengths)):
        out[i] = row.sum(0) + out[0]
    return torch.stack(out)


@batched
def pairs_are_unzipped(values, lengths):
    sums, doubles, ones = zip(*[(row.sum(0), row * 2, 1) for row in rows_of(values, lengths)])
    return torch.stack(sums), torch.cat(doubles), len(ones)


@batched
def a_numpy_scalar_gives_its_item(values, lengths):
    return [(values[: n.item()].sum(0), n.item()) for n in lengths.numpy()]


@batched
def an_array_is_written(values, lengths):
    out = numpy.zeros((len(lengths), 5), dtype=numpy.float32)
    for i, row in enumerate(rows_of(values, lengths)):
        out[i, : len(row)] = row[:, 0].tolist()
        out[i, -1] = len(row)
    return torch.from_numpy(out)


@batched
def shapes(values, lengths):
    return [shape.numel() for shape in [row.shape for row in rows_of(values, lengths)]]


@batched
def square_results(values, lengths):
    return [row @ row.T for row in rows_of(values, lengths) if len(row) > 1]


@batched
def square_results_in_a_second_loop(values, lengths):
    grams = [(row @ row[1:].T)[None] for row in rows_of(values, lengths)]
    return torch.cat([gram.sum(2)[0] for gram in grams])


@batched
def a_cursor_of_numpy_lengths(values, lengths):
    at, out = 0, []
    for n in lengths.cpu().numpy():
        out.append(values[at : at + n].sum(0) / n if n > 1 else values[at] * min(n, 2))
        at += n
    return torch.stack(out)


@batched
def numpy_lengths_by_index(values, lengths):
    sizes = lengths.numpy()
    return [(values[: sizes[i]].sum(0), int(sizes[i])) for i in range(len(sizes))]


@batched
def numpy_pairs_of_32_bits(values, lengths):
    bounds = torch.stack([lengths - 1, lengths + 2], 1).int().numpy()
    return torch.stack([values[low:high].sum(0) for low, high in bounds])


@left
def a_numpy_quotient_makes_doubles(values, lengths):
    return torch.stack([torch.tensor(n / 2) for n in lengths.numpy()])


@left
def a_numpy_truth_is_added(values, lengths):
    return torch.stack([values[0] * int((n > 1) + (n > 2)) for n in lengths.numpy()])


@left
def a_numpy_scalar_is_asked_for_its_type(values, lengths):
    return torch.stack([values[0] * (2 if isinstance(n, int) else 3) for n in lengths.numpy()])


@batched
def pads_a_few_on_the_left(values, lengths):
    rows = rows_of(values, lengths)
    return torch.cat([pad_sequence([row, row[1:]], padding_value=7, padding_side="left") for row in rows])


@pytest.mark.parametrize("function", [*BATCHED, *LEFT])
def test_as_in_eager(function):
    assert is_batched(function, split_arguments) == (function in BATCHED)


def test_numpy_scalars_that_are_returned_keep_their_type():
    found = torch.compile(lambda sizes: [n + 1 for n in sizes], backend="jagfuse")(numpy.arange(20))
    assert [*map(type, found)] == [numpy.int64] * 20


def test_slots_are_filled_for_any_batch():
    assert_batched(slots_are_filled, ragged([3, 1, 4])[:2], ragged([2, 5])[:2], dynamic=True)


def test_samples_are_collated():
    def collate(samples):
        inputs, labels = zip(*samples)
        return pad_sequence(inputs, batch_first=True), torch.tensor(labels)

    assert_batched(collate, ([(torch.randn(1 + place % 3, 2), place) for place in range(4)],))


def pictures(count):
    return ([torch.randn(2, 1 + place % 3, 1 + place % 5) for place in range(count)],)


def test_pictures_of_any_size():
    def function(items):
        canvas = torch.zeros(len(items), 2, 3, 5)
        for place, item in zip(canvas, items):
            place[:, : item.shape[1], : item.shape[2]].copy_(item - item.mean())
        return canvas

    assert_batched(function, pictures(16), pictures(19), grad=False)
    assert_batched(lambda items: torch.stack([item.amax((1, 2)) for item in items]), pictures(16))


def test_the_levels_of_a_pyramid_are_not_rows():
    report = jagfuse.explain(lambda levels: [level.relu() for level in levels], *pictures(4))
    assert not report.rewrites and not report.declined


def test_lists_of_lists_of_lists():
    def to_tensor(rows):
        out = torch.zeros(len(rows), 4, 2)
        for i, row in enumerate(rows):
            out[i, : len(row)] = torch.tensor(row)
        return out

    def word_counts(documents):
        out = torch.zeros(len(documents), 3, 4, dtype=torch.long)
        for i, document in enumerate(documents):
            for j, sentence in enumerate(document):
                out[i, j, : len(sentence)] = torch.tensor(sentence)
        return out

    assert_batched(to_tensor, ([[[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]],), ([[[1.0, 2.0]]] * 3,))
    assert_batched(word_counts, ([[[1, 2], [3]], [], [[4, 5, 6]]],))


@pytest.mark.falls_back
def test_an_empty_list_of_lists_is_a_vector():
    def ranks(rows):
        return [torch.tensor(row).dim() for row in rows]

    assert torch.compile(ranks, backend="jagfuse")([[[1.0, 2.0]], [], [[3.0, 4.0]] * 2]) == [2, 1, 2]


def test_lists_of_any_number_of_tensors():
    def function(groups):
        return torch.stack([torch.stack([each.sum(0) for each in group]).amax(0) for group in groups])

    groups = [[torch.randn(1 + place, 2) for place in range(count)] for count in (2, 1, 3)]
    assert_batched(function, (groups,), grad=False)
    assert_left(function, (groups,), "", grad=True)


@pytest.mark.parametrize("nest", [torch.nested.as_nested_tensor, torch.nested.nested_tensor])
def test_results_are_nested(nest):
    def function(values, lengths):
        nested = nest([row[:2] * 2 for row in rows_of(values, lengths)], layout=torch.jagged)
        return nested, nested.values().sum(0)

    def seen(call):
        nested, total = call(*args)
        gradient = torch.autograd.grad(total.sum(), args[0]) if total.requires_grad else None
        return nested.values(), nested.offsets(), nested.to_padded_tensor(0.0), total, gradient

    args = split_arguments()
    assert_same(seen(torch.compile(function, backend="jagfuse")), seen(function))
    report = jagfuse.explain(function, *args)
    assert report.rewrites and not report.declined
