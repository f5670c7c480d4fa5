"""Embedding bags sharded by rows over the ranks of a process group."""

from jagfuse.distributed._bag import ShardedEmbeddingBag
from jagfuse.distributed._shard import shard
from jagfuse.ir.exchange import ProtocolError

__all__ = ["ProtocolError", "ShardedEmbeddingBag", "shard"]
