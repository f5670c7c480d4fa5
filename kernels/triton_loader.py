"""Turns Triton source into a kernel that can be launched, interpreted, or compiled for a named GPU."""

import contextlib
import functools
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch

from jagfuse.kernels import cache

# Given no limit, the assembler spills a few registers to fit one more program on a multiprocessor.
NO_SPILLS: dict[str, Any] = {"maxnreg": 255}

_worker_lock = threading.Lock()


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def launch(source: str, name: str, grid: tuple[int, ...], arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Runs the `@triton.jit` function `name` that `source` defines."""
    getattr(_module(source, interpreting()), name)[grid](*arguments, **options)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream. Its interpreter must not warn of NaN."""
    return torch.cuda.device(device) if device.type == "cuda" else numpy.errstate(all="ignore")


@dataclass(frozen=True)
class Compiled:
    name: str
    asm: dict[str, Any]
    """The `ptx` and the `cubin`."""

    def usage(self) -> tuple[int, int]:
        """Each thread's registers, and its bytes of local memory, which is where registers spill to."""
        from triton import knobs

        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.cubin")).write_bytes(self.asm["cubin"])
            listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
        line = listing.partition(f"Function {self.name}:")[2].strip().partition("\n")[0]
        used = {resource: int(amount) for resource, amount in re.findall(r"(\w+):(\d+)", line)}
        return used["REG"], used["STACK"] + used["LOCAL"]


def compile_for(source: str, name: str, signature: Mapping[str, str], capability: int, **options: Any) -> Compiled:
    """Compiles with no GPU. `signature` gives each parameter's Triton type, with `:16` for a multiple of 16."""
    examples = [(kind[1:], 0) if kind[0] == "*" else 16 if kind.endswith(":16") else 17 for kind in signature.values()]
    return compile_launch(source, name, examples, capability, options)


def compile_launch(
    source: str, name: str, arguments: Sequence[int | tuple[str, int]], capability: int, options: Mapping[str, Any]
) -> Compiled:
    """What a launch would compile, with no GPU. A tensor is given as the name of its dtype, and its address."""
    with _worker_lock:
        worker = _worker(os.getpid())
        assert worker.stdin is not None and worker.stdout is not None
        try:
            pickle.dump((str(_path(source)), name, list(arguments), capability, dict(options)), worker.stdin)
            worker.stdin.flush()
            answer = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError):
            _worker.cache_clear()
            answer = "the compiler stopped"
    if isinstance(answer, str):
        raise RuntimeError(f"Triton could not compile {name} for sm_{capability}: {answer}")
    return Compiled(name, answer)


@functools.cache
def _worker(owner: int) -> subprocess.Popen[bytes]:
    """The compiling process that serves `owner`. It ends when its input closes."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", str(Path(__file__).with_name("triton_worker.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


@functools.cache
def _module(source: str, interpreted: bool) -> Any:
    """`@triton.jit` reads its function's file, and picks the interpreter when it is applied."""
    if interpreted:
        _mend_interpreter()
    path = _path(source)
    module = types.ModuleType(path.stem)
    exec(compile(source, path, "exec"), module.__dict__)
    return module


@functools.cache
def _mend_interpreter() -> None:
    """The interpreter spreads a comparison of scalars as integers, and from Triton 3.9 on refuses that as a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    splat = interpreter_builder.create_splat
    interpreter_builder.create_splat = lambda kind, value: splat(
        kind, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value
    )


def _path(source: str) -> Path:
    name = f"jagfuse_{cache.digest(source)}.py"
    try:
        return _saved(cache.folder() / name, source)
    except OSError as error:
        return _saved(cache.temporary_folder(error) / name, source)


def _saved(path: Path, source: str) -> Path:
    if not path.is_file() or path.read_bytes() != source.encode():
        with cache.atomically(path) as scratch:
            scratch.write_bytes(source.encode())
    return cache.note_use(path)
