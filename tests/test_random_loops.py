"""Random loops, composed from the supported forms, against eager: results, arguments, gradients and exceptions.

The long mode is `JAGFUSE_PROGRAMS=5000 pytest tests/test_random_loops.py -s`; `JAGFUSE_SEED` picks other programs.
"""

import collections
import contextlib
import os
import textwrap

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support import observe, without_inductor

from jagfuse.capture import records

PROGRAMS = int(os.environ.get("JAGFUSE_PROGRAMS", 40))
KERNEL_SHARE = int(os.environ.get("JAGFUSE_KERNEL_SHARE", 20))
"""One program in this many runs on generated kernels, and the rest on the reference ops."""
WIDTH, DEPTH, VOCABULARY = 3, 6, 7
PARAMETERS = "values, lengths, offsets, bounds, padded, per_row, weight, table, ids, sizes, pieces"

# Each gives `i` and `row`, which is [n, WIDTH].
HEADERS = [
    "for i in range(len(offsets) - 1):\n row = values[offsets[i] : offsets[i + 1]]",
    "for i in range(len(lengths)):\n row = values[offsets[i].item() : offsets[i + 1].item()]",
    "for i, row in enumerate(values.split(lengths.tolist())):\n pass",
    "for i, row in enumerate(torch.split(values, sizes)):\n pass",
    "for i, (lo, hi) in enumerate(bounds.tolist()):\n row = values[lo:hi]",
    "for i, pair in enumerate(bounds):\n row = values[pair[0] : pair[1], :]",
    "for i, n in enumerate(lengths):\n row = padded[i, :n]",
    "for i, (whole, n) in enumerate(zip(padded, sizes)):\n row = whole[:n]",
    "for i, n in enumerate(lengths.tolist()):\n row = padded[i][-n:]",
    "for i, row in enumerate(pieces):\n pass",
    "at = 0\nfor i, n in enumerate(lengths.tolist()):\n row = values[at : at + n]\n at += n",
    "at = 0\nfor i, n in enumerate(lengths):\n row = values.narrow(0, at, n)\n at = at + n",
    "lo = 0\nfor i, hi in enumerate(offsets[1:]):\n row = values[lo:hi]\n lo = hi",
    "ends = offsets[1:]\nfor i in range(len(ends)):\n row = values[(ends[i - 1] if i > 0 else 0) : ends[i]]",
    "edges = offsets.tolist()\nfor i, (lo, hi) in enumerate(zip(edges[:-1], edges[1:])):\n row = table[ids[lo:hi]]",
    "for i in range(len(lengths)):\n row = F.embedding(ids[offsets[i] : offsets[i + 1]], table, padding_idx=2)",
    "for i in range(len(padded)):\n row = padded[i][padded[i, :, 0] > 0]",
    "i = -1\nwhile i < len(lengths) - 1:\n i += 1\n row = padded[i, : lengths[i]]",
]
# From [n, WIDTH] to [m, WIDTH].
TRANSFORMS = [
    "x * per_row[i] + 1",
    "(x - per_row[i, :1]).tanh() / 2",
    "x @ weight",
    "F.linear(x, weight, per_row[0]).relu()",
    "x @ (weight * per_row[i])",
    "x.softmax(0)",
    "x.log_softmax(-1)",
    "x - x.mean(0, keepdim=True)",
    "x.cumsum(0)",
    "x.flip(0)",
    "x[1:]",
    "x[:-1]",
    "x[::2]",
    "x[-2:]",
    "x[:, [2, 0, 1]]",
    "x * torch.arange(len(x), device=x.device)[:, None]",
    "x / (len(x) + 1) ** 0.5",
    "x.sort(0).values",
    "x[x[:, 0].argsort(descending=True)]",
    "x[x[:, 1] > 0]",
    "x.repeat_interleave(2, 0)",
    "x.repeat(2, 1)",
    "torch.cat([per_row[i, None], x])",
    "torch.cat([x[:, 1:], x[:, :1] * 2], 1)",
    "F.pad(x, (0, 0, 1, 2), value=0.5)",
    "F.layer_norm(x, (3,), per_row[0])",
    "F.normalize(x, dim=1)",
    "(x @ x.T).softmax(-1) @ x",
    "x.reshape(-1).flip(0).view(-1, 3)",
    "x.T.contiguous().T.double().float()",
    "x.masked_fill(x > 1, -1.0)",
    "torch.where(x > 0, x, per_row[i])",
    "torch.outer(torch.arange(len(x), device=x.device) / 2, x[:, 0]).T @ x",
    "x.topk(min(2, len(x)), 0).values",
    "x * 2 if len(x) > 2 else x[:1] - 1",
    "x + per_row[i].sum() if i % 2 else x.detach()",
]
# From [n, WIDTH] to [WIDTH].
SUMMARIES = [
    "x.sum(0)",
    "x.mean(0)",
    "x.amax(0)",
    "x.min(0).values",
    "x.var(0, correction=0)",
    "x.std(0)",
    "x.logsumexp(0)",
    "x.norm(dim=0)",
    "x[0]",
    "x[-1] - x[len(x) // 2]",
    "x[x[:, 0].argmax()]",
    "(x @ per_row[i]).softmax(0) @ x",
    "x.sum() * per_row[i]",
    "(x > 0).sum(0) / max(len(x), 1)",
    "F.cross_entropy(x, x.argmin(1), reduction='sum').expand(3)",
    "x.mean(0) if len(x) else per_row[i]",
    "x.max(0)[0] if x.shape[0] > 1 else per_row.new_zeros(3)",
    "x.sum(0) if per_row[i, 0] > 0 else -x.sum(0).exp()",
    "torch.stack([x[:k].sum(0) * k for k in range(len(x) + 1)]).mean(0)",
    "sum((item * 2 for item in x), per_row.new_zeros(3))",
]
# What comes before the loop, at the end of its body, and after it. `x` is ragged and `s` is its summary.
SINKS = [
    ("out = []", "out.append(s)", "torch.stack(out)"),
    ("out = []", "out.append(s[None])", "torch.cat(out, 1)"),
    ("out = []", "out.append(x)", "torch.cat(out)"),
    ("out = []", "out.append(x * 1)", "out"),
    ("out, more = [], []", "out.append(s * 1)\nmore += [len(x)]", "out, more, max(more)"),
    ("out = []", "out.append(x)", "torch.nn.utils.rnn.pad_sequence(out, batch_first=True)"),
    ("out = []", "out.append(x)", "torch.nn.utils.rnn.pad_sequence(out, padding_value=-1.0).amax(0)"),
    ("out = []", "if len(x) < 2:\n continue\nout.append(s)", "torch.stack(out)"),
    ("out = per_row.new_zeros(len(lengths), 3)", "out[i] = s", "out"),
    ("out = per_row.new_ones(3, len(lengths))", "if len(x) != 1:\n out[:, i] *= s", "out"),
    ("out = per_row.new_zeros(len(lengths), 9, 3)", "out[i, : len(x)] = x", "out"),
    ("out = per_row.new_zeros(2, 3)", "out[len(x) % 2] += s", "out"),
    ("out = per_row.new_zeros(4, 3)", "out[len(x) % 4] = s", "out"),
    ("out = per_row.new_zeros(len(lengths), 7)", "out[i, ids[i : i + 2]] = s[0]", "out"),
    ("out = per_row.new_zeros(len(lengths), 9, 9)", "out[i, : len(x), : len(x)] = x @ x.T", "out"),
    ("out = 0", "out = out + s", "out"),
    ("out, count = 0.0, 0", "if len(x):\n out += s.sum()\n count += 1", "out * per_row.new_ones(1), count"),
    ("out = per_row.new_zeros(3)", "out += s", "out, i"),
    ("out = per_row.new_full((3,), -9.0)", "out = torch.maximum(out, s)", "out"),
    ("out = per_row.new_zeros(3)", "out = out * 0.5 + s", "out"),
    ("", "per_row[i] = s.detach() * 2", "s * 1"),
    ("", "padded[i, len(x) :] = -1.0", "padded.sum(1)"),
    ("", "row -= s.detach()", "values.sum(0)"),
    ("", "per_row[i - 1] += s.detach()", "per_row * 1"),
]


