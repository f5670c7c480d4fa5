"""Random programs with a loop over rows, and their arguments. Each is made from its number alone."""

import random
import re
import textwrap
from dataclasses import dataclass

import torch
import torch.nn.functional as F

WIDTH, DEPTH, VOCABULARY = 3, 6, 7
PARAMETERS = "values, lengths, offsets, bounds, padded, per_row, weight, table, ids, sizes, pieces"

# Work with no loop, which the passes see too.
PRELUDES = [
    *[""] * 6,
    "values = F.linear(torch.cat([values, values]), weight)[: len(values)]",
    "weight = F.linear(padded[:, 0].repeat(2, 1), padded[:, 0].repeat(2, 1))[:3, :3]",
    "per_row = torch.embedding(table, ids.clamp(0, 6))[: len(per_row)]",
    "per_row = per_row * torch.rand(per_row.shape, device=per_row.device)",
]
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
    "with torch.no_grad():\n rows = values.split(lengths.tolist())\nfor i, row in enumerate(rows):\n pass",
    "for i, row in enumerate(pieces):\n if not row.requires_grad:\n  row = row * 2",
    "values.mul_(2)\nfor i, row in enumerate(pieces):\n pass",
    "for i in range(len(lengths)):\n row = torch.embedding(table, ids[offsets[i] : offsets[i + 1]])",
    "for i in range(len(padded)):\n row = padded[i][(padded[i, :, 1] > 0).byte()]",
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
    "x / (x.norm().item() + 1)",
    "x * float(per_row[i, 0]) ** 2",
    "x * len(x) ** -0.5",
    "x + ids[i].item() * 2**61 % 5",
    "x * max(0.5, x.mean().item())",
    "x * (len(x) if per_row[i, 0] > 0 else 0.5)",
    "(x * x).sum(1, keepdim=True) ** 0.5 * per_row[i]",
    "x / x.norm(dim=1, keepdim=True)",
    "constant(lambda: x.exp()) * x",
    "x.contiguous().mul_(1).to(x.dtype)",
    "torch.add(other=x, input=per_row[i], alpha=2)",
    "(x * 9).to(torch.int8).mul(50) * x",
    "F.linear(x, x[:1].expand(3, 3))",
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
    "torch.sum(input=x, axis=0)",
    "F.linear(x.mean(0), weight)",
    "x.mean(0) * per_row[0]",
    "(x @ per_row[i]).amax() * per_row[0]",
    "x.sign().amax(0) + x.round().max(0).values",
]
# A summary can also be a loop over the items of `x`, which carries `h`, of [WIDTH], and the number `k`.
STARTS = ["per_row.new_zeros(3)", "per_row[i]", "weight[0]", "x.sum(0)", "0.5"]
STEPS = [
    "for t, item in enumerate(x):\n pass",
    "for t in range(len(x)):\n item = x[t]",
    "for t in reversed(range(len(x))):\n item = x[t]",
    "for t in range(1, len(x)):\n item = x[t] - x[t - 1]",
    "for t in range(4):\n item = padded[i, t]",
    "t = -1\nwhile t < len(x) - 1:\n t += 1\n item = x[t]",
    "t = len(x)\nwhile t > 0:\n t -= 1\n item = x[t]",
]
UPDATES = [
    "h = 0.9 * h + item",
    "h = h + item",
    "h = item",
    "h = torch.tanh((h * item) @ weight + item)",
    "h = torch.maximum(h + item, item)",
    "h = ((h + item)[:, None] + weight).max(0).values",
    "h = (h - item).softmax(0) * k",
    "h = h * item.sigmoid() + table[ids[t]]",
    "h = table[(h + item).argmax()] + item",
    "h = (h + item).detach() * item",
    "h = h / (t + 1) + item",
    "h = h + item\nk = k * 3 % 7 + int(item[0] > 0)",
    "h = (h + item) * 0.5\nk += 1",
    "h = h + item\nif h.sum() > 0:\n h = h * 0.5\n k = t",
    "if item[0] > 0:\n h = h * item\nelse:\n h = h - item",
    "trail[t + 1] = trail[t] * 0.5 + item\nh = h + item",
    "h = h * 0.5 + item\nif item[1] > 0:\n trail[k % 7] = h\n k += 1",
    "h = h * 0.5 + item\nkept.append(h)",
]
EXITS = [
    *[""] * 5,
    "if item[0] > 0.5:\n break",
    "if item[2] < 0:\n continue",
    "if (h + item).sum() > 1:\n break",
    "if k > 2:\n k = -1\n break",
    "if item[1] > 0.5:\n return item * t",
    "if t > 2:\n return h + item",
]
ENDINGS = ["h + per_row[i]", "h * k * per_row[0]", "trail.sum(0) + h", "torch.stack(kept).mean(0) + h"]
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
    ("out = []", "out.append(s)", "torch.stack([each for each in out if not each[0].isnan()] + [per_row[0]])"),
    ("out = []", "out.append(s * 1)", "out[0] + out[-1]"),
    ("out = []", "out.append(s.sum().sign() + 0 * s[0])", "max(out)"),
    ("out = []", "out.append(len(x) if len(x) < 6 else 0.5)", "torch.tensor(out)"),
    (
        "out, more = [], []",
        "s = s * 1\nout.append(s)\nmore.append(s)",
        "[each.mul_(2) for each in out], torch.stack(more)",
    ),
    ("out = []", "out.append(s * 1 if len(x) > 1 else per_row.new_zeros(3))", "out"),
    ("out = 0.0", "if len(x) < 2:\n continue\nout = out + s", "out"),
    ("out = 0.0", "m = s[0].item()\nif m != m:\n continue\nout += m", "out"),
    ("out = per_row.new_full((3,), -9.0)", "out = torch.maximum(out, s.round() + 0 * s)", "out"),
]
# These carry state from row to row, or stop early.
SERIAL_SINKS = [
    ("out, h0 = [], weight[1]", "h0 = torch.tanh(h0 @ weight + s)\nout.append(h0)", "torch.stack(out)"),
    ("out, old = [], weight[1]", "out.append(old * s)\nold = old * 0.5 + s", "torch.stack(out)"),
    ("out = per_row.new_zeros(len(lengths) + 1, 3)", "out[i + 1] = out[i] * 0.5 + s", "out"),
    ("out = weight.clone()", "out[len(x) % 3] = out[len(x) % 3] * 0.5 + s", "out"),
    ("out, at0 = per_row.new_zeros(len(lengths), 3), 0", "if s[0] > 0:\n out[at0] = s\n at0 += 1", "out, at0"),
    ("out = []", "out.append(s)\nif len(x) == 3:\n break", "torch.stack(out)"),
    ("out = per_row.new_zeros(3)", "if out.sum() > 1:\n break\nout = out + s", "out, i"),
]


