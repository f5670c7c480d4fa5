"""Models from `transformers` and jagged tensors from torchrec, as they are, do no work on padding."""

import pytest
import torch
from masked_support import assert_computes, assert_skips, mask_of, masked_mean
from support import assert_batched, ragged
from torch.nn.utils.rnn import pad_sequence

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
SMALL |= {"intermediate_size": 24, "initializer_range": 0.3}


def build(kind, head, attention, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SMALL, **settings)
    return getattr(transformers, head).from_config(config, attn_implementation=attention).eval()


def texts(*kinds):
    return [(torch.randint(3, 50, (5, 7)) * mask_of(kind), mask_of(kind).long()) for kind in kinds]


def embed(model, ids, mask):
    return masked_mean(model(input_ids=ids, attention_mask=mask).last_hidden_state, mask)


def classify(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask).logits


def predict(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss


@pytest.mark.parametrize(
    ("kind", "head", "use", "attention", "settings"),
    [
        ("bert", "AutoModel", embed, "sdpa", {}),
        ("roberta", "AutoModelForSequenceClassification", classify, "eager", {}),
        ("llama", "AutoModelForCausalLM", predict, "eager", {"num_key_value_heads": 1}),
        ("gpt2", "AutoModelForCausalLM", predict, "sdpa", {"bos_token_id": 1, "eos_token_id": 2}),
    ],
)
def test_a_model_skips_its_padding(kind, head, use, attention, settings):
    model = build(kind, head, attention, **settings)
    calls = texts("right", "left", "holes")
    reason = assert_skips(lambda *batch: use(model, *batch), *calls, weights=[*model.parameters()])
    assert "2 attentions" in reason


def test_hidden_states_that_are_returned_are_named():
    model = build("bert", "AutoModel", "sdpa")
    (left,) = assert_computes(lambda *batch: model(*batch)[0], *texts("right"), "can be seen in result 0", grad=False)
    assert '"padding": "zeros"' in left.hint


@pytest.mark.parametrize(
    "pad",
    [
        lambda jagged: jagged.to_padded_dense(),
        lambda jagged: jagged.to_padded_dense(4, 1.0),
        lambda jagged: pad_sequence(jagged.to_dense(), batch_first=True),
    ],
)
def test_what_torchrec_pads_is_never_made(pad):
    torchrec = pytest.importorskip("torchrec")

    def pooled(values, lengths, offsets):
        grid = pad(torchrec.JaggedTensor(values, lengths=lengths, offsets=offsets)).tanh()
        return masked_mean(grid, torch.arange(grid.shape[1]) < lengths[:, None])

    assert_batched(pooled, ragged([3, 0, 5, 2, 1]), ragged([1, 6, 2]), passes=["padding"])
