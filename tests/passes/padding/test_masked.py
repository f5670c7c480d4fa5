"""Padded batches that come with a mask, in models that are written by hand or taken from `torch.nn`."""

import logging

import pytest
import torch
import torch.nn.functional as F
from masked_support import MASKS, assert_computes, assert_skips, findings, mask_of, masked_mean
from support import assert_same, observe
from torch import nn

import jagfuse
from jagfuse.capture import records

slow = pytest.mark.slow
torch.manual_seed(0)
MIX, PROJECT, HEAD = nn.Linear(8, 8), nn.Linear(8, 24), nn.Linear(8, 6)
TABLE, PLACES = nn.Embedding(20, 8), nn.Parameter(torch.randn(16, 8))
WEIGHTS = [*MIX.parameters(), *PROJECT.parameters(), *HEAD.parameters(), TABLE.weight, PLACES]
LOG = logging.getLogger(__name__)
LOWEST = torch.finfo(torch.float32).min


def batches(*kinds):
    return [(torch.randn(5, 7, 8), mask_of(kind)) for kind in kinds or MASKS]


def heads(x):
    return PROJECT(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind(0)


def causal(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None])


def layer(x, mask, attend=fused):
    x = F.layer_norm(x + attend(*heads(x), mask).transpose(1, 2).flatten(2), (8,))
    return x + F.gelu(MIX(x))


def filled(q, k, v, mask, fill=-1e9):
    return (q @ k.mT / 2).masked_fill(~mask[:, None, None], fill).softmax(-1) @ v


def filled_in_place(q, k, v, mask):
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k)
    scores.masked_fill_(mask.long()[:, None, None] == 0, -1e4)
    return torch.einsum("bhqk,bhkd->bhqd", F.softmax(scores * 4, -1), v)


def folded_heads(q, k, v, mask):
    bias = (1.0 - mask.float()).repeat_interleave(2, 0)[:, None] * LOWEST
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.5)
    return torch.bmm(scores.softmax(2), v.flatten(0, 1)).view(q.shape)


def with_distances(q, k, v, mask):
    places = torch.arange(mask.shape[1])
    scores = 3 * torch.tanh(q @ k.mT) + PLACES[(places - places[:, None]).abs(), :2].permute(2, 0, 1)
    return torch.where(mask[:, None, None] & causal(mask), scores, torch.tensor(LOWEST)).softmax(-1) @ v


ATTENTIONS = [
    fused,
    filled,
    pytest.param(lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m[:, None, None] & causal(m)), marks=slow),
    pytest.param(lambda q, k, v, m: (F.silu(q @ k.mT) * m[:, None, None]) @ v, marks=slow),
    *(pytest.param(each, marks=slow) for each in (filled_in_place, folded_heads, with_distances)),
]


@pytest.mark.parametrize("attend", ATTENTIONS)
def test_attention_skips_the_padding_wherever_that_is(attend):
    def model(x, mask):
        x = layer(x + PLACES[: x.shape[1]], mask, attend)
        return masked_mean(x, mask), x[:, 0]

    assert "2 products and 1 attention" in assert_skips(model, *batches(), weights=WEIGHTS)


@slow
def test_layers_that_look_alike_keep_their_own_numbers_masks_and_modes():
    def model(x, mask):
        own = mask.clone()
        x = layer(layer(x, own), own)
        x = layer(x, own, lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m[:, None, None], scale=3.0))
        with torch.no_grad():
            frozen = layer(x, own)
        x = layer(x, own) + frozen
        return masked_mean(layer(x, own, lambda q, k, v, m: fused(q, k, k, m)), own)

    assert "6 attentions" in assert_skips(model, *batches("right", "holes"), weights=WEIGHTS)


def written_max(h, mask):
    h[mask.unsqueeze(-1).expand(h.size()).float() == 0] = -1e9
    return h.max(1).values


def last(mask):
    return (mask * torch.arange(mask.shape[1])).argmax(1)


