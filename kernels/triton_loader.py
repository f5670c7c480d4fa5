"""Turns Triton source into a kernel that can be launched, interpreted, or compiled for a named GPU."""

import functools
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jagfuse.kernels import cache


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def load(source: str, name: str) -> Any:
    """The `@triton.jit` function `name` that `source` defines."""
    return getattr(_module(source, interpreting()), name)


def compile_for(source: str, name: str, signature: Mapping[str, str], capability: int, **options: Any) -> Any:
    """Compiles with no GPU. `signature` gives each parameter's Triton type; `.asm` holds the PTX and the cubin."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        kernel = getattr(_module(source, False), name)
        pointers = [position for position, kind in enumerate(signature.values()) if kind.startswith("*")]
        aligned = {(position,): [["tt.divisibility", 16]] for position in pointers}
        program = ASTSource(kernel, dict(signature), attrs=aligned)
        return triton.compile(program, target=GPUTarget("cuda", capability, 32), options=options)


@functools.cache
def _module(source: str, interpreted: bool) -> Any:
    """`@triton.jit` reads its function's file, and picks the interpreter when it is applied."""
    name = f"jagfuse_{cache.digest(source)}"
    try:
        path = _saved(cache.folder() / f"{name}.py", source)
    except OSError as error:
        path = _saved(cache.temporary_folder(error) / f"{name}.py", source)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def _saved(path: Path, source: str) -> Path:
    if not path.is_file() or path.read_bytes() != source.encode():
        with cache.atomically(path) as scratch:
            scratch.write_bytes(source.encode())
    return path
