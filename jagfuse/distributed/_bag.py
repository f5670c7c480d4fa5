"""The module that `shard` turns a bag into."""

import functools

import torch
from torch import Tensor, nn

from jagfuse import capture
from jagfuse.ir.compat.distributed import group_named, local_part
from jagfuse.ir.exchange import Sharding, sharded_bag
from jagfuse.ir.options import Options
from jagfuse.ir.tables import Feature, Plan, Result, Table
from jagfuse.kernels.distributed.lookup import ShardedLookup
from jagfuse.kernels.tables.shards import first_row

torch.compiler.allow_in_graph(sharded_bag)


@torch.compiler.assume_constant_result
def _is_traced_for_jagfuse() -> bool:
    return capture.is_hooked()


class ShardedEmbeddingBag(nn.EmbeddingBag):
    """An `nn.EmbeddingBag` whose weight is a DTensor. Every rank must call it, each with a batch of its own."""

    _table_name: str
    _group_name: str
    _average_gradients: bool

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if input.dim() != 1 + (offsets is None):
            raise ValueError(f"table {self._table_name!r} takes 1-D ids with offsets, or 2-D ids without")
        if per_sample_weights is not None and self.mode != "sum":
            raise NotImplementedError(f"table {self._table_name!r} has mode {self.mode!r}; sample weights need 'sum'")
        if torch.compiler.is_dynamo_compiling() and _is_traced_for_jagfuse():
            pooling = self.mode, self.include_last_offset, self.padding_idx
            sharing = self._table_name, self._group_name, self._average_gradients
            return sharded_bag(self.weight, input, offsets, per_sample_weights, *pooling, *sharing)
        return self._alone(input, offsets, per_sample_weights)

    @torch.compiler.disable
    def _alone(self, ids: Tensor, offsets: Tensor | None, factors: Tensor | None) -> Tensor:
        feature = Feature.of_bag(self.mode, offsets, self.include_last_offset, factors, self.padding_idx)
        table = Table(self._table_name, self.embedding_dim, self.weight.dtype)
        plan = Plan((table,), (feature,), (Result(1, table.dtype),))
        sharding, ranks = Sharding(self._group_name, self._average_gradients), group_named(self._group_name).size()
        operands = [tensor for tensor in (self.weight, ids, offsets, factors) if tensor is not None]
        return _lookup(plan, sharding, ranks, self.weight.device).run(operands)[0]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws this rank's block from N(0, 1). Ranks that were seeded alike still get different rows."""
        block, start = local_part(self.weight), first_row(self.weight)
        seed = int(torch.randint(1 << 62, (), device="cpu")) + start
        block.normal_(generator=torch.Generator(block.device).manual_seed(seed))
        if self.padding_idx is not None and 0 <= self.padding_idx - start < len(block):
            block[self.padding_idx - start] = 0


@functools.lru_cache(maxsize=4096)
def _lookup(plan: Plan, sharding: Sharding, ranks: int, device: torch.device) -> ShardedLookup:
    """`ranks` is in the key since a later process group can have the same name."""
    return ShardedLookup(plan, sharding, Options(), device)
