"""The workloads that have no loop: a padded batch and a mask, in the form of those in workloads.py."""

import random
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from models import HEADS
from torch import Tensor
from workloads import USUAL, Data, Workload, offsets_of

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def _masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    weights = mask.unsqueeze(-1).to(states.dtype)
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1)


def workload_padded_attention(batch: int = 256, data: Data = USUAL) -> Workload:
    """One encoder layer, and the mean of each row."""
    lengths, width = data.lengths(batch, 48, 256), HEADS * (data.width or 32)
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    grid = torch.randn(*mask.shape, width).to(data.dtype)
    w_in, w_out = ((torch.randn(rows, width) / width**0.5).to(data.dtype) for rows in (3 * width, width))

    def attend(qkv, mask):
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)

    def eager(grid, mask, w_in, w_out):
        return _masked_mean(F.layer_norm(grid + F.linear(attend(F.linear(grid, w_in), mask), w_out), (width,)), mask)

    def bucketed(qkv):
        starts, sizes, parts, order = offsets_of(lengths)[:-1], lengths.float().log2().ceil(), [], []
        for rows in (sizes == size for size in sizes.unique().tolist()):
            held = mask[rows, : int(lengths[rows].max())]
            slots = (starts[rows, None] + torch.arange(held.shape[1], device=held.device)) * held
            parts.append(attend(qkv[slots], held)[held])
            order.append(slots[held])
        return torch.cat(parts)[torch.cat(order).argsort()]

    def unpadded():
        items = grid[mask]
        states = F.layer_norm(items + F.linear(bucketed(F.linear(items, w_in)), w_out), (width,))
        return states.new_zeros(batch, width).index_add(0, torch.repeat_interleave(lengths), states) / lengths[:, None]

    args = grid, mask, w_in, w_out
    return Workload(eager, args, {"unpadded and bucketed": unpadded})


def _in_groups(model: Callable, ids: Tensor, mask: Tensor, size: int) -> Tensor:
    """Rows of about one length run together, trimmed to their longest."""
    lengths, order = mask.sum(1).sort()
    groups = zip(order.split(size), (int(each[-1]) for each in lengths.split(size)), strict=True)
    return torch.cat([model(ids[rows, :width], mask[rows, :width]) for rows, width in groups])[order.argsort()]


def workload_sentence_encoder(batch: int = 64) -> Workload:
    """A pretrained model, as it is downloaded, on paragraphs of Python's documentation."""
    from transformers import AutoModel, AutoTokenizer

    encoder = AutoModel.from_pretrained(ENCODER, add_pooling_layer=False).eval()
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    texts = random.Random(0).sample(sorted(each for each in paragraphs if len(each) > 20), batch)
    tokens = AutoTokenizer.from_pretrained(ENCODER)(texts, padding=True, truncation=True, max_length=256)
    ids, mask = torch.tensor(tokens["input_ids"]), torch.tensor(tokens["attention_mask"])

    def embed(ids, mask):
        return F.normalize(_masked_mean(encoder(input_ids=ids, attention_mask=mask).last_hidden_state, mask))

    peers = {f"sorted groups of {size}": lambda size=size: _in_groups(embed, ids, mask, size) for size in (4, 8, 16)}
    return Workload(embed, (ids, mask), peers, weights=tuple(encoder.parameters()))


PADDED = {"padded_attention": workload_padded_attention, "sentence_encoder": workload_sentence_encoder}
