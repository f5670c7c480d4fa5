"""Trains a small sequential recommender, written as a loop over users, once in eager and once compiled.

python examples/recommender.py [--steps N]

Each user wanders along a ring of items, at a pace of their own. The model learns to name the next item.
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import jagfuse

ITEMS, WIDTH, HEADS, USERS, LONGEST = 200, 64, 2, 128, 200


class Recommender(nn.Module):
    """One block of causal self-attention, as in SASRec."""

    def __init__(self) -> None:
        super().__init__()
        self.items, self.places = nn.Embedding(ITEMS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.project, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)
        self.predict = nn.Linear(WIDTH, ITEMS)

    def forward(self, clicks: Tensor, lengths: Tensor) -> Tensor:
        losses = []
        for history in clicks.split(lengths.tolist()):
            seen, following = history[:-1], history[1:]
            x = self.items(seen) + self.places(torch.arange(len(seen), device=seen.device))
            q, k, v = (part.view(-1, HEADS, WIDTH // HEADS).transpose(0, 1) for part in self.project(x).chunk(3, dim=1))
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).reshape(-1, WIDTH)
            losses.append(F.cross_entropy(self.predict(self.norm(x + mixed)), following))
        return torch.stack(losses).mean()


def draw_batch() -> tuple[Tensor, Tensor]:
    lengths = (torch.randn(USERS).exp() * 15).long().clamp(2, LONGEST)
    walks = [torch.randint(ITEMS, ()) + torch.randint(1, 4, ()) * torch.arange(length) for length in lengths.tolist()]
    return torch.cat(walks) % ITEMS, lengths


def train(
    model: nn.Module, loss_of: Callable[..., Tensor], batches: list[tuple[Tensor, Tensor]]
) -> tuple[Tensor, float]:
    """The loss of each step, and the median seconds that one takes."""
    optimizer, losses, seconds = torch.optim.Adam(model.parameters(), lr=0.01), [], []
    for batch in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        (loss := loss_of(*batch)).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return torch.tensor(losses), torch.tensor(seconds).median().item()


def main(steps: int) -> None:
    torch.manual_seed(0)
    eager, batches = Recommender(), [draw_batch() for _ in range(steps)]
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, backend="jagfuse")
    print(jagfuse.explain(compiled, *batches[0]))
    (expected, eager_seconds), (losses, seconds) = train(eager, eager, batches), train(twin, compiled, batches)
    print(f"\nloss {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps")
    print(f"largest difference from eager's losses: {(losses - expected).abs().max():.1e}")
    print(f"a step takes {1000 * eager_seconds:.0f} ms in eager, and {1000 * seconds:.0f} ms compiled")
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    main(**vars(parser.parse_args()))
