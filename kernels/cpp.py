"""Compiles C++ source for this CPU into a shared library, once."""

import ctypes
import errno
import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from jagfuse.ir.diagnostics import log, warn_once
from jagfuse.kernels import artifacts, cache

INCLUDE = Path(__file__).parent / "include"

# No -ffast-math: NaN and infinity must behave as in eager. Signed integers wrap there too.
_FLAGS = (
    "-std=c++17 -O3 -shared -fPIC -fopenmp -fno-math-errno -fno-trapping-math -fno-strict-overflow -ffp-contract=off"
)
_SEAL_LENGTH = len(cache.digest())


class CompileError(RuntimeError):
    """The C++ compiler refused a kernel."""


def compiler() -> tuple[str, ...] | None:
    """The command of a working C++ compiler: `$CXX`, or the first of the usual names."""
    return _find_compiler(os.environ.get("CXX", ""))


def available() -> bool:
    """Whether kernels can be compiled. If not, this says so once, and callers run the reference ops."""
    if compiler() is None:
        warn_once("no C++ compiler was found, so plain PyTorch ops stand in for fused kernels; install g++ or set CXX")
    return compiler() is not None


@functools.cache
def slow_product_dtypes() -> tuple[torch.dtype, ...]:
    """Those in which torch multiplies matrices slowly on this processor.

    On a Zen 3, MKL ran tall products at 60% of the speed of our own, and torch those in bfloat16 at under 10%.
    """
    info = _cpu_info()
    is_slow = {
        torch.float32: torch.backends.mkl.is_available() and "AuthenticAMD" in info,
        torch.bfloat16: "avx2" in info and "_bf16" not in info,
    }
    return tuple(filter(is_slow.get, is_slow))


def macros() -> set[str]:
    """The names that the compiler defines for a kernel. They tell which instructions it may use."""
    return {line.split()[1] for line in _run([*_command(), "-dM", "-E", "-x", "c++", "-"], "").stdout.splitlines()}


def load(source: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """The library built from `source`, which may include the headers in `include/`."""
    try:
        return ctypes.CDLL(str(build(source, flags=flags)))
    except OSError as error:  # The cache is full or read-only, or mounted so that nothing in it may run.
        return ctypes.CDLL(str(build(source, cache.temporary_folder(error), flags)))


def build(source: str, folder: Path | None = None, flags: Sequence[str] = ()) -> Path:
    """The file of that library, by default in the cache."""
    command = [*_command(), *flags]
    name = cache.digest(source, _headers(), _processor(), *command) + ".so"
    if not _is_whole(path := (folder or cache.folder()) / name):
        artifacts.restore(path)
        if not _is_whole(path):
            _compile(path, source, command)
    artifacts.record(name, path.read_bytes())
    return cache.note_use(path)


def _compile(path: Path, source: str, command: list[str]) -> None:
    log.info("compiling C++ kernel %s", path.name)
    with cache.atomically(path) as scratch:
        arguments = [*command, "-I", str(INCLUDE), "-x", "c++", "-", "-o", str(scratch)]
        result = _run(arguments, source)
        for fault in (errno.ENOSPC, errno.EDQUOT) if result.returncode else ():
            if os.strerror(fault) in result.stderr:
                raise OSError(fault, os.strerror(fault))
        if result.returncode:
            raise CompileError(f"{shlex.join(command)} failed:\n{result.stderr}")
        # Loading a truncated library kills the process, so each ends in a seal that the loader ignores.
        library = scratch.read_bytes()
        scratch.write_bytes(library + cache.digest(library).encode())


def _is_whole(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return content[-_SEAL_LENGTH:] == cache.digest(content[:-_SEAL_LENGTH]).encode()


def _command() -> list[str]:
    if (found := compiler()) is None:
        raise CompileError("no C++ compiler was found; install g++ or set CXX")
    on_x86 = platform.machine() in ("x86_64", "AMD64")
    host = ["-march=native", "-mprefer-vector-width=512"] if on_x86 else ["-mcpu=native"]
    return [*found, *_FLAGS.split(), *host, *_gcc_flags(found), *shlex.split(os.environ.get("JAGFUSE_CXXFLAGS", ""))]


@functools.cache
def _gcc_flags(command: tuple[str, ...]) -> list[str]:
    """Left alone, GCC jams two items into one loop of slow gathers, and calls memset to clear a few registers."""
    version = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
    return (
        ["-fno-loop-unroll-and-jam", "-fno-tree-loop-distribute-patterns"]
        if "Free Software Foundation" in version
        else []
    )


@functools.cache
def _find_compiler(chosen: str) -> tuple[str, ...] | None:
    candidates = [shlex.split(chosen)] if chosen.strip() else [["g++"], ["clang++"], ["c++"]]
    return next((tuple(command) for command in candidates if _works(command)), None)


def _works(command: list[str]) -> bool:
    probe = [*command, *_FLAGS.split(), "-fsyntax-only", "-x", "c++", "-"]
    return bool(shutil.which(command[0])) and not _run(probe, "#include <omp.h>\n").returncode


def _run(command: list[str], source: str) -> subprocess.CompletedProcess[str]:
    """Runs the compiler. Its messages are read, so they must not be translated."""
    environment = os.environ | {"LC_ALL": "C"}
    return subprocess.run(command, input=source, capture_output=True, text=True, env=environment)


@functools.cache
def _headers() -> str:
    return "".join(header.read_text() for header in sorted(INCLUDE.glob("*.h")))


@functools.cache
def _processor() -> str:
    """Names the instruction set, so that a cache copied from another CPU is never used."""
    lines = _cpu_info().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    return platform.machine() + features


def _cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""
