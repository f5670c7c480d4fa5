"""Embedding tables sharded over the ranks of a process group, by a plan."""

from jagfuse.distributed._bag import ShardedEmbedding, ShardedEmbeddingBag
from jagfuse.distributed._plan import ShardingPlan
from jagfuse.distributed._planner import make_plan
from jagfuse.distributed._shard import shard
from jagfuse.ir.exchange import ProtocolError

__all__ = ["ProtocolError", "ShardedEmbedding", "ShardedEmbeddingBag", "ShardingPlan", "make_plan", "shard"]
