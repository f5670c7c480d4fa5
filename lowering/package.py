"""Compiles a rewritten inference graph for the CPU into a folder that runs with no Python.

model.pt2        the AOTInductor package
operators.so     defines the launch operators, and must be loaded first
<digest>.so      each kernel
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from jagfuse.ir.compat.inductor import aoti_compile_and_package
from jagfuse.ir.editor import Editor, replace
from jagfuse.ir.options import Options
from jagfuse.ir.symbols import fake
from jagfuse.ir.tables import Plan, lookup_tables
from jagfuse.kernels import cpp, launches
from jagfuse.kernels.descriptions import library_name
from jagfuse.lowering.inductor import FuseRows


class _CopyingKernels(FuseRows):
    """Inductor works on a copy of its settings, so this cannot merely list the kernels for its owner."""

    def __init__(self, folder: Path) -> None:
        super().__init__(Options(target="cpp"), None)
        self._folder = folder

    def __call__(self, graph: fx.Graph) -> None:
        super().__call__(graph)
        for launch in (node for node in graph.nodes if node.target in launches.OPERATORS):
            description, inputs, sizes = launch.args
            launch.args = description, inputs, sizes or [0]  # A package passes None for an empty list.
            source = launches.launcher_for(description).record.source
            shutil.copy(cpp.build(source), self._folder / library_name(source))


def write_package(module: fx.GraphModule, inputs: Sequence[Any], folder: Path) -> None:
    """Writes a package for the shapes of `inputs`. The lookups in `module` are changed into launches."""
    for node in module.graph.find_nodes(op="call_function", target=lookup_tables):
        plan, operands = node.args
        operator, description, words = launches.for_lookup(Plan.of(plan))
        replace(node, Editor(node).call(operator, description, operands, words, value=list(fake(node))))
    module.recompile()
    with torch.no_grad():
        program = torch.export.export(module, tuple(inputs))
        settings = {"joint_custom_pre_pass": _CopyingKernels(folder)}
        aoti_compile_and_package(program, package_path=str(folder / "model.pt2"), inductor_configs=settings)
    shutil.copy(launches.build_for_packages(), folder / "operators.so")
