"""Puts what has been compiled into `torch.compiler.save_cache_artifacts()`, and finds it after the matching load.

The artifacts are of one of torch's own kinds, so that they load in a process that has not yet imported jagfuse.
"""

import contextlib
from pathlib import Path

from jagfuse.ir.compat.artifacts import loaded_artifacts, record_artifact
from jagfuse.kernels import cache


def record(name: str, content: bytes) -> None:
    """`name` must tell all that the content depends on."""
    record_artifact(_key(name), content)


def find(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return next(map(Path.read_bytes, loaded_artifacts(_key(name))), None)
    return None


def restore(path: Path) -> None:
    """Writes an entry of the cache, if it has been loaded under the entry's name."""
    if (content := find(path.name)) is not None:
        with cache.atomically(path) as scratch:
            scratch.write_bytes(content)


def _key(name: str) -> str:
    return f"j{cache.digest('jagfuse', name)}"
