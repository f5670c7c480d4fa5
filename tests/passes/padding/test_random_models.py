"""Random models on padded batches against eager. Sizes often coincide, so that no axis can be told by its size."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from masked_support import findings

pytestmark = pytest.mark.slow

MODELS = int(os.environ.get("JAGFUSE_PROGRAMS", 12))
FIRST = int(os.environ.get("JAGFUSE_FIRST", 0))
# `h` and `g` are `[rows, places, 4]`, `m` is `[rows, places]`, and `w` is `[4, 4]`.
APART = [
    *["h = F.linear(h, w).tanh()"] * 3,
    *("g = h", "g = h.contiguous()", "g = h.clone()", "g = h @ w.T", "h, g = g, h", "h = h + g", "h = h * g.detach()"),
    *("h = h * 1; h += g", "h = h + 1; h.relu_()", "h = h + 0; g = h; g.mul_(2)", "h = h * 1; h[..., 0] = 1"),
    "h = torch.addmm(w[0], h.reshape(-1, 4), w).view(h.shape)",
    "h = F.linear(h.transpose(0, 1).reshape(-1, 4), w).view(h.shape[1], -1, 4).transpose(0, 1)",
    "h = torch.einsum('bld,de->ble', h, w)",
    "h = torch.cat(h.chunk(2, -1)[::-1], 2)",
    "h = torch.stack([h, g], 1).amax(1)",
    "h = h.mT.softmax(1).mT",
    "h = F.normalize(h + 1, dim=2)",
    "h = h - h.max(-1, keepdim=True).values",
    "h = h * m[..., None]",
    "h = torch.where(h > 0, h, torch.zeros_like(h) + w[1])",
    "h = h + torch.arange(h.shape[1])[:, None] / 4",
    "h = h * m.sum(1)[:, None, None] / 4",
    "h = h.double().sin().float()",
    "with torch.no_grad(): g = F.linear(h, w)",
    "h = h[:, 1:]; g = g[:, 1:]; m = m[:, 1:]",
    "h = F.scaled_dot_product_attention(h, g, h, m[:, None])",
    "h = (h @ g.mT + (~m[:, None] * -1e9)).softmax(2) @ h",
    "h = (h @ h.mT).masked_fill(~(m[:, None] & m[:, :, None]), -1e9).softmax(-1) @ g",
    "h = (h @ h.mT).masked_fill(~m[:, None].expand(-1, m.shape[1], -1).tril(), -1e9).softmax(-1) @ h",
    "h = ((h @ g.mT).sigmoid() * m[:, None]) @ h",
    "h = h + ((g * m[..., None]).sum(1, keepdim=True) @ w) / 4",
]
TOGETHER = [
    *("h = h.softmax(1)", "h = h - h.mean(0)", "h = h.roll(1, 1)", "h = h.flip(0)", "h = h @ h.mT @ h / 9"),
    "h = h.reshape(h.shape[1], -1, 4).transpose(0, 1)",
    "h = h.mT.reshape(h.shape)",
    "h = (h @ g.mT).masked_fill(~m[:, :, None], -1e9).softmax(-1) @ h",
    "h = (h @ g.mT).masked_fill(~m[:, None], -1e9).softmax(1) @ h",
    "h = (h @ g.mT).masked_fill(~m[:, None], -3.0).softmax(-1) @ h",
    "h = (h @ g.mT).masked_fill(~m[:, None], -1e9).tanh().softmax(-1) @ h",
    "h = (h @ g.mT).masked_fill(~m[:, None], -1e9).softmax(-1).mT @ h",
    "h = ((h @ g.mT).masked_fill(~m[:, None], -1e9) * -1).softmax(-1) @ h",
    "h = h * 1; h[:, 0] = 0",
    "m = m.roll(1, 1)",
]
RESULTS = [
    *["(h * m[..., None]).sum(1)"] * 3,
    *("h[:, 0]", "g[:, -1]", "h[0]", "h[:, 1:2]", "h[m]", "h[~m].sum(0)", "h[:, m.sum(1) - 1]", "h[m.any(1)]"),
    *(
        "h[torch.arange(len(h)), m.sum(1) - 1]",
        "(h * m[..., None]).sum(0)",
        "(h.sum(2) * m).sum(1)",
        "m[:, None].float() @ h",
    ),
    *("h.masked_fill(m[..., None], 2).sum(1)", "torch.where(m[..., None], h, g).sum(1)", "(h * m[:1, :, None]).sum(1)"),
    "h.masked_fill(~m[..., None], 0).sum(1, keepdim=True, dtype=torch.float64)",
    "h.gather(1, (h.detach() > 0).long()[:, :1])",
    "h.gather(1, m.long()[:, :2, None].expand(-1, -1, 4))",
    "h.gather(1, torch.arange(4).remainder(2).expand(len(h), 1, 4))",
    "F.cross_entropy(h.flatten(0, 1), m.flatten().long(), ignore_index=0, reduction='sum')",
    "F.nll_loss(h.mT, m.long() * 3, w[0].detach().abs(), ignore_index=3, reduction='none')",
]


def source_of(draw):
    steps = [draw.choice(APART if draw.random() < 0.85 else TOGETHER) for _ in range(draw.randint(1, 4))]
    steps = [step for at, step in enumerate(steps) if "1:]" not in step or step not in steps[:at]]
    results = ", ".join(draw.sample(RESULTS, draw.choice([1, 1, 2])))
    return "\n    ".join(["def model(x, m, w):", "h = g = F.linear(x, w)", *steps, f"return {results}"])


def test_random_models_equal_eager():
    skipping = 0
    for number in range(FIRST, FIRST + MODELS):
        draw, names = random.Random(number), {"torch": torch, "F": F}
        exec(source := source_of(draw), names)
        torch.manual_seed(number)
        torch._dynamo.reset()
        rows, places = draw.choice([(4, 4), (4, 4), (3, 5), (1, 4), (4, 5)])
        calls = [
            (torch.randn(rows, places, 4), torch.rand(rows, places) < share, torch.randn(4, 4) / 2)
            for share in (0.7, 0.3)
        ]
        try:
            skipping += bool(next(findings(names["model"], calls, dynamic=draw.random() < 0.2)))
        except Exception as error:
            error.add_note(f"model {number}, on {rows} rows of {places}:\n{source}")
            raise
    assert skipping > MODELS / 3