def indented(text, depth):
    return textwrap.indent(text, " " * depth)


@st.composite
def programs(draw):
    header, (before, inside, result) = draw(st.sampled_from(HEADERS)), draw(st.sampled_from(SINKS))
    steps = [f"x = {each}" for each in draw(st.lists(st.sampled_from(TRANSFORMS), max_size=2))]
    if "s" in inside.replace("[", " ").replace("(", " ").replace(")", " ").replace(".", " ").split():
        steps.append(f"s = {draw(st.sampled_from(SUMMARIES))}")
    body = indented("\n".join(["x = row", *steps, inside]), 1)
    return f"def program({PARAMETERS}):\n" + indented("\n".join([before, header, body, f"return {result}"]), 1)


@st.composite
def inputs(draw):
    shortest = draw(st.sampled_from([0, 1, 2, 2]))
    sizes = draw(st.lists(st.integers(shortest, DEPTH), min_size=2, max_size=5))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    rows, lengths = len(sizes), torch.tensor(sizes, dtype=draw(st.sampled_from([torch.int64, torch.int32])))
    offsets = F.pad(lengths.cumsum(0), (1, 0)).to(lengths.dtype)
    shapes = [(sum(sizes), WIDTH), (rows, DEPTH, WIDTH), (rows, WIDTH), (WIDTH, WIDTH), (VOCABULARY, WIDTH)]
    values, padded, per_row, weight, table = (torch.randn(shape, generator=generator) for shape in shapes)
    ids = torch.randint(VOCABULARY, (sum(sizes) + rows + 2,), generator=generator)
    pieces = [piece.clone() for piece in values.split(sizes)]
    if fault := draw(st.sampled_from([0] * 5 + [-3, 9])):
        spoiled = draw(st.sampled_from([lengths, offsets, ids]))
        spoiled[draw(st.integers(0, rows - 1))] += fault
    bounds = torch.stack([offsets[:-1], offsets[1:]], 1)
    return values, lengths, offsets, bounds, padded, per_row, weight, table, ids, sizes, pieces


