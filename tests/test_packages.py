"""Row loops from public packages, called unmodified, are batched and give what eager gives."""

import functools
import pkgutil

import pytest
import torch
from support import assert_same, observe, ragged

import jagfuse

pytestmark = pytest.mark.slow

CASES = {}
TOKEN_POOLING = "sentence_transformers.multi_vector_encoder.modules.token_pooling"


def case(path):
    """Registers `build(found, lengths) -> (function, args)`, where `found` is the object at `path`."""
    return lambda build: CASES.setdefault(build.__name__, (path, build))[1]


def mask_of(lengths):
    return torch.arange(max(lengths) + 1) < torch.tensor(lengths)[:, None]


@case("sentence_transformers.sparse_encoder.modules.splade_pooling:SpladePooling")
def splade_pooling(module, lengths):
    values, _, offsets = ragged(lengths)
    return module("max", embedding_dimension=4), ({"token_embeddings": values[None], "cu_seq_lens_q": offsets},)


@case(f"{TOKEN_POOLING}:_unbind_padded")
def unbind_by_mask(function, lengths):
    mask = mask_of(lengths)
    return function, (torch.randn(*mask.shape, 4), mask.long(), "right")


@case(f"{TOKEN_POOLING}:_pad_to_3d")
def pad_on_the_left(function, lengths):
    return function, ([torch.randn(length, 4) for length in lengths], "left")


@case(
    "transformers.models.llava_onevision1_5.modeling_llava_onevision1_5:LlavaOnevision15VisionClassEmbeddings.prepend_cls"
)
def prepend_class_token(function, lengths):
    return function, (ragged(lengths)[0], torch.randn(1, 4), lengths)


@case("transformers.models.kimi_k25.modeling_kimi_k25:get_vision_frame_index")
def frame_index(function, lengths):
    return function, (torch.tensor([(length, 2, length % 3 + 1) for length in lengths]),)


@case("transformers.models.fastspeech2_conformer.modeling_fastspeech2_conformer:length_regulator")
def length_regulator(function, lengths):
    return function, (torch.randn(len(lengths), 6, 4), torch.randint(0, 4, (len(lengths), 6)))


@case("transformers.models.fuyu.modeling_fuyu:FuyuModel.gather_continuous_embeddings")
def gather_image_patches(method, lengths):
    mask = mask_of(lengths)
    patches = [torch.randn(length, 4) for length in lengths]
    return functools.partial(method, None), (torch.randn(*mask.shape, 4), patches, mask.cumsum(1) * mask - 1)


@pytest.mark.parametrize("name", CASES)
def test_it_is_batched_and_equal(name):
    path, build = CASES[name]
    pytest.importorskip(path.partition(".")[0])
    batches = [build(pkgutil.resolve_name(path), lengths) for lengths in ([3, 1, 5, 2, 2], [4, 1, 1, 9, 2, 6, 3])]
    function = batches[0][0]
    compiled = torch.compile(function, backend="jagfuse")
    for _, args in batches:
        with torch.no_grad():
            report = jagfuse.explain(compiled, *args)
        assert not report.declined, report
        assert any(path.partition(".")[0] in finding.file for finding in report.rewrites), report
        assert report.kernels, report
        assert_same(observe(compiled, args, grad=False)[0], observe(function, args, grad=False)[0])
