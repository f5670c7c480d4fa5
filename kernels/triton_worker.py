"""Compiles Triton kernels for a named GPU, in a process of its own: the interpreter patches Triton for good.

Run as a script, it answers each pickled request on standard input. It imports neither torch nor jagfuse.
"""

import os
import pickle
import sys
from typing import Any


def compile_kernel(path: str, name: str, signature: dict[str, str], capability: int, options: dict[str, Any]) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    namespace: dict[str, Any] = {"__name__": name}
    with open(path, encoding="utf-8") as file:
        exec(compile(file.read(), path, "exec"), namespace)
    aligned = [at for at, kind in enumerate(signature.values()) if kind.startswith("*") or kind.endswith(":16")]
    kinds = {parameter: kind.removesuffix(":16") for parameter, kind in signature.items()}
    program = ASTSource(namespace[name], kinds, attrs={(at,): [["tt.divisibility", 16]] for at in aligned})
    assembly = triton.compile(program, target=GPUTarget("cuda", capability, 32), options=options).asm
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