def labels(mask):
    return (torch.arange(mask.numel()).view(mask.shape) % 6).masked_fill(~mask, -100)


def shifted_loss(h, mask):
    return F.cross_entropy(HEAD(h)[:, :-1].reshape(-1, 6), labels(mask)[:, 1:].reshape(-1), label_smoothing=0.1)


def log_likelihood(h, mask):
    chosen = HEAD(h).log_softmax(-1)[:, :-1].gather(2, labels(mask).clamp(min=0)[:, 1:, None]).squeeze(2)
    return (chosen * mask[:, 1:]).sum(1)


def attention_pool(h, mask):
    weights = (h @ PLACES[0]).masked_fill(~mask, -1e9).softmax(1)
    return (weights.unsqueeze(-1) * h).sum(1), torch.bmm(weights[:, None], h)


READERS = {
    "maximum": lambda h, mask: h.masked_fill(~mask[..., None], -1e9).amax(1),
    "written maximum": written_max,
    "masked": lambda h, mask: torch.where(mask[..., None], h, 0.5).transpose(0, 1) * 2,
    "einsum": lambda h, mask: torch.einsum("bld,bl->bd", h, mask.float()),
    "ends": lambda h, mask: (h[:, -1] * 2, h[:, :1], *(h.index_select(dim, torch.tensor([2, 2, 4])) for dim in (0, 1))),
    "last": lambda h, mask: h[torch.arange(len(h)), mask.sum(1) - 1],
    "gathered": lambda h, mask: h.gather(1, last(mask).view(-1, 1, 1).expand(-1, 1, 8)),
    "boolean index": lambda h, mask: (HEAD(h[mask]), h.flatten(0, 1)[~mask.flatten()]),
    "loss": lambda h, mask: F.cross_entropy(HEAD(h).transpose(1, 2), labels(mask), reduction="none"),
    "masked loss": lambda h, mask: (F.mse_loss(HEAD(h), h[..., 1:7], reduction="none").mean(2) * mask).sum(),
    "shifted loss": shifted_loss,
    "log likelihood": log_likelihood,
    "attention pool": attention_pool,
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name == "shifted loss" else slow) for name in READERS])
def test_results_may_be_read_in_many_ways(name):
    def model(x, mask):
        return READERS[name](MIX(x).relu_() + x, mask), masked_mean(HEAD(x), mask)

    assert_skips(model, *batches(), weights=WEIGHTS)


def rows_multiplied(compiled, *args):
    """The number of rows in each product with a shared matrix."""
    compiled(*args)
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(*args)
    return [event.input_shapes[1][0] for event in profile.events() if event.name == "aten::addmm"]


def test_the_last_layer_computes_only_the_token_that_is_read():
    def model(ids):
        return layer(layer(TABLE(ids), ids != 0), ids != 0)[:, 0]

    ids = torch.randint(1, 20, (5, 7)) * mask_of("right")
    assert_skips(model, (ids,), weights=WEIGHTS)
    assert rows_multiplied(torch.compile(model, backend="jagfuse"), ids) == [18, 18, 18, 5]


@slow
def test_one_graph_serves_every_size():
    def model(x, lengths):
        mask = torch.arange(x.shape[1]) < lengths[:, None]
        return shifted_loss(layer(x + PLACES[: x.shape[1]], mask, folded_heads), mask)

    calls = [
        (torch.randn(rows, width, 8), torch.randint(2, width + 1, (rows,))) for rows, width in ((3, 5), (4, 9), (6, 6))
    ]
    with records.compilations() as journals:
        assert_skips(model, *calls, weights=WEIGHTS, dynamic=True)
    assert len(journals) == 1


@slow
def test_a_single_row_and_a_batch_with_no_tokens():
    def model(x, mask):
        return masked_mean(layer(x, mask), mask)

    x, mask = batches("holes")[0]
    assert_skips(model, (x[:1], mask[:1]), (x[:1], mask[:1] & False), weights=WEIGHTS)


