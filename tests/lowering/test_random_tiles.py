"""Random work on a row's pairs, on generated kernels, against eager. `JAGFUSE_PROGRAMS` says how many programs."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import observe, only_our_kernels, threads

from jagfuse.kernels import watch
from jagfuse.lowering.scheduling import thread_tiles

pytestmark = pytest.mark.slow

FIRST, PROGRAMS = int(os.environ.get("JAGFUSE_FIRST", 0)), int(os.environ.get("JAGFUSE_PROGRAMS", 3))

OPERANDS = ["x", "x.tanh()", "x.flip(1)", "F.normalize(x, dim=1)", "x @ w[r]", "x @ w[0]", "x - x.mean(0)", "x[1:]"]
OTHER_OPERANDS = [*OPERANDS, "y", "y", "y * w[r, 0]", "w[0][ids]"]
HEADS = ["{}", "{}.view(-1, 2, x.shape[1] // 2).transpose(0, 1)", "{}[None].expand(3, -1, -1)"]
SCORES = [
    "q @ k.mT / 4",
    "q @ k.mT / 4",
    "-(q[..., None, :] - k[..., None, :, :]).square().mean(-1)",
    "q[..., :1] * k.mT[..., 1:2, :]",
]
MASKS = [
    "s",
    "s.tril()",
    "s.triu(2)",
    "s * (i - j < 30)",
    "s.masked_fill(j > i + 3, -torch.inf).exp()",
    "s.where((i - j).abs() < 9, 0)",
]
MASKS += ["s * (i != j)", "s + (i - j) / 50", "s * (j < len(k.mT[0]) - 2)", "s + w[0, 0][(i - j).clamp(0, 3)]"]
WEIGHTS = [
    "s",
    "s.softmax(-1)",
    "s.softmax(-2)",
    "s.sigmoid()",
    "s - s.logsumexp(-1, True)",
    "s / (s.abs().sum(-1, True) + 1)",
]
RESULTS = [
    "s @ k",
    "s @ k.sin()",
    "s.mT @ q",
    "s @ k + q",
    "s.sum(-1)",
    "s.sum(-2)",
    "s.sum()",
    "(s @ k).mean(-2)",
    "q.mT @ (s @ k)",
]
RESULTS += ["s.amax(-1)", "(s @ k).softmax(-2)", "(s @ k).cumsum(-2)"]

TEMPLATE = """
def function(xs, ys, all_ids, heights, widths, w):
    out = []
    rows = zip(xs.split(heights.tolist()), ys.split(widths.tolist()), all_ids.split(widths.tolist()))
    for r, (x, y, ids) in enumerate(rows):
        {skip}
        q, k = {q}, {k}
        i, j = torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)
        s = {scores}
        s = {mask}
        s = {weights}
        out.append(({result}).flatten())
    return torch.cat(out)
"""


def compare(number, target, device):
    choose, namespace = random.Random(number), {"torch": torch, "F": F}
    heads, skip = choose.choice(HEADS), choose.choice(["pass", "pass", "if len(x) < 4: continue"])
    q, k = (heads.format(f"({choose.choice(each)})") for each in (OPERANDS, OTHER_OPERANDS))
    steps = dict(zip(("scores", "mask", "weights", "result"), map(choose.choice, (SCORES, MASKS, WEIGHTS, RESULTS))))
    exec(source := TEMPLATE.format(skip=skip, q=q, k=k, **steps), namespace)
    longest, width = 36 if (target, device) == ("triton", "cpu") else 150, choose.choice([4, 10, 16, 34])
    heights, widths = (torch.tensor([2, choose.randint(4, longest), longest - 3, 9]) + shift for shift in (0, 1))
    xs, ys, w = (
        torch.randn(*shape, width, dtype=torch.float64 if target == "cpp" else None) / 2
        for shape in ([heights.sum()], [widths.sum()], [4, width])
    )
    args = [each.to(device) for each in (xs, ys, torch.randint(width, (len(ys),)), heights, widths, w)]
    compiled = torch.compile(namespace["function"], backend="jagfuse", options={"target": target, "strict": True})
    with only_our_kernels(), threads(3), watch.launches() as kernels:
        seen = observe(compiled, args)
    tolerance = 1e-8 if target == "cpp" else 2e-3
    torch.testing.assert_close(
        seen, observe(namespace["function"], args), rtol=tolerance, atol=tolerance, msg=lambda text: source + text
    )
    assert kernels


@pytest.mark.parametrize("number", range(FIRST, FIRST + PROGRAMS))
def test_a_random_program_equals_eager(number, target, device, monkeypatch):
    monkeypatch.setattr(thread_tiles, "LONG_ROW_WORK", 2**12)
    monkeypatch.setattr(thread_tiles, "PAIRED_GRAIN", 1)
    compare(number, target, device)
