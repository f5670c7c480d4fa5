"""Turns Triton source into a kernel that can be launched, interpreted, or compiled for a named GPU."""

import functools
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import artifacts, cache

# Given no limit, the assembler spills a few registers to fit one more program on a multiprocessor.
NO_SPILLS: dict[str, Any] = {"maxnreg": 255}

_worker_lock = threading.Lock()
_compiled: dict[tuple[Any, ...], Any] = {}


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class CannotCompile(RuntimeError):
    """Triton cannot compile a kernel, or this GPU cannot hold it."""


def launch(kernel: Kernel, device: torch.device, grid: tuple[int, int], arguments: Sequence[Any]) -> None:
    """Runs `kernel` on integers and tensors, which must have the types in its signature.

    Triton's own dispatch takes longer than many kernels do, so it is only asked about arguments of a new kind.
    """
    if device.type != "cuda" or interpreting():
        with numpy.errstate(all="ignore"):
            return _function(kernel, interpreted=True)[grid](*arguments, **dict(kernel.options))
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, torch.device("cuda", torch.cuda.current_device()), grid, arguments)
    words = [each if isinstance(each, int) else each.data_ptr() for each in arguments]
    # All that Triton specialises on.
    key = kernel, device.index, *[word == 1 or (not word % 16, -(2**31) <= word < 2**31) for word in words]
    if (compiled := _compiled.get(key)) is None:
        compiled = _compiled[key] = _compile(
            kernel, arguments, repr((torch.cuda.get_device_capability(device), key[2:]))
        )
    return compiled[*grid, 1](*words)


def _compile(kernel: Kernel, arguments: Sequence[Any], variant: str) -> Any:
    """`variant` tells the GPU, and what Triton specialises on."""
    from triton import TritonError

    restore_compiled(name := cache.digest(kernel.source, repr(kernel.options), variant))
    try:
        compiled = _function(kernel, interpreted=False).warmup(*arguments, grid=(1,), **dict(kernel.options))
        compiled[1, 1, 1]  # Loads it, which shows whether it fits.
    except (TritonError, RuntimeError) as error:
        raise CannotCompile(f"Triton could not compile {kernel.name} for this GPU: {error}") from error
    record_compiled(name, compiled)
    return compiled


def record_compiled(name: str, compiled: Any) -> None:
    """Makes an artifact of the files that Triton keeps for a compiled kernel."""
    files = {file: Path(path).read_bytes().hex() for file, path in compiled.metadata_group.items()}
    artifacts.record(name, json.dumps([compiled.hash, files]).encode())


def restore_compiled(name: str) -> None:
    """Puts those files back. Triton's own key decides whether they are used."""
    from triton.runtime.cache import get_cache_manager

    if (artifact := artifacts.find(name)) is not None:
        key, files = json.loads(artifact)
        manager = get_cache_manager(key)
        group = {file: manager.put(bytes.fromhex(content), file) for file, content in files.items()}
        manager.put_group(next(file for file in files if file.endswith(".json")), group)


def configured(kernel: Kernel) -> Any:
    """The kernel with its numbers of warps and registers, as Inductor takes one."""
    import triton

    if interpreting():
        return _function(kernel, interpreted=True)
    settings = {name: value for name, value in kernel.options if name in ("num_warps", "num_stages", "maxnreg")}
    return triton.autotune([triton.Config({}, **settings)], key=[])(_function(kernel, interpreted=False))


def _function(kernel: Kernel, interpreted: bool) -> Any:
    return getattr(_module(kernel.source, interpreted), kernel.name)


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
        raise CannotCompile(f"Triton could not compile {name} for sm_{capability}: {answer}")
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
    vars(module).update({"range": _range} if interpreted else {})
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def _range(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    """In the interpreter, Python's own `range` cannot take Triton's scalars, and would not give them."""
    while start < stop:
        yield start
        start = start + step


@functools.cache
def _mend_interpreter() -> None:
    """It spreads a comparison of scalars as integers, which Triton 3.9 refuses as a mask, and multiplies the bits of
    bfloat16 as integers."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def widened(value: Any) -> Any:
        is_bfloat16 = value.dtype.scalar == tl.bfloat16
        return TensorHandle((value.data.astype("uint32") << 16).view("float32"), tl.float32) if is_bfloat16 else value

    splat, dot = interpreter_builder.create_splat, interpreter_builder.create_dot
    interpreter_builder.create_splat = lambda kind, value: splat(
        kind, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value
    )
    interpreter_builder.create_dot = lambda left, right, *rest: dot(widened(left), widened(right), *rest)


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