@slow
@pytest.mark.parametrize(("batch_first", "grad"), [(True, True), (True, False), (False, True)])
def test_torchs_encoder(batch_first, grad):
    block = nn.TransformerEncoderLayer(8, 2, 12, batch_first=batch_first, norm_first=not batch_first)
    encoder = nn.TransformerEncoder(block, 1, enable_nested_tensor=False).eval()

    def model(x, mask):
        if batch_first:
            return masked_mean(encoder(x, src_key_padding_mask=~mask), mask)
        return encoder(x.transpose(0, 1), ~causal(x), ~mask, is_causal=False)[-1]

    assert_skips(model, *batches("right", "holes"), weights=[*encoder.parameters()], grad=grad)


@slow
def test_attention_to_another_padded_batch():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def model(x, mask, memory, held):
        return masked_mean(attention(MIX(x), MIX(memory), memory, key_padding_mask=~held)[0], mask)

    other = torch.randn(5, 4, 8), mask_of("right")[:, :4]
    assert_skips(model, *((*each, *other) for each in batches()), weights=[*attention.parameters()])


@slow
def test_an_additive_mask_hides_only_what_gets_no_weight():
    def model(x, bias):
        return layer(x, bias)[:, 0]

    x, mask = batches("right")[0]
    biases = [torch.where(mask, 0.0, each) for each in (-2.0, -1e4, -torch.inf, LOWEST, torch.nan)]
    assert_skips(model, *((x, bias) for bias in biases), grad=False)
    with torch.no_grad():
        assert rows_multiplied(torch.compile(model, backend="jagfuse"), x, biases[0]) == [35, 5]
        assert rows_multiplied(torch.compile(model, backend="jagfuse"), x, biases[1]) == [18, 5]