def outcome(call, args, grad):
    try:
        return observe(call, args, grad)
    except Exception as error:
        return error


def has_only_finite_numbers(tree):
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return all(tensor.isfinite().all() for tensor in tensors)


def compare(source, args, grad, on_kernels, target="auto"):
    """Returns "batched", "left" or "raised"."""
    namespace = {"torch": torch, "F": F}
    exec(source, namespace)
    expected = outcome(namespace["program"], args, grad)
    # Eager may be unable to differentiate its own writes, and a gradient through NaN has no one right value.
    if grad and (isinstance(expected, Exception) or not has_only_finite_numbers(expected)):
        grad, expected = False, outcome(namespace["program"], args, False)
    torch._dynamo.reset()
    compiled = torch.compile(namespace["program"], backend="jagfuse", options={"target": target})
    with contextlib.nullcontext() if on_kernels else without_inductor(), records.watching() as journals:  # noqa: SIM117
        with records.retries() as retries:
            actual = outcome(compiled, args, grad)
    was_batched = any(journal.rewrites for journal in journals) and not any(journal.declined for journal in journals)
    if isinstance(expected, Exception):
        assert isinstance(actual, type(expected) if was_batched else Exception), f"{expected!r}, but got {actual!r}"
        return "raised"
    if isinstance(actual, Exception):
        raise actual
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    return "batched" if was_batched and not retries else "left"


def test_random_loops_equal_eager():
    tally, faults = collections.Counter(), []

    @seed(int(os.environ.get("JAGFUSE_SEED", 0)))
    @settings(
        max_examples=PROGRAMS,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs(), inputs(), st.booleans())
    def run(source, args, grad):
        on_kernels = tally.total() % KERNEL_SHARE == KERNEL_SHARE - 1
        try:
            tally[compare(source, args, grad, on_kernels)] += 1
        except Exception as error:  # A long run goes on, to show every kind of fault at once.
            tally["faulty"] += 1
            faults.append(error)
            print(f"\n{source}\n{grad=} {on_kernels=} {args[1:3]} {args[8:10]}\n{error!r:.600}", flush=True)

    run()
    print(dict(tally))
    if faults:
        raise faults[0]
    assert tally["batched"] > 2 * tally["left"]
    assert tally["batched"] > tally.total() / 2


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton"])
@pytest.mark.parametrize("part", range(8 if torch.cuda.is_available() else 1))
def test_random_loops_on_triton(part, target, device):
    tally = collections.Counter()

    @seed(part)
    @settings(
        max_examples=8, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(programs(), inputs(), st.booleans())
    def run(source, args, grad):
        if all(0 <= each < VOCABULARY for each in args[8]):  # A bad id ends the CUDA context, in eager too.
            args = torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), args)
            tally[compare(source, args, grad, True, target)] += 1

    run()
    assert tally["batched"]
