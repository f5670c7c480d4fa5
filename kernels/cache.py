"""The folder that keeps generated kernels between processes."""

import atexit
import contextlib
import errno
import functools
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from jagfuse.ir.compat.runtime import inductor_cache_dir
from jagfuse.ir.diagnostics import warn_once

DEFAULT_LIMIT_MIB = 512

_PACKAGE = Path(__file__).parent.parent
_SOURCES = (".py", ".h", ".cpp")
# The user may have chosen a folder that holds other files too.
_ENTRY = re.compile(r"(jagfuse_)?[0-9a-f]{32}\.(so|py|choice)")
_ROOM_BYTES = 16 << 20
_SCRATCH = ".jagfuse-part"
_ABANDONED_AFTER_SECONDS = 3600


def digest(*parts: str | bytes) -> str:
    data = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def source_digest(root: Path = _PACKAGE) -> str:
    """Covers the name and the text of every source file under `root`, at any depth."""
    paths = sorted(Path(parent, name) for parent, _, names in os.walk(root, followlinks=True) for name in names)
    sources = (path for path in paths if path.suffix in _SOURCES)
    return digest(*(part for path in sources for part in (str(path.relative_to(root)), path.read_bytes())))


def folder() -> Path:
    """`$JAGFUSE_CACHE_DIR`, or a folder in Inductor's cache. Its files get run, so it must be ours alone."""
    try:
        path = Path(os.environ.get("JAGFUSE_CACHE_DIR") or Path(inductor_cache_dir(), "jagfuse"))
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and any(
            each.lstat().st_uid != status.st_uid for each in path.iterdir()
        ):
            raise PermissionError(f"{path} holds files of another user")
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            path.chmod(stat.S_IMODE(status.st_mode) & stat.S_IRWXU)
    except OSError as error:
        return temporary_folder(error)
    return path


def make_room_for_inductor() -> None:
    """Inductor fails on a cache folder that is read-only or full, so this process then gets a temporary one."""
    try:
        with tempfile.TemporaryFile(dir=inductor_cache_dir()):
            if shutil.disk_usage(inductor_cache_dir()).free < _ROOM_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError as error:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(temporary_folder(error))


def temporary_folder(cause: OSError) -> Path:
    warn_once(f"the kernel cache cannot be used ({cause.strerror or cause}), so kernels are not kept between runs")
    return _process_folder(os.getpid())


@functools.cache
def _process_folder(owner: int) -> Path:
    path = tempfile.mkdtemp(prefix="jagfuse-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(path, ignore_errors=True)

    return Path(path)


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` if the block succeeds, so that readers never see half of it."""
    _sweep(path.parent)
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=_SCRATCH)
    os.close(descriptor)
    try:
        yield Path(name)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
    _drop_least_recently_used(path)


def note_use(path: Path) -> Path:
    """Many file systems do not record reads, so the time of the last write stands for that of the last use."""
    with contextlib.suppress(OSError):
        os.utime(path)
    return path


def _limit() -> int:
    text = os.environ.get("JAGFUSE_CACHE_MIB") or str(DEFAULT_LIMIT_MIB)
    if not text.strip().isdecimal():
        raise ValueError(f"JAGFUSE_CACHE_MIB must be a whole number of MiB, not {text!r}")
    return int(text) << 20


def _drop_least_recently_used(newest: Path) -> None:
    """A library that is loaded stays usable when its file goes."""
    entries = []
    for entry in os.scandir(newest.parent):
        with contextlib.suppress(OSError):  # Another process may be doing the same.
            entries += [(entry.stat(), Path(entry))] if _ENTRY.fullmatch(entry.name) else []
    excess = sum(status.st_size for status, _ in entries) - _limit()
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess > 0 and path != newest:
            path.unlink(missing_ok=True)
            excess -= status.st_size


@functools.cache
def _sweep(folder: Path) -> None:
    """Removes the scratch files of processes that were killed."""
    for scratch in folder.glob(f"*{_SCRATCH}"):
        with contextlib.suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                scratch.unlink()
