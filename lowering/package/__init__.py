"""Compiles an exported graph into an AOTInductor package that holds our kernels, and runs with no Python."""

import dataclasses
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from jagfuse.ir.compat.inductor import compile_ahead_of_time, inductor_config, package_aoti
from jagfuse.ir.compat.trees import keystr, tree_flatten_with_path
from jagfuse.ir.diagnostics import Declined, UnbatchedLoopError
from jagfuse.ir.editor import Editor, replace
from jagfuse.ir.options import Options
from jagfuse.ir.symbols import fake, is_one
from jagfuse.ir.tables import Plan, lookup_tables
from jagfuse.kernels import cpp, launches
from jagfuse.lowering.inductor import FuseRows
from jagfuse.lowering.package.indices import check_indices
from jagfuse.lowering.package.linking import Link
from jagfuse.lowering.package.triton import expand_triton_launches
from jagfuse.lowering.portable import spell_in_aten

aten = torch.ops.aten
# These run in Python under `torch.compile`, and the fuser has no use for them.
_UNFUSED = ("read_integers", "row_products", "quantized_bag", "quantized_embedding")
_SETTINGS = {
    "cpp.dynamic_threads": True,  # The server may have other cores than this machine.
    "reorder_for_peak_memory": False,  # It could move work ahead of the check of the arguments.
}


class FuseForPackage(FuseRows):
    def __init__(self, options: Options) -> None:
        # With `check`, a kernel on a GPU reports a bad index to the host, and does not assert.
        super().__init__(dataclasses.replace(options, check=True), inductor_config.joint_custom_pre_pass)

    def __call__(self, graph: fx.Graph) -> None:
        _unbatch_single_products(graph)
        check_indices(graph)
        super().__call__(graph)
        expand_triton_launches(graph)


def _unbatch_single_products(graph: fx.Graph) -> None:
    """If sizes may be 0, a product on `[1, tokens, width]` is a `bmm`. Our own kernel takes only an `mm`."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if is_one(fake(node).shape[0]):
            edit = Editor(node)
            product = edit.call(aten.mm.default, *(edit.call(aten.squeeze.dim, each, 0) for each in node.args))
            replace(node, edit.call(aten.unsqueeze.default, product, 0))


def check_request(args: Any, path: str, options: Options) -> None:
    """Raises for what cannot be packaged, before the time is spent."""
    if not path.endswith(".pt2"):
        raise ValueError(f"torch loads a package only from a file that ends in .pt2, and not from {path!r}")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(Path(path).parent)!r} to write the package in")
    if options.target != "auto":
        raise ValueError(
            f"a package holds C++ for the CPU and Triton for CUDA, and cannot have target={options.target!r}"
        )
    if cpp.compiler() is None:
        raise cpp.CompileError("a package needs a C++ compiler to be built, though not to run; install g++ or set CXX")
    for place, leaf in tree_flatten_with_path(args)[0]:
        if leaf is not None and not isinstance(leaf, Tensor):
            raise TypeError(
                f"a package takes tensors alone, and would ignore args{keystr(place)}, a {type(leaf).__name__}; "
                "make that a tensor, or bind it in the model"
            )


def prepare_for_package(module: fx.GraphModule) -> None:
    """Edits a rewritten graph so that `torch.export` can trace it. Grouped lookups become launches."""
    for part in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in part.graph.find_nodes(op="call_function", target=lookup_tables):
            plan, operands = node.args
            operator, description, words = launches.for_lookup(Plan.of(plan))
            replace(node, Editor(node).call(operator, description, operands, words, value=list(fake(node))))
    is_on_cpu = all(each.is_cpu for each in map(fake, module.graph.nodes) if isinstance(each, Tensor))
    spell_in_aten(module, only=_UNFUSED if is_on_cpu else (*_UNFUSED, "group"))


def write_package(program: ExportedProgram, path: str, options: Options) -> None:
    """The file appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=Path(path).parent, prefix=".jagfuse-") as scratch:
        link = Link(program)
        files = _compile(program, link, options)
        while link.has_new_guards():  # Inductor assumed more of the sizes, and the package must check that too.
            files = _compile(program, link, options)
        files += [str(shutil.copy(library, Path(scratch, name))) for name, library in link.libraries().items()]
        package_aoti(written := os.path.join(scratch, Path(path).name), files)
        os.replace(written, path)


def _compile(program: ExportedProgram, link: Link, options: Options) -> list[Any]:
    fuse = FuseForPackage(options)
    try:
        with torch.no_grad():
            return compile_ahead_of_time(
                program, _SETTINGS | {"joint_custom_pre_pass": fuse, "post_grad_custom_post_pass": link}
            )
    except Exception as error:
        if isinstance(cause := getattr(error, "inner_exception", error), Declined):
            raise UnbatchedLoopError(f"a package cannot run a loop as Python:\n{cause.where}: {cause.reason}") from None
        raise
