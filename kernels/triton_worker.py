"""Compiles Triton kernels for a named GPU, in a process of its own: the interpreter patches Triton for good.

Run as a script, it answers each pickled request on standard input. It imports neither torch nor jagfuse.
"""

import functools
import os
import pickle
import sys
from typing import Any, NamedTuple


class AbsentGpu(NamedTuple):
    """All that Triton's JIT asks of a driver before it launches. Each architecture is a device of its own."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


class Pointer:
    def __init__(self, element: str, address: int) -> None:
        self.dtype, self._address = element, address

    def data_ptr(self) -> int:
        return self._address


@functools.cache
def functions_in(path: str) -> dict[str, Any]:
    namespace: dict[str, Any] = {"__name__": "kernel"}
    with open(path, encoding="utf-8") as file:
        exec(compile(file.read(), path, "exec"), namespace)
    return namespace


def compile_kernel(path: str, name: str, arguments: list[Any], capability: int, options: dict[str, Any]) -> Any:
    """Goes through the JIT, which specialises on the arguments just as it does for a launch."""
    from triton.runtime import driver

    driver.set_active(AbsentGpu(capability))
    given = [each if isinstance(each, int) else Pointer(*each) for each in arguments]
    assembly = functions_in(path)[name].warmup(*given, grid=(1,), **options).asm
    return {form: assembly[form] for form in ("ptx", "cubin")}


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the compiler prints must not mix with the answers
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = compile_kernel(*request)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