NEAR_MISSES = {
    "`mean` needs every position": lambda h, mask: h.mean(1),
    "`layer_norm` needs": lambda h, mask: masked_mean(F.layer_norm(h, h.shape[1:]), mask),
    "`batch_norm` needs": lambda h, mask: masked_mean(F.batch_norm(h.mT, None, None, training=True).mT, mask),
    "`conv1d` needs": lambda h, mask: masked_mean(F.conv1d(h.mT, PROJECT.weight.view(8, 8, 3), padding=1).mT, mask),
    "result 1 of the graph": lambda h, mask: (masked_mean(h, mask), h),
    "`cumsum` needs": lambda h, mask: h.cumsum(1)[:, -1],
    "`mul_` needs": lambda h, mask: (h[:, 0].mul_(2), masked_mean(h, mask)),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_what_needs_the_padding_is_named(reason):
    read = NEAR_MISSES[reason]
    left = assert_computes(lambda x, mask: read(layer(x, mask), mask), batches("right")[0], reason, weights=WEIGHTS)
    assert [(each.file, bool(each.hint)) for each in left] == [(__file__, True)]


def test_weights_that_are_seen_or_not_hidden_keep_attention_whole():
    def model(x, mask):
        q, k, v = heads(x)
        seen = (q @ k.mT).masked_fill(~mask[:, None, None], -1e9).softmax(-1)
        late = (q @ k.mT).softmax(-1) * mask[:, None, None]
        raised = (q @ k.mT).masked_fill(~mask[:, None, None], -1e9).softmax(-1) + 0.1
        return seen, *((each @ v)[:, :, 0] for each in (seen, late, raised))

    assert not next(findings(model, batches("right"), WEIGHTS))


def test_a_model_with_no_mask_for_padding_is_not_touched():
    def model(x, targets):
        h = layer(x, None, lambda q, k, v, _: (q @ k.mT).masked_fill(~causal(x), -torch.inf).softmax(-1) @ v)
        return F.cross_entropy(HEAD(h).flatten(0, 1), targets.flatten())

    assert [*map(list, findings(model, [(torch.randn(5, 7, 8), labels(mask_of("right")))]))] == [[], []]


def test_padding_that_is_declared_unneeded_is_zero():
    def model(x, mask):
        h = layer(x, mask)
        return h, h[:, 0]

    def expected(x, mask):
        h, first = model(x, mask)
        return h * mask[..., None], first

    compiled = torch.compile(model, backend="jagfuse", options={"padding": "zeros"})
    for args in batches():
        assert_same(observe(compiled, args, True, WEIGHTS), observe(expected, args, True, WEIGHTS))
    with pytest.raises(ValueError, match="'eager' or 'zeros'"):
        jagfuse.Options(padding="zero")


@pytest.mark.falls_back
def test_a_bad_id_in_the_padding_raises():
    compiled = torch.compile(lambda ids, mask: masked_mean(MIX(TABLE(ids)), mask), backend="jagfuse")
    ids, mask = torch.randint(20, (5, 7)), mask_of("right")
    assert jagfuse.explain(compiled, ids, mask).rewrites
    with pytest.raises(IndexError):
        compiled(ids.masked_fill(~mask, 20), mask)


@slow
def test_modes_stay_as_they_were_written():
    def model(x, mask):
        with torch.no_grad():
            frozen = MIX(x)
        with torch.autocast("cpu", torch.bfloat16):
            h = layer(x + frozen, mask)
            low = HEAD(h)
        return masked_mean(low, mask), masked_mean(h.detach() * frozen, mask)

    assert_skips(model, *batches("right", "holes"), weights=WEIGHTS, dtype=torch.bfloat16)


@slow
def test_a_mask_that_changes_later_is_read_as_it_was():
    def model(x, mask):
        own = mask.clone()
        h = layer(x, own)
        own[:, 0] = False
        mask.logical_not_()
        return masked_mean(h, own), masked_mean(h, mask)

    assert_computes(model, batches("right")[0], "ahead of the model", weights=WEIGHTS)


@slow
def test_dropout_drops_its_share_and_follows_the_seed():
    def model(x, mask):
        return F.dropout(MIX(x) * 0 + 1, 0.25) * mask[..., None]

    compiled, mask = torch.compile(model, backend="jagfuse"), torch.rand(64, 32) < 0.5
    results = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(compiled(torch.randn(64, 32, 8), mask))
    assert jagfuse.explain(compiled, torch.randn(64, 32, 8), mask).rewrites
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert results[0][mask].unique().tolist() == pytest.approx([0, 4 / 3])
    assert (results[0][mask] == 0).float().mean() == pytest.approx(0.25, abs=0.03)


@slow
def test_verify_compares_a_model_with_dropout():
    def model(x, mask):
        return masked_mean(F.dropout(layer(x, mask), 0.2), mask)

    compiled = torch.compile(model, backend="jagfuse", options={"verify": True})
    assert jagfuse.explain(compiled, *batches("holes")[0]).rewrites


def test_a_log_between_the_model_and_its_loss_is_written_and_breaks_nothing(caplog):
    def model(x, mask):
        h = HEAD(x)
        LOG.warning("the loss is %s", "next")
        return F.cross_entropy(h.flatten(0, 1), labels(mask).flatten())

    assert_skips(model, *batches("right"), weights=WEIGHTS)
    assert caplog.messages.count("the loss is next") == 3


def test_two_views_that_are_returned_still_share_their_memory():
    def model(x, mask):
        h = layer(x, mask)
        return h[:, 0], h[:, :1]

    first, second = torch.compile(model, backend="jagfuse")(*batches("right")[0])
    assert first.data_ptr() == second.data_ptr()


@slow
def test_inference_mode():
    def model(x, mask):
        return masked_mean(layer(x, mask, filled_in_place), mask)

    with torch.inference_mode():
        compiled, args = torch.compile(model, backend="jagfuse"), batches("holes")[0]
        assert_same(compiled(*args), model(*args))
        assert rows_multiplied(compiled, *args) == [15, 15]
