"""The files of a saved report."""

import re
from collections.abc import Sequence
from pathlib import Path

from jagfuse._report.cuda import CudaKernel
from jagfuse._report.entries import Graph
from jagfuse.ir.diagnostics import Kernel

_OURS = re.compile(r"(graph|kernel|cuda)\d+_\w+\.(py|cpp|ptx)")


def sources(graphs: Sequence[Graph], kernels: Sequence[Kernel], cuda: Sequence[CudaKernel]) -> dict[str, str]:
    contents = {}
    for number, graph in enumerate(graphs):
        for place, stage in enumerate(graph.stages):
            contents[f"graph{number}_{place}_{stage.name}.py"] = stage.code
    for number, kernel in enumerate(kernels):
        contents[f"kernel{number}_{kernel.name}.{'cpp' if kernel.target == 'cpp' else 'py'}"] = kernel.source
    for number, compiled in enumerate(cuda):
        stem = f"cuda{number}_{compiled.name}_{compiled.architecture}"
        contents |= {f"{stem}.py": compiled.source, f"{stem}.ptx": compiled.ptx}
    return contents


def write(folder: Path, contents: dict[str, str]) -> None:
    """An earlier report's files go, since they would pass for part of this one."""
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "report.txt").is_file() and (folder / "report.txt").read_bytes().startswith(b"jagfuse: "):
        for stale in [path for path in folder.iterdir() if _OURS.fullmatch(path.name)]:
            stale.unlink()
    for name, content in contents.items():
        (folder / name).write_text(content, encoding="utf-8", errors="backslashreplace")
