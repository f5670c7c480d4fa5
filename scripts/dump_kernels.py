"""Writes the source of every kernel that the cases generate, forward and backward, for C++ and for Triton.

    python scripts/dump_kernels.py before;  <change the compiler>;  python scripts/dump_kernels.py after
    diff -r before after

Nothing is timed, and Inductor's own kernels are left out.
"""

import argparse
import runpy
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import watch

TESTS = Path(__file__).parent.parent / "tests"
SUFFIXES = {"cpp": "cpp", "triton": "py"}
BATCH = 20


def with_twins(kernels: Iterable[Kernel]) -> Iterator[Kernel]:
    for kernel in kernels:
        yield from (kernel, *kernel.on_cuda)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", default=[TESTS / "cases/core.py", TESTS / "cases/idioms.py"])
    parser.add_argument("--only", default="", help="a part of the names of the cases to dump")
    options = parser.parse_args()
    sys.path.append(str(TESTS))
    from cases.check import observe, parameters
    from support import only_our_kernels

    cases = {name: case for path in options.cases for name, case in runpy.run_path(str(path)).items()}
    for name in (name for name in cases if name.startswith("case_") and options.only in name):
        for has_gradients in (False, True):
            torch.compiler.reset()
            function, arguments = cases[name](BATCH, 0)
            compiled = torch.compile(function, backend="jagfuse")
            with only_our_kernels(), watch.launches() as kernels:
                try:
                    observe(compiled, parameters(function), arguments, has_gradients)
                except RuntimeError as error:  # Eager cannot differentiate some of them either.
                    print(f"{name}: {error}".partition("\n")[0])
            folder = options.folder / name.removeprefix("case_") / ("training" if has_gradients else "inference")
            folder.mkdir(parents=True, exist_ok=True)
            for number, kernel in enumerate(with_twins(kernels)):
                (folder / f"{number}_{kernel.name}.{SUFFIXES[kernel.target]}").write_text(kernel.source)


if __name__ == "__main__":
    main()
