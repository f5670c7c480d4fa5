"""Trains a ranker that has a loop over users and three tables, and packages it for `serve.py`.

python examples/serving/train.py FOLDER

A user clicks an item if its topic is that of most of their history.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import jagfuse
from jagfuse.inference import quantize

ITEMS, TOPICS, TAGS, WIDTH = 400, 4, 50, 16


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.tags = nn.ModuleList(nn.EmbeddingBag(TAGS, WIDTH, mode=mode) for mode in ("sum", "mean"))
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, clicks: Tensor, offsets: Tensor, candidates: Tensor, tags: Tensor) -> Tensor:
        wanted, matches = self.items(candidates), []
        for i in range(len(candidates)):
            history = self.items(clicks[offsets[i] : offsets[i + 1]])
            matches.append((torch.softmax(history @ wanted[i] / WIDTH, 0) @ history) * wanted[i])
        return self.head(torch.cat([torch.stack(matches), *(bag(tags) for bag in self.tags)], 1))[:, 0]


def draw(users: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """A request, and whether each user clicks their candidate."""
    lengths, topics = torch.randint(1, 40, (users,)), torch.randint(TOPICS, (users,))
    clicks = TOPICS * torch.randint(ITEMS // TOPICS, (int(lengths.sum()),)) + topics.repeat_interleave(lengths)
    candidates = torch.randint(ITEMS, (users,))
    request = clicks, F.pad(lengths.cumsum(0), (1, 0)), candidates, torch.randint(TAGS, (users, 3))
    return request, (candidates % TOPICS == topics).float()


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = Ranker()
    compiled, optimizer = (
        torch.compile(model, backend="jagfuse", dynamic=True),
        torch.optim.Adam(model.parameters(), 0.02),
    )
    for _ in range(300):
        request, clicked = draw(256)
        optimizer.zero_grad()
        (loss := F.binary_cross_entropy_with_logits(compiled(*request), clicked)).backward()
        optimizer.step()
    print(f"trained to a loss of {loss.item():.3f}")

    served = quantize(model, bits=8)
    folder.mkdir(parents=True, exist_ok=True)
    print("wrote", jagfuse.package(served, draw(8)[0], folder / "ranker.pt2"))
    with torch.no_grad():
        cases = [(request, served(*request), clicked) for request, clicked in map(draw, (1, 7, 2000))]
    torch.save(cases, folder / "requests.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
