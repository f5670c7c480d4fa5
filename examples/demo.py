"""Scores every paragraph of Python's help against every other help topic, with two plain loops.

python examples/demo.py
"""

import time
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from corpus import passages
from torch import Tensor, nn

import jagfuse


class RelatedTopics(nn.Module):
    """Paragraph `i` is `words[offsets[i] : offsets[i + 1]]`. The weights are random."""

    def __init__(self, vocabulary: int, topics: int, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.query = nn.Parameter(torch.randn(width) / width**0.5)
        self.head = nn.Linear(width, topics)

    def forward(self, words: Tensor, offsets: Tensor, own_topic: Tensor) -> Tensor:
        pooled = []
        for i in range(len(offsets) - 1):  # the pooling loop
            vectors = self.embedding(words[offsets[i] : offsets[i + 1]])
            pooled.append(torch.softmax(vectors @ self.query, 0) @ vectors)
        logits = self.head(torch.stack(pooled))
        for i, _ in enumerate(logits):  # the masking loop
            logits[i] -= own_topic[i] * 1e12
        return logits.softmax(1)


def numbered(names: list[str]) -> Tensor:
    """Equal names get equal numbers, counted from 0."""
    numbers: dict[str, int] = {}
    return torch.tensor([numbers.setdefault(name, len(numbers)) for name in names])


def model_and_inputs(device: str, paragraphs: int | None = None) -> tuple[nn.Module, tuple[Tensor, ...]]:
    chosen = passages()[:paragraphs]
    texts = [paragraph.text.lower().split() for paragraph in chosen]
    words, lengths = numbered([word for text in texts for word in text]), torch.tensor([len(text) for text in texts])
    own_topic = F.one_hot(numbered([paragraph.topic for paragraph in chosen])).float()
    model = RelatedTopics(int(words.max()) + 1, own_topic.shape[1])
    return model.to(device), tuple(each.to(device) for each in (words, F.pad(lengths.cumsum(0), (1, 0)), own_topic))


def best_time(call: Callable[..., Tensor], args: tuple[Tensor, ...]) -> float:
    """Reading an element waits for a GPU."""
    return min(timeit.repeat(lambda: call(*args)[0, 0].item(), number=1, repeat=20))


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model, args = model_and_inputs("cuda" if torch.cuda.is_available() else "cpu")
    lengths = args[1].diff()
    print(f"{len(lengths)} paragraphs of {lengths.min()} to {lengths.max()} words (median {lengths.median()})\n")

    compiled = torch.compile(model, backend="jagfuse")
    start = time.perf_counter()
    result = compiled(*args)
    first_call = time.perf_counter() - start
    print(jagfuse.explain(compiled, *args))

    expected = model(*args)
    print(f"\nlargest difference from eager: {(result - expected).abs().max():.1e}")
    torch.testing.assert_close(result, expected)

    eager, fused = best_time(model, args), best_time(compiled, args)
    print(f"eager    {eager * 1e3:7.2f} ms (best of 20 calls)")
    print(f"jagfuse  {fused * 1e3:7.2f} ms, {eager / fused:.0f}x as fast, after a first call of {first_call:.1f} s")


if __name__ == "__main__":
    main()
