"""Operators along a ragged dimension, as users spell them. `test_operators.py` sweeps their arguments."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from capture_support import is_batched
from support import assert_batched, assert_falls_back, assert_left, ragged
from torch import nn

from jagfuse.ir import by_row

FILTERS = torch.randn(4, 4, 3, generator=torch.Generator().manual_seed(0))
IS_OLD, CANNOT_TRACE = torch.__version__ < "2.12", "this torch cannot trace it on a ragged size"
UNTRACEABLE = ["convolution", "depthwise", "pooling"] if IS_OLD else ["group_norm"] * (torch.__version__ >= "2.14")

WITH_A_RULE = {
    "convolution": lambda x, ids: F.conv1d(x.T, FILTERS, padding=1).relu_(),
    "depthwise": lambda x, ids: F.conv1d(x.T, FILTERS[:, :1], FILTERS[0, :, 0], 2, 2, 2, groups=4),
    "over each item": lambda x, ids: F.conv1d(x[:, None], FILTERS[:, :1]),
    "pooling": lambda x, ids: F.max_pool1d(x.T, 3, 2, 1) + F.avg_pool1d(x.T, 3, 2, 1, count_include_pad=False),
    "adaptive pooling": lambda x, ids: F.adaptive_avg_pool1d(x.T, 3) + F.adaptive_max_pool1d(x.T, 1),
    "unfold": lambda x, ids: x.unfold(0, 2, 2) * 2,
    "cumprod with zeros": lambda x, ids: (x * (ids[:, None] > 1)).cumprod(0),
    "cummax with ties": lambda x, ids: sum(torch.cummax(x.round() + 0.0 * x, dim=0)) + x.cummin(0).values,
    "logcumsumexp": lambda x, ids: (x * 4).logcumsumexp(0),
    "median": lambda x, ids: sum(x.median(0)) + x.median() + x.kthvalue(2, 0).values,
    "quantile": lambda x, ids: x.quantile(0.3, 0),
    "unique": lambda x, ids: torch.cat(ids.unique(return_inverse=True, return_counts=True)),
    "bincount": lambda x, ids: torch.cat([ids.bincount(), ids.unique_consecutive()]),
    "isin": lambda x, ids: torch.isin(ids, ids[1:] + 1),
    "bucketize": lambda x, ids: torch.bucketize(x, torch.tensor([-1.0, 0.5])),
    "cdist": lambda x, ids: torch.cdist(x, x[1:]).sum(1),
    "cosine_similarity": lambda x, ids: F.cosine_similarity(x[:, None], x[None], dim=-1).sum(1),
    "roll and diff": lambda x, ids: x.roll(2, 0).diff(dim=0),
    "diagonal": lambda x, ids: (x @ x.T).fill_diagonal_(0).softmax(1).diagonal(1) * 1,
    "scatter in place": lambda x, ids: torch.zeros(5).scatter_add_(0, ids, x[:, 0]),
    "scatter_reduce": lambda x, ids: torch.ones(5).scatter_reduce_(0, ids, x[:, 0], "amax", include_self=False),
    "embedding_bag": lambda x, ids: F.embedding_bag(ids[None] % 4, FILTERS[:, 0], padding_idx=-1),
    "out=": lambda x, ids: torch.cumsum(ids, 0, out=torch.empty_like(ids)),
    "one_hot": lambda x, ids: F.one_hot(ids, 5),
    "one_hot with no count": lambda x, ids: F.one_hot(ids),
    "chunk": lambda x, ids: torch.cat(x.chunk(2)[::-1]),
    "cov": lambda x, ids: torch.cov(x.T),
    "a rounded count": lambda x, ids: x[:, 0].topk(math.ceil(len(x) / 2)).values * round(len(x) * 0.5),
    "group_norm": lambda x, ids: F.group_norm(x.T[None], 2),
}
ROW_BY_ROW = {
    "nanmedian": lambda x, ids: sum(x.nanmedian(0)),
    "conv": lambda x, ids: F.conv_transpose1d(x.T, FILTERS, stride=2),
    "_unique2": lambda x, ids: x.detach().round().unique(),
    "trapezoid": lambda x, ids: torch.trapezoid(x, x[:, 0].cumsum(0), dim=0),
    "linspace": lambda x, ids: torch.linspace(0, 1, len(x))[:, None] * x,
    "triu_indices": lambda x, ids: x[torch.triu_indices(len(x), len(x), 1)[1]],
}


def looped(body):
    def function(values, ids, lengths):
        rows = zip(values.split(lengths.tolist()), ids.split(lengths.tolist()))
        return torch.cat([body(row, own).flatten() for row, own in rows])

    return function


def arguments(sizes=(4, 2, 7, 3, 4, 4, 4, 4, 4)):
    values, lengths, _ = ragged(sizes)
    return values, torch.randint(5, (len(values),)), lengths


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_A_RULE)
def test_an_operator_has_a_rule(name):
    if name in UNTRACEABLE:
        pytest.skip(CANNOT_TRACE)
    report = assert_batched(looped(WITH_A_RULE[name]), arguments())
    assert "row by row" not in str(report)


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_an_operator_with_no_rule_runs_row_by_row_and_is_named(name):
    if IS_OLD and name == "_unique2":
        pytest.skip("this torch traces the counts as floats")
    (finding,) = assert_batched(looped(ROW_BY_ROW[name]), arguments()).rewrites
    assert name in finding.reason and finding.reason.endswith("runs row by row")


@pytest.mark.parametrize("name", ["conv", "trapezoid"])
def test_rows_of_one_shape_share_a_call(name):
    with mock.patch.object(by_row, "_one_by_one", None):
        assert_batched(looped(ROW_BY_ROW[name]), arguments([3, 5] * by_row.MIN_GROUP))


@pytest.mark.slow
@pytest.mark.on_kernels
@pytest.mark.parametrize("body", [ROW_BY_ROW["conv"], WITH_A_RULE["convolution"]], ids=["by row", "by rule"])
def test_inductor_compiles_it_for_any_batch(body):
    assert_batched(looped(body), arguments(), arguments([5, 1, 3]), dynamic=True)


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "body", [lambda x, ids: F.conv1d(x.T, FILTERS), lambda x, ids: x.median(0)[0], lambda x, ids: x.nanmedian(0)[0]]
)
def test_a_row_that_is_too_short_raises_as_in_eager(body):
    function, args = looped(body), arguments([3, 0, 4])
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(*args)
    with pytest.raises(expected.type) as found:
        torch.compile(function, backend="jagfuse")(*args)
    assert str(found.value) == str(expected.value)


@pytest.mark.falls_back
def test_an_error_on_one_dense_row_is_eagers():
    def function(matrices):
        return torch.stack([torch.histc(each, 3) for each in matrices])

    with pytest.raises(RuntimeError, match=r"^torch\.histc: range of .* is not finite"):
        torch.compile(function, backend="jagfuse")(torch.tensor([[1.0, 2.0], [0.0, torch.inf]]))


def test_an_operator_with_a_sparse_gradient_does_not_run_row_by_row():
    bag = nn.EmbeddingBag(5, 4, sparse=True)
    function = looped(lambda x, ids: bag(ids, ids.new_tensor([0, 1])))
    torch.compile(function, backend="jagfuse")(*arguments()).sum().backward()
    assert bag.weight.grad.is_sparse


@pytest.mark.falls_back
def test_terms_too_far_apart_for_one_shift_are_left_to_eager():
    assert_falls_back(looped(lambda x, ids: (x * 1e4).logcumsumexp(0)), arguments(), "hundreds apart")


@pytest.mark.falls_back
def test_an_operator_that_draws_in_secret_is_not_run_again_for_backward():
    @torch.library.custom_op("tests::noisy", mutates_args=())
    def noisy(row: torch.Tensor) -> torch.Tensor:
        return row + 0 * torch.rand_like(row)

    noisy.register_fake(torch.empty_like)
    assert_falls_back(looped(lambda x, ids: noisy(x)), arguments(), "draws random numbers", grad=False)


@pytest.mark.slow
@pytest.mark.skipif(IS_OLD, reason=CANNOT_TRACE)
@pytest.mark.parametrize("grad", [False, True], ids=["fused in eager", "with gradients"])
@pytest.mark.parametrize("is_encoder", [False, True], ids=["attention", "encoder"])
def test_torchs_attention_layers(is_encoder, grad):
    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval()
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, activation="gelu").eval()

    def body(x, ids):
        x, later = x[None], torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        return encoder(x, later) if is_encoder else attention(x, x, x, attn_mask=later, need_weights=False)[0]

    weights = [*(encoder if is_encoder else attention).parameters()]
    assert "row by row" not in str(assert_batched(looped(body), arguments([3, 1, 5]), weights=weights, grad=grad))


@pytest.mark.parametrize(
    "body",
    [
        lambda x, ids: sum((x * 0 + x.detach().round()).topk(2, 0)) + (x - x.detach() + ids[:, None]).topk(2, 0)[0],
        lambda x, ids: ids.topk(len(ids) // 2, largest=False).indices,
        lambda x, ids: ids.topk(2, sorted=False).values,
        lambda x, ids: sum((x - x.detach() + ids[:, None]).kthvalue(2, 0)),
    ],
    ids=["topk", "a count of the row's own", "unsorted", "kthvalue"],
)
def test_ties_are_broken_as_in_eager(body):
    assert_batched(looped(body), arguments([30, 2, 17, 3, 2]))


def test_the_best_values_alone_need_no_tie_broken():
    report = assert_batched(looped(lambda x, ids: ids.topk(2).values), arguments([30, 2, 17]))
    assert "by_row" not in report.graphs[0].stages[-1].code and "row by row" not in str(report)


def test_a_first_item_broadcasts_also_over_an_empty_row():
    assert_batched(looped(lambda x, ids: (x - x[:1]) * (x[:1] + x) / ids[:1].add(1)[:, None]), arguments([3, 0, 1, 2]))


def test_many_rows_are_left_if_all_that_they_do_is_row_by_row():
    body, args = ROW_BY_ROW["conv"], arguments([2, 3] * 9)
    assert_left(looped(body), args, "too little else")
    assert_batched(looped(lambda x, ids: body(x, ids).relu()), args)


@pytest.mark.falls_back
@pytest.mark.parametrize("extreme", [lambda x: x.min(0).values, lambda x: x.amax(0), lambda x: x.argmax(0)])
def test_a_batch_of_only_empty_rows_has_no_extreme(extreme):
    def function(values, lengths):
        at, out = 0, []
        for n in lengths.tolist():
            out.append(extreme(values[at : at + n] * 2))
            at += n
        return torch.stack(out)

    with pytest.raises(IndexError):
        torch.compile(function, backend="jagfuse")(*ragged([0, 0, 0])[:2])


@pytest.mark.falls_back
def test_a_row_that_is_changed_by_its_own_first_item_is_as_in_eager():
    def function(values, lengths):
        out = []
        for row in values.split(lengths.tolist()):
            row = row * 2
            row -= row[:1]
            out.append(row)
        return torch.cat(out)

    assert not is_batched(function, lambda: ragged([3, 2, 4])[:2])