def constant(compute):
    with torch.no_grad():
        return compute()


def _indented(text):
    return textwrap.indent(text, " ")


def _recurrence(choose):
    statements = [choose.choice(UPDATES), choose.choice(EXITS)]
    choose.shuffle(statements)
    first = f"h, k, kept, trail = {choose.choice(STARTS)}, 1, [per_row[i] * 1], per_row.new_zeros(20, 3)"
    lines = [first, choose.choice(STEPS), _indented("\n".join(statements)), f"return {choose.choice(ENDINGS)}"]
    return "def summary(x, i):\n" + _indented("\n".join(lines))


@dataclass
class Program:
    number: int
    device: str = "cpu"
    state: float = 0.25
    """How likely it is to carry state."""

    def __post_init__(self):
        choose = random.Random(self.number)
        with_state = random.Random(f"state {self.number}")
        before, inside, result = choose.choice(SINKS)
        if with_state.random() < self.state / 2:
            before, inside, result = with_state.choice(SERIAL_SINKS)
        helper, steps = "", [f"x = {each}" for each in choose.choices(TRANSFORMS, k=choose.randrange(3))]
        if re.search(r"\bs\b", f"{inside} {result}"):
            steps.append(f"s = {choose.choice(SUMMARIES)}")
            if with_state.random() < self.state:
                helper, steps[-1] = _recurrence(with_state), "s = summary(x, i)"
        body = _indented("\n".join(["x = row", *steps, inside]))
        lines = [choose.choice(PRELUDES), helper, before, choose.choice(HEADERS), body, f"return {result}"]
        self.source = f"def program({PARAMETERS}):\n" + _indented("\n".join(filter(None, lines)))
        self.learns = choose.random() < 0.6

    def function(self):
        namespace = {"torch": torch, "F": F, "constant": constant}
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self, learns):
        """The same on each call, but new. Also gives the leaves that the floats are copies of."""
        choose, generator, leaves = random.Random(f"data {self.number}"), torch.Generator().manual_seed(self.number), []
        dtype = choose.choice([torch.float32] * 4 + [torch.float64])

        def floats(*shape, may_freeze=False):
            leaf = torch.randn(shape, generator=generator, dtype=dtype).to(self.device)
            is_frozen, is_transposed = may_freeze and choose.random() < 0.1, choose.random() < 0.1
            leaves.append(leaf.requires_grad_(learns and not is_frozen))
            return leaf.mT.contiguous().mT.clone() if is_transposed else leaf.clone()

        shortest = choose.choice([0, 1, 2, 2])
        sizes = [choose.randint(shortest, DEPTH) for _ in range(choose.randint(2, 5))]
        rows, lengths = (
            len(sizes),
            torch.tensor(sizes, dtype=choose.choice([torch.int64, torch.int64, torch.int32, torch.int16])),
        )
        offsets = F.pad(lengths.cumsum(0), (1, 0)).to(lengths.dtype)
        ids = torch.randint(VOCABULARY, (sum(sizes) + rows + 2,), generator=generator)
        if fault := choose.choice([0] * 10 + [-3, 9]):
            # On a GPU, a bad id ends the CUDA context in eager too.
            choose.choice([lengths, offsets] + [ids] * (self.device == "cpu"))[choose.randrange(rows)] += fault
        shapes = [(sum(sizes), WIDTH), (rows, DEPTH, WIDTH), (rows, WIDTH), (WIDTH, WIDTH), (VOCABULARY, WIDTH)]
        values, padded, per_row, weight, table = (floats(*shape, may_freeze=True) for shape in shapes)
        pieces = [floats(size, WIDTH, may_freeze=True) for size in sizes]
        if (aliasing := choose.random()) < 0.1:
            pieces = [values[sum(sizes[:k]) :][:size] for k, size in enumerate(sizes)]
        elif aliasing < 0.2:
            pieces[-1] = pieces[0]
        bounds = torch.stack([offsets[:-1], offsets[1:]], 1)
        place = self.device if choose.random() < 0.7 else "cpu"
        lengths, offsets, bounds, ids = lengths.to(place), offsets.to(place), bounds.to(place), ids.to(self.device)
        return (values, lengths, offsets, bounds, padded, per_row, weight, table, ids, sizes, pieces), leaves
