"""Teaches jagfuse to batch a loop that calls an operator of your own.

    python examples/custom_rule.py

`values` is `[total, D]`, cut into rows by `lengths`. The loop shifts each row by its own `centre`, and clips it.
"""

import torch
from torch import Tensor

import jagfuse


@torch.library.custom_op("example::clipped_offsets", mutates_args=())
def clipped_offsets(items: Tensor, centre: Tensor, limit: float) -> Tensor:
    """`items` is `[n, D]`, and `centre` is `[D]`."""
    return (items - centre).clamp(-limit, limit)


@clipped_offsets.register_fake
def _(items: Tensor, centre: Tensor, limit: float) -> Tensor:
    return items.new_empty(items.shape)


def pool(values: Tensor, lengths: Tensor, centres: Tensor) -> Tensor:
    pooled = []
    for row, centre in zip(values.split(lengths.tolist()), centres, strict=True):
        pooled.append(clipped_offsets(row, centre, 0.5).sum(0))
    return torch.stack(pooled)


@jagfuse.batching_rule(clipped_offsets)
def clipped_offsets_of_all_rows(items: jagfuse.Rows | Tensor, centre: jagfuse.Rows | Tensor, limit: float):
    if not isinstance(items, jagfuse.Rows) or items.lengths is None:
        return NotImplemented
    if isinstance(centre, jagfuse.Rows):
        centre = jagfuse.ops.segment_broadcast(centre.values, items.lengths, items.values.shape[0])
    return jagfuse.Rows((items.values - centre).clamp(-limit, limit), items.lengths)


def main() -> None:
    lengths = torch.randint(0, 20, (64,))
    arguments = torch.randn(int(lengths.sum()), 8), lengths, torch.randn(64, 8)
    # `verify` compares the rule with the loop, and `strict` fails if the loop is not batched.
    compiled = torch.compile(pool, backend="jagfuse", options={"verify": True, "strict": True})
    torch.testing.assert_close(compiled(*arguments), pool(*arguments))
    print(jagfuse.explain(compiled, *arguments))


if __name__ == "__main__":
    main()
