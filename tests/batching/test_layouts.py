"""Types, layouts, aliases and gradient modes that a batched loop must honour, or leave alone."""

import pytest
import torch
from support import assert_batched, assert_left, assert_same, observe, ragged

import jagfuse


def pooled(values, offsets):
    return torch.stack([values[offsets[i] : offsets[i + 1]].exp().sum(0) for i in range(len(offsets) - 1)])


def test_complex_rows_are_left():
    assert_left(pooled, ragged([2, 3, 1], dtype=torch.complex64)[::2], "complex64")


@pytest.mark.on_kernels
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool])
def test_a_mask_of_bytes(dtype):
    def function(values, mask, offsets):
        rows = [
            (values[offsets[i] : offsets[i + 1]], mask[offsets[i] : offsets[i + 1]]) for i in range(len(offsets) - 1)
        ]
        return torch.stack([row[keep].sum(0) for row, keep in rows])

    values, _, offsets = ragged([2, 3, 1])
    assert_batched(function, (values, torch.tensor([1, 0, 0, 3, 1, 0]).to(dtype), offsets))


@pytest.mark.on_kernels
def test_a_lazily_negated_view():
    values, _, offsets = ragged([2, 3, 1])
    negated = torch.complex(values, values).conj().imag
    assert negated.is_neg()
    compiled = torch.compile(pooled, backend="jagfuse", options={"strict": True})
    for given in (torch.complex(values, values).imag, negated):
        assert_same(compiled(given, offsets), pooled(given, offsets))


@pytest.mark.parametrize(
    "copy", [torch.Tensor.contiguous, lambda row: row[:, None].expand(-1, 1).reshape(-1).contiguous()]
)
def test_a_copy_that_eager_skips_for_one_item_is_not_written(copy):
    def function(padded, lengths):
        for i in range(len(padded)):
            copy(padded[i, : lengths[i], 0]).add_(1)
        return padded.sum(1)

    assert_left(function, (torch.randn(4, 3, 2), torch.tensor([1, 2, 3, 1])), "writes through")


def doubled(windows, lengths):
    for i in range(len(windows)):
        windows[i, : lengths[i]] *= 2
    return windows.sum(0)


@pytest.mark.parametrize(("step", "overlaps"), [(2, True), (3, False), (4, False)])
def test_windows_are_written_together_only_if_they_are_apart(step, overlaps):
    def make():
        return torch.arange(3.0 + 3 * step).unfold(0, 3, step), torch.tensor([3, 2, 3, 1])

    compiled = torch.compile(doubled, backend="jagfuse")
    assert_same(compiled(*make()), doubled(*make()))
    assert bool(jagfuse.explain(compiled, *make()).declined) == overlaps


def test_as_strided_is_left():
    def function(x):
        return torch.stack([row.as_strided((2,), (1,), 1) * 2 for row in x])

    assert_left(function, (torch.randn(4, 3),), "addresses memory")


def test_a_body_that_turns_gradients_on_keeps_them():
    def function(x):
        out = []
        with torch.no_grad():
            for i in range(len(x)):
                with torch.enable_grad():
                    out.append(x[i].sin())
        return torch.stack(out)

    args = (torch.randn(4, 3),)
    assert_same(observe(torch.compile(function, backend="jagfuse"), args), observe(function, args))


def test_rows_are_dropped_safely_where_the_function_turns_gradients_on():
    def function(values, lengths):
        with torch.enable_grad():
            means = [row.mean(0) * values[0] for row in values.split(lengths.tolist())]
            return torch.stack([mean for mean in means if not mean[0].isnan()])

    values, lengths, _ = ragged([2, 0, 3])
    with torch.no_grad():
        results = [
            call(values.requires_grad_(), lengths) for call in (torch.compile(function, backend="jagfuse"), function)
        ]
    assert_same(*(torch.autograd.grad(result.sum(), values) for result in results))


@pytest.mark.on_kernels
@pytest.mark.parametrize("refill", [lambda tensor: tensor.numpy().fill(0), torch.Tensor.zero_])
def test_backward_uses_the_numbers_that_forward_read(refill):
    def function(values, offsets, scales):
        rows = [values[offsets[i] : offsets[i + 1]].exp().sum(0) * scales[i].item() for i in range(len(scales))]
        return torch.stack(rows)

    def gradient(call):
        torch.manual_seed(0)
        (values, _, offsets), scales = ragged([2, 3, 1]), torch.randn(3)
        result = call(values.requires_grad_(), offsets, scales)
        refill(offsets), refill(scales)
        return torch.autograd.grad(result.sum(), values)

    assert_same(gradient(torch.compile(function, backend="jagfuse", options={"strict": True})), gradient(function))


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "product",
    [lambda row, wide: row @ wide, lambda row, wide: torch.addmv(wide[:1], row, wide.float())],
    ids=["operand", "bias"],
)
def test_a_product_of_mixed_types_raises_where_eager_does(product):
    def function(values, lengths, wide):
        return torch.cat([product(row, wide) for row in values.split(lengths.tolist())])

    args = torch.randn(5, 4), torch.tensor([2, 3]), torch.randn(4, dtype=torch.float64)
    compiled = torch.compile(function, backend="jagfuse")
    try:
        expected = function(*args)
    except RuntimeError:
        with pytest.raises(RuntimeError, match=r"same dtype|expected scalar type"):
            compiled(*args)
    else:  # torch 2.11 takes a wider bias.
        assert_same(compiled(*args), expected)


def test_a_scatter_of_another_type_raises_as_in_eager():
    def function(out, places, values):
        for i in range(len(places)):
            out[i, places[i]] = values[i]

    args = torch.zeros(3, 4, dtype=torch.float64), torch.tensor([[0, 1], [2, 3], [1, 3]]), torch.ones(3, 2)
    for call in (function, torch.compile(function, backend="jagfuse")):
        with pytest.raises(RuntimeError, match="dtypes match"):
            call(*args)


def test_a_piece_that_a_row_repeats_meets_the_weight_once():
    def function(values, lengths, query, weight):
        rows = enumerate(values.split(lengths.tolist()))
        return torch.cat([torch.cat([x, x.mean(0).expand_as(x), x * query[i]], -1) @ weight for i, x in rows])

    args = *ragged([3, 0, 1, 6])[:2], torch.randn(4, 4), torch.randn(12, 5)
    assert assert_batched(function, args).stages[-1].code.count("gated_product.default(") == 1
