import pytest
import torch
import torch.nn.functional as F
from pass_support import assert_as_eager, learning
from support import assert_batched, assert_same, observe, ragged, without_inductor

import jagfuse


@pytest.fixture(autouse=True)
def reference_ops():
    with without_inductor():
        yield


def reply(features=3, batch=4):
    values, lengths, _ = ragged(torch.randint(0, 4, (features * batch,)).tolist())
    return F.pad(values, (0, 0, 0, 20), value=torch.nan), lengths.view(features, batch)


def pooled(per_feature, lengths):
    return torch.cat(
        [torch.stack([row.sum(0) for row in v.split(n.tolist())]) for v, n in zip(per_feature, lengths)], 1
    )


def by_slice(padded, lengths):
    return pooled(padded[: lengths.sum().item()].split(lengths.sum(1).tolist()), lengths)


def by_tensor_bound(padded, lengths):
    return pooled(padded[: lengths.sum(), :].split(lengths.sum(1).tolist()), lengths)


def by_narrow(padded, lengths):
    return pooled(padded.narrow(0, 0, int(lengths.sum())).split(lengths.sum(1).tolist()), lengths)


def by_function(padded, lengths):
    return pooled(jagfuse.ops.unpad(padded, lengths).split(lengths.sum(1).tolist()), lengths)


def by_dropped_piece(padded, lengths):
    sizes = lengths.sum(1).tolist()
    return pooled(padded.split([*sizes, len(padded) - sum(sizes)])[:-1], lengths)


def by_unpacked_pieces(padded, lengths):
    sizes = lengths.sum(1).tolist()
    *pieces, _ = padded.split(sizes + [len(padded) - sum(sizes)])  # noqa: RUF005
    return pooled(pieces, lengths)


@pytest.mark.parametrize(
    "function", [by_slice, by_tensor_bound, by_narrow, by_function, by_dropped_piece, by_unpacked_pieces]
)
def test_pooling_after_a_trim_reads_no_scalar(function):
    report = assert_batched(function, reply(), reply(3, 6), passes=["unpad", "batch"])
    assert ".item()" not in report.stages[-1].code


def test_graph_does_not_grow_with_the_features():
    sizes = []
    for features in (3, 100):
        torch._dynamo.reset()
        report = assert_batched(by_slice, reply(features), passes=["unpad", "batch"], grad=False)
        sizes.append(report.stages[-1].code.count("\n"))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("length", [lambda lengths: lengths.sum().item(), lambda lengths: lengths.shape[1]])
def test_a_layer_never_runs_on_padding(length):
    layer, (padded, lengths) = torch.nn.Linear(4, 2), reply()
    padded[length(lengths) :] = torch.nan

    def trimmed_late(padded, lengths):
        return (layer(padded).relu() * 2)[: length(lengths)]

    def trimmed_early(padded, lengths):
        return layer(padded[: length(lengths)]).relu() * 2

    compiled, weights = torch.compile(trimmed_late, backend="jagfuse"), list(layer.parameters())
    assert_same(
        observe(compiled, (padded, lengths), weights=weights),
        observe(trimmed_early, (padded, lengths), weights=weights),
    )
    assert "moved ahead" in jagfuse.explain(compiled, padded, lengths).rewrites[0].reason


def test_a_trim_stays_behind_work_that_mixes_rows():
    def function(x, weight):
        return F.linear(x, weight).softmax(0)[:3]

    assert_as_eager(function, lambda: (learning(8, 4), learning(2, 4)), "unpad", rewrites=False)


@pytest.mark.falls_back
def test_splitting_without_a_trim_says_that_it_looks_padded():
    def function(padded, lengths):
        return pooled(padded.split(lengths.sum(1).tolist()), lengths)

    with pytest.raises(RuntimeError, match=r"(?s)split_with_sizes.*looks padded.*jagfuse\.ops\.unpad"):
        torch.compile(function, backend="jagfuse")(*reply())


@pytest.mark.falls_back
def test_a_short_reply_gives_both_numbers():
    padded, lengths = reply()
    total = int(lengths.sum())
    assert_batched(by_slice, (padded[:total], lengths), passes=["unpad"], grad=False)
    with pytest.raises(RuntimeError, match=rf"(?s)(?=.*\b{total}\b)(?=.*\b{total - 2}\b)"):
        torch.compile(by_slice, backend="jagfuse")(padded[: total - 2], lengths)


def pooled_rows(real, lengths):
    return torch.stack([row.sum(0) for row in real.split(lengths.tolist())])


def test_a_trim_made_under_no_grad_stays_out_of_the_loop():
    def function(padded, lengths, scale):
        with torch.no_grad():
            real = padded[: lengths.sum().item()]
        return pooled_rows(real, lengths) * scale

    assert_as_eager(function, lambda: (learning(9, 2), torch.tensor([2, 0, 4]), learning(2)), "unpad", rewrites=False)


@pytest.mark.parametrize("unrelated", [False, True])
@pytest.mark.falls_back
def test_the_users_check_of_a_size_is_kept(unrelated):
    def function(padded, lengths):
        total = lengths.sum().item()
        torch._check((lengths[0].item() if unrelated else total - 4) <= 3)
        return pooled_rows(padded[:total], lengths)

    assert_as_eager(function, lambda: (learning(9, 2), torch.tensor([2, 0, 4])), "unpad", rewrites=True)
    with pytest.raises(RuntimeError, match="Expected cond to be True"):
        torch.compile(function, backend="jagfuse")(learning(9, 2), torch.tensor([4, 0, 4]))
