"""Ways to write a loop over rows. Each is lifted, serves a second batch size, and equals eager."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_batched, ragged
from torch import nn
from torch._dynamo.utils import counters

FORMS = []
form = lambda function: FORMS.append(function) or function  # noqa: E731


def arguments(sizes):
    values, lengths, offsets = ragged(sizes)
    return values, lengths, offsets, torch.randn(len(sizes), 6, 4)


def pool(values, offsets):
    return torch.stack([values[offsets[i] : offsets[i + 1]].sum(0) for i in range(len(offsets) - 1)])


@form
def helper_and_closure(values, lengths, offsets, padded):
    scale = values.mean()

    def scaled(row):
        return row * scale

    return pool(values, offsets) + torch.stack([scaled(row).sum(0) for row in padded])


@form
def slices_of_one_row(values, lengths, offsets, padded):
    out, results = torch.zeros_like(padded), []
    for i in range(len(padded)):
        row = padded[i : i + 1]
        out[i : i + 1] = row.softmax(-1)
        results.append(row.tanh().squeeze(0) + (row * values[:, None]).sum(0) + padded[i, :1].squeeze())
    return out, torch.stack(results)


@form
def slices_that_are_empty_at_one_end(values, lengths, offsets, padded):
    return torch.stack([padded[i - 1 : i].sum(0) - padded[i + 1 : i + 2].sum(0) for i in range(len(padded))])


@form
def first_item_stretched(values, lengths, offsets, padded):
    out = torch.zeros_like(padded)
    for i, row in enumerate(values.split(lengths.tolist())):
        if len(row):
            out[i, : len(row)] = row @ row[:1].expand(4, -1)
    return out


@form
def writes_that_never_meet(values, lengths, offsets, padded):
    rows = len(padded)
    out = torch.zeros(2 * rows, 2 * rows)
    for i in range(rows):
        out[i, i + rows] = padded[i, 0, 0]
        out[i + rows, i] = 1
    return out


@form
def inner_loop_writes_slices(values, lengths, offsets, padded):
    out = padded.clone()
    for i in range(len(out)):
        for j in range(lengths[i] // 2):
            out[i, 2 * j : 2 * j + 1] = j
    return out


@form
def generator_expressions(values, lengths, offsets, padded):
    rows = values.split(lengths.tolist())
    return (
        sum(row.sum(0).tanh() for row in rows),
        torch.stack(tuple(row.sum() for row in rows)),
        max(len(r) for r in rows),
    )


@form
def counted_while(values, lengths, offsets, padded):
    out, i = [], 0
    while i < len(lengths):
        out.append(padded[i, : lengths[i]].sum(0))
        i += 1
    return torch.stack(out), i


@form
def early_return_in_a_helper(values, lengths, offsets, padded):
    def summary(row):
        if row.shape[0] == 0:
            return torch.full((4,), -1.0)
        if len(row) > 3 and row[0, 0] > 0:
            return row[-1]
        return row.max(0).values

    return torch.stack([summary(row) for row in values.split(lengths.tolist())])


@form
def filtered_comprehension(values, lengths, offsets, padded):
    return torch.stack([row.mean(0) for row in values.split(lengths.tolist()) if row.numel()])


@form
def rows_by_beams(values, lengths, offsets, padded):
    out = []
    for i in range(padded.size(0)):
        for beam in range(padded.size(1)):
            out.append(padded[i, beam].softmax(0) * (beam < lengths[i]))
    return torch.stack(out)


@form
def items_within_rows(values, lengths, offsets, padded):
    out = torch.zeros(len(lengths), 4)
    for i, n in enumerate(lengths):
        for j in range(n):
            out[i] += padded[i, j] * (j + 1)
    return out


@form
def cursor_of_tensors(values, lengths, offsets, padded):
    start, out = 0, []
    for n in lengths:
        out.append(values[start : start + n].sum(0))
        start += n
    return torch.vstack(out), start


@form
def accumulated_offsets(values, lengths, offsets, padded):
    edges = [0, *itertools.accumulate(lengths.tolist())]
    return torch.stack([values[lo:hi].sum(0) for lo, hi in itertools.pairwise(edges)], dim=1)


@form
def offsets_built_in_a_loop(values, lengths, offsets, padded):
    edges = [0]
    for n in lengths.tolist():
        edges.append(edges[-1] + n)
    return torch.stack([values[edges[i] : edges[i + 1]].sum(0) for i in range(len(lengths))])


@form
def loss_and_counters(values, lengths, offsets, padded):
    loss, seen, longest = 0.0, 0, 0
    for i, n in enumerate(lengths.tolist()):
        if n == 0:
            continue
        loss += F.mse_loss(padded[i, :n], values[offsets[i] : offsets[i + 1]])
        seen += 1
        longest = max(longest, n)
    return loss / seen, longest


@form
def python_floats(values, lengths, offsets, padded):
    total = 0.0
    for row in padded.detach():
        total += row.max().item() / math.sqrt(len(row))
    return torch.tensor([float(n) / 2 for n in lengths]) * total


@form
def write_through_zip(values, lengths, offsets, padded):
    out = padded.clone()
    for row, n in zip(out.detach(), lengths):
        row[n:] = 0
        row[0].mul_(2)
    return out.detach()


@form
def write_one_place(values, lengths, offsets, padded):
    for i in range(len(padded)):
        padded[i][lengths[i]] = 1.5
    return padded.sum(1)


@form
def write_flat_segments(values, lengths, offsets, padded):
    out = torch.empty_like(values)
    for i in reversed(range(len(lengths))):
        out[offsets[i] : offsets[i + 1]] = values[offsets[i] : offsets[i + 1]].softmax(0)
    return out


@form
def write_square_blocks(values, lengths, offsets, padded):
    mask = torch.zeros(1, len(values), len(values), dtype=torch.bool)
    for i in range(1, len(offsets)):
        mask[..., offsets[i - 1] : offsets[i], offsets[i - 1] : offsets[i]] = True
    return mask


@form
def segment_ids_from_lists(values, lengths, offsets, padded):
    ids = []
    for i, n in enumerate(lengths.tolist()):
        ids.extend([i] * n)
    return torch.tensor(ids), torch.cat([torch.arange(n) for n in lengths])


@form
def rows_picked_by_a_batch_vector(values, lengths, offsets, padded):
    batch = torch.arange(len(values)) % 3
    return torch.stack([values[batch == graph].mean(0) for graph in range(int(batch.max()) + 1)])


@form
def dict_of_lists(values, lengths, offsets, padded):
    out = {"first": [], "places": []}
    for row in values.split(lengths.tolist()):
        out["first"].append(row[:1].sum(0))
        out["places"].append((row[:, 0] > 0).nonzero())
    return torch.stack(out["first"]), out["places"]


@form
def list_of_records(values, lengths, offsets, padded):
    return [{"scores": row[:, 0].sigmoid(), "count": len(row)} for row in values.split(lengths.tolist())]


@form
def growing_by_cat(values, lengths, offsets, padded):
    out = torch.empty(0, 4)
    for row in values.split(lengths.tolist()):
        out = torch.cat([out, row.sum(0, keepdim=True)], dim=0)
    return out


@form
def attention_within_rows(values, lengths, offsets, padded):
    out = []
    for row in values.split(lengths.tolist()):
        heads = row.view(len(row), 2, 2).transpose(0, 1)[None]
        out.append(
            F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[0].transpose(0, 1).reshape(-1, 4)
        )
    return torch.cat(out)


@form
def operator_without_a_rule(values, lengths, offsets, padded):
    return torch.stack([F.conv1d(row.T[None], padded[0, :2].view(2, 4, 1))[0] for row in padded])


@form
def asserts_and_no_grad(values, lengths, offsets, padded):
    out = []
    for i, n in enumerate(lengths):
        assert n >= 0, f"row {i} has {n} items"
        with torch.no_grad():
            weight = padded[i].abs().sum()
        out.append(padded[i, :n].sum(0) * weight)
    return torch.stack(out)


@form
def last_values_survive(values, lengths, offsets, padded):
    for i in range(len(lengths)):
        row = values[offsets[i] : offsets[i + 1]] * 2
    return row, i


@form
def time_major(values, lengths, offsets, padded):
    steps = padded.transpose(0, 1)
    return torch.stack([steps[: lengths[b], b].sum(0) for b in range(steps.size(1))])


@pytest.mark.parametrize("function", FORMS)
def test_form_is_batched(function):
    assert_batched(function, arguments([2, 0, 5, 1, 4]), arguments([3, 1, 0, 0, 2, 5, 4]))


def test_ten_batch_sizes_need_two_graphs():
    compiled = torch.compile(pool, backend="jagfuse")
    counters.clear()
    for batch in (8, 2, 3, 50, 7, 300, 19, 4, 1000, 33):
        values, _, offsets = ragged([3] * batch)
        torch.testing.assert_close(compiled(values, offsets), values.view(batch, 3, 4).sum(1))
    assert counters["stats"]["unique_graphs"] == 2


def test_function_without_source():
    namespace = {"torch": torch}
    exec("def f(x): return torch.stack([row.softmax(0) for row in x])", namespace)
    assert_batched(namespace["f"], (torch.randn(5, 3),))


def test_dynamic_sizes_that_a_loop_is_first_to_use_are_not_ragged():
    def function(values, offsets):
        rows = [values[offsets[i] : offsets[i + 1]].softmax(0) for i in range(len(offsets) - 1)]
        return torch.cat(rows)

    assert_batched(function, ragged([2, 0, 3])[::2], ragged([1, 5, 2, 2], width=7)[::2], dynamic=True)


def test_a_branch_may_fix_a_dynamic_size():
    def function(values, lengths):
        grid = torch.zeros(len(lengths), 6, 4)
        for i, row in enumerate(values.split(lengths.tolist())):
            if len(row) > 0:
                grid[i, : len(row)] = row
        return grid

    compiled = torch.compile(function, backend="jagfuse", dynamic=True)
    assert_batched(compiled, ragged([2, 0, 3])[:2])
    assert not compiled(*ragged([0, 0, 0], width=7)[:2]).any()


def test_method_with_super_and_keywords():
    class Base(nn.Module):
        def forward(self, values):
            return values.relu()

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, values, *rest, scale=2.0, **more):
            return pool(self.layer(super().forward(values)), rest[0]) * scale

    model, (values, _, offsets) = Model(), ragged([2, 0, 3])
    assert_batched(model, (values, offsets), weights=list(model.parameters()))


def test_loop_after_a_graph_break():
    def function(values, offsets):
        values = values * 2
        torch._dynamo.graph_break()
        pooled = [values[offsets[i] : offsets[i + 1]].sum(0) for i in range(len(offsets) - 1)]
        torch._dynamo.graph_break()
        return torch.stack(pooled)

    values, _, offsets = ragged([2, 0, 3])
    assert_batched(function, (values, offsets))


LISTS = {
    "tensors": (lambda n: torch.randn(n, 4), lambda items: torch.stack([item.sum(0) for item in items])),
    "tuples": (lambda n: (torch.randn(4, n), n / 2), lambda items: [item.cumsum(1) * k for item, k in items]),
    "dicts": (
        lambda n: {"note": None, "ids": torch.arange(n), "weights": torch.rand(n)},
        lambda items: torch.stack([(item["ids"] * item["weights"]).sum() for item in items]),
    ),
}


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_list_of_a_new_length_does_not_recompile(kind, fullgraph):
    make, function = LISTS[kind]
    calls = [([make(n) for n in sizes],) for sizes in ([2, 0, 3], [4, 1, 1, 5], [3, 3, 6, 0, 2, 2], [7, 2])]
    counters.clear()
    assert_batched(function, *calls, fullgraph=fullgraph)
    assert counters["stats"]["unique_graphs"] <= 2


def test_list_of_lists_inside_a_dict():
    def function(table, batch):
        return torch.stack([table[torch.tensor(ids, dtype=torch.long)].sum(0) for ids in batch["ids"]])

    table = torch.randn(9, 4)
    assert_batched(function, (table, {"ids": [[1, 2], [], [8]]}), (table, {"ids": [[0], [3, 3, 4], [5], [1]]}))


def test_unbind_of_a_nested_tensor():
    def function(nested):
        return torch.stack([row.logsumexp(0) for row in nested.unbind()])

    values, _, offsets = ragged([2, 1, 3])
    assert_batched(function, (torch.nested.nested_tensor_from_jagged(values, offsets),), grad=False)


def test_items_of_a_list_result_can_be_changed_separately():
    def function(values, lengths):
        return [row.exp() + 1 for row in values.split(lengths.tolist())]

    values, lengths, _ = ragged([2, 3])
    first, second = torch.compile(function, backend="jagfuse")(values.requires_grad_(), lengths)
    first.mul_(2)
    (first.sum() + second.sum()).backward()
    torch.testing.assert_close(values.grad, values.exp() * torch.tensor([2, 2, 1, 1, 1])[:, None])
