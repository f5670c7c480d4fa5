"""The folder that keeps generated kernels between processes."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir as inductor_cache_dir

from jagfuse.ir.diagnostics import warn_once


def digest(*parts: str | bytes) -> str:
    data = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(data).hexdigest()[:32]


def folder() -> Path:
    """`$JAGFUSE_CACHE_DIR`, or a folder in Inductor's cache. Its files get run, so it must be ours alone."""
    try:
        path = Path(os.environ.get("JAGFUSE_CACHE_DIR") or Path(inductor_cache_dir(), "jagfuse"))
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            path.chmod(stat.S_IMODE(status.st_mode) & stat.S_IRWXU)
    except OSError as error:
        return temporary_folder(error)
    return path


def temporary_folder(cause: OSError) -> Path:
    warn_once(f"the kernel cache cannot be used ({cause.strerror or cause}), so kernels are not kept between runs")
    return _process_folder(os.getpid())


@functools.cache
def _process_folder(owner: int) -> Path:
    path = tempfile.mkdtemp(prefix="jagfuse-")
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(path, ignore_errors=True))
    return Path(path)


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` if the block succeeds, so that readers never see half of it."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".part")
    os.close(descriptor)
    try:
        yield Path(name)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
