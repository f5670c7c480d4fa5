"""Skipped padding beside Inductor's own CUDA kernels."""

import pytest
import torch
import torch.nn.functional as F
from masked_support import assert_skips, mask_of, masked_mean

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_a_layer_with_attention_skips_its_padding():
    def layer(grid, mask, weight):
        q, k, v = F.linear(grid, weight).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
        return masked_mean(F.layer_norm(grid + mixed, (32,)), mask)

    grid, weight = torch.randn(5, 7, 32, device="cuda"), torch.randn(96, 32, device="cuda") / 6
    assert_skips(layer, *((grid, mask_of(kind).cuda(), weight) for kind in ("right", "holes", "no padding")))


def test_bert_skips_its_padding():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes), add_pooling_layer=False)
    model.cuda().eval()

    def embed(ids, mask):
        return masked_mean(model(input_ids=ids, attention_mask=mask).last_hidden_state, mask)

    calls = [(torch.randint(3, 50, (5, 7), device="cuda"), mask_of(kind).long().cuda()) for kind in ("right", "left")]
    assert_skips(embed, *calls, weights=[*model.parameters()])
