"""Models for exports and packages. Each of `PROGRAMS` gives a model, and a way to draw a request of some rows."""

import torch
import torch.nn.functional as F
from torch import nn

from jagfuse.inference import quantize


def rows(count, shortest=1):
    lengths = torch.randint(shortest, 9, (count,))
    return torch.randn(int(lengths.sum()), 8), lengths


def pieces(values, lengths):
    return values.split(lengths.tolist())


def sums(values, lengths):
    return torch.stack([row.sum(0) for row in pieces(values, lengths)])


class Ranker(nn.Module):
    """A loop with a table in it, bags of each kind beside it, and a lookup that is left to Inductor."""

    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(50, 8), nn.Linear(8 + 8 + 5 + 8, 1)
        self.bags = nn.ModuleList(
            [
                nn.EmbeddingBag(50, 8, mode="max", include_last_offset=True, padding_idx=3),
                nn.EmbeddingBag(50, 5, padding_idx=2),
            ]
        )
        self.register_buffer("biases", torch.randn(30, 64), persistent=False)

    def forward(self, ids, offsets, query, tags):
        pooled, averaged = [], []
        for i in range(len(query)):
            own = ids[offsets[i] : offsets[i + 1]]
            pooled.append(torch.softmax(self.items(own) @ query[i], 0) @ self.items(own))
            averaged.append(self.bags[1](own[None])[0])
        features = [torch.stack(pooled), self.bags[0](ids, offsets), torch.stack(averaged), query]
        return {"score": self.head(torch.cat(features, 1)), "bias": self.biases[tags].tanh()}


def request(count):
    offsets = F.pad(torch.randint(1, 9, (count,)).cumsum(0), (1, 0))
    return torch.randint(50, (int(offsets[-1]),)), offsets, torch.randn(count, 8), torch.randint(-30, 30, (count, 3))


class Encoder(nn.Module):
    """The positions are a slice of a longer table, and the mask is not known to be as long as the ids."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16), nn.Parameter(torch.randn(64, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation=F.silu, batch_first=True)

    def forward(self, ids, mask):
        states = self.layer(self.words(ids) + self.places[: ids.shape[1]], src_key_padding_mask=~mask)
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def padded(count):
    mask = torch.arange(length := 5 + count % 4) < torch.randint(1, length + 1, (count, 1))
    return torch.randint(20, mask.shape), mask


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(30, 8, include_last_offset=True) for _ in range(3))

    def forward(self, values, lengths):
        features = zip(self.bags, values.split(lengths.sum(1).tolist()), lengths)
        return torch.cat([bag(ids, F.pad(own.cumsum(0), (1, 0))) for bag, ids, own in features], 1)


def keyed(count):
    lengths = torch.randint(4, (3, count))
    return torch.randint(30, (int(lengths.sum()),)), lengths


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, tokens, chosen):
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            places = torch.where(chosen == number)[0]
            result[places] = expert(tokens[places])
        return result


def experts(width):
    return Experts(width), lambda count: (torch.randn(3 * count, width), torch.randint(4, (3 * count,)))


def running(values, lengths):
    return torch.cat([row.cumsum(0) + (row @ row.T).T.softmax(1) @ row for row in pieces(values, lengths)])


def until_large(values, lengths):
    states = []
    for row in pieces(values, lengths):
        state = torch.zeros(8)
        for item in row:
            state = torch.tanh(state + item)
            if state[0] > 0.8:
                break
        states.append(state)
    return torch.stack(states)


def clearing(scores, lengths):
    for i in range(len(scores)):
        scores[i, lengths[i] :] = 0
    return scores.sum(1)


PROGRAMS = {
    "ranker": lambda: (Ranker().eval(), request),
    "8 bits": lambda: (quantize(Ranker()), request),
    "4 bits": lambda: (quantize(Ranker(), bits=4), request),
    "padding": lambda: (Encoder().eval(), padded),
    "keyed": lambda: (Keyed(), keyed),
    "experts": lambda: experts(16),
    "large experts": lambda: experts(256),
    "pairs and scans": lambda: (running, rows),
    "state": lambda: (until_large, lambda count: rows(count, shortest=0)),
    "in place": lambda: (clearing, lambda count: (torch.randn(count, 9 + count % 3), rows(count)[1])),
}


def assert_serves(served, model, draw, counts=(1, 2, 7, 40)):
    """The results and the arguments afterwards are eager's, for each number of rows."""
    for args in map(draw, counts):
        copies = [each.clone() for each in args]
        with torch.no_grad():
            torch.testing.assert_close((served(*copies), copies), (model(*args), [*args]), rtol=1e-4, atol=1e-4)
