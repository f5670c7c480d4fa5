"""The modules that `shard` turns a bag and an embedding into. Pickled models name this file."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from jagfuse import capture
from jagfuse.ir.compat.distributed import local_part
from jagfuse.ir.exchange import Sharding, sharded_bag, sharded_feature
from jagfuse.ir.options import Options
from jagfuse.ir.tables import Plan, Result, Table
from jagfuse.kernels.distributed.lookup import ShardedLookup
from jagfuse.kernels.tables.shards import own_part, spread_like

torch.compiler.allow_in_graph(sharded_bag)


@torch.compiler.assume_constant_result
def _is_traced_for_jagfuse() -> bool:
    return capture.is_hooked()


class ShardedTable(nn.Module):
    """A table whose weight is a DTensor. Every rank must call it, each with a batch of its own."""

    weight: Any
    padding_idx: int | None
    _table_name: str
    _group_name: str
    _average_gradients: bool

    def _look_up(self, ids: Tensor, offsets: Tensor | None, factors: Tensor | None, mode: str, closed: bool) -> Tensor:
        if torch.compiler.is_dynamo_compiling() and _is_traced_for_jagfuse():
            sharing = self._table_name, self._group_name, self._average_gradients
            return sharded_bag(self.weight, ids, offsets, factors, mode, closed, self.padding_idx, *sharing)
        return self._alone(ids, offsets, factors, mode, closed)

    @torch.compiler.disable
    def _alone(self, ids: Tensor, offsets: Tensor | None, factors: Tensor | None, mode: str, closed: bool) -> Tensor:
        feature = sharded_feature(ids, offsets, factors, mode, closed, self.padding_idx)
        table = Table(self._table_name, self.weight.shape[1], self.weight.dtype)
        plan = Plan((table,), (feature,), (Result(1, table.dtype),))
        operands = [tensor for tensor in (self.weight, ids, offsets, factors) if tensor is not None]
        return _lookup(plan, Sharding(self._group_name, self._average_gradients), self.weight.device).run(operands)[0]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws this rank's part from N(0, 1). Ranks that were seeded alike get the same only for the same part."""
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        if (own := own_part(self.weight)) is None:
            return
        part, (rows, columns) = local_part(self.weight), own
        part.normal_(generator=torch.Generator(part.device).manual_seed(seed + rows.start + columns.start))
        if self.padding_idx is not None and rows.start <= self.padding_idx < rows.stop:
            part[self.padding_idx - rows.start] = 0

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Also takes a whole table, or one that is spread otherwise."""
        saved = state_dict.get(key := f"{prefix}weight")
        if isinstance(saved, Tensor) and saved.shape == self.weight.shape:
            state_dict[key] = spread_like(self.weight, saved.detach())
        super()._load_from_state_dict(state_dict, prefix, *args)


class ShardedEmbeddingBag(ShardedTable, nn.EmbeddingBag):
    """An `nn.EmbeddingBag` whose weight is a DTensor. Every rank must call it, each with a batch of its own."""

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if input.dim() != 1 + (offsets is None):
            raise ValueError(f"table {self._table_name!r} takes 1-D ids with offsets, or 2-D ids without")
        if per_sample_weights is not None and self.mode != "sum":
            raise NotImplementedError(f"table {self._table_name!r} has mode {self.mode!r}; sample weights need 'sum'")
        return self._look_up(input, offsets, per_sample_weights, self.mode, self.include_last_offset)


class ShardedEmbedding(ShardedTable, nn.Embedding):
    """An `nn.Embedding` whose weight is a DTensor. A rank asks for each of its distinct ids once."""

    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input.flatten(), None, None, "sum", False).view(*input.shape, self.embedding_dim)


@functools.lru_cache(maxsize=4096)
def _lookup(plan: Plan, sharding: Sharding, device: torch.device) -> ShardedLookup:
    return ShardedLookup(plan, sharding, Options(), device)
