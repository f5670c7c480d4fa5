"""Makes each launch of a C++ kernel a plain call from the package's own code. See `include/package_host.h`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from jagfuse.ir.compat.graphs import retarget
from jagfuse.ir.compat.inductor import CustomGraphPass, inductor_config
from jagfuse.ir.compat.operators import operator_behind
from jagfuse.ir.diagnostics import Declined, Location
from jagfuse.ir.editor import Editor, replace
from jagfuse.ir.jagged import is_ours, ops
from jagfuse.ir.stacks import stacked
from jagfuse.ir.symbols import fake, fake_mode_of
from jagfuse.ir.transfers import upload
from jagfuse.kernels import cpp, launches, packaged
from jagfuse.lowering.package import arguments

aten = torch.ops.aten


class Link(CustomGraphPass):
    """The last pass before Inductor's own code is made."""

    def __init__(self, program: ExportedProgram) -> None:
        inputs = program.graph_signature.user_inputs
        given = [node for node in program.graph.find_nodes(op="placeholder") if node.name in inputs]
        self._names = [node.name for node in given if isinstance(fake(node), Tensor)]
        self._descriptions: list[str] = []
        self._conditions: list[Any] = []
        self._shape_env: Any = None

    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            if node.target in launches.OPERATORS:
                self._link(node)
            elif is_ours(node.target):
                _spell_leftover(node)
        tensors = [node for node in graph.find_nodes(op="placeholder") if isinstance(fake(node), Tensor)]
        self._shape_env = fake_mode_of(graph.nodes).shape_env
        self._conditions = arguments.conditions_of(self._shape_env)
        if tensors:
            Editor.after(tensors[0]).call(packaged.ACCEPT, tensors)
        checks = arguments.checks(self._names, tensors, self._conditions)
        host = packaged.host_source(self._descriptions, checks)
        # Inductor calls each of these by its name in C, and writes the declarations that are given here.
        shims = {packaged.CALL: [], packaged.CALL_AND_CHECK: [], packaged.ACCEPT: [host]}
        inductor_config.aot_inductor.custom_ops_to_c_shims = shims

    def uuid(self) -> None:
        """A package is never taken from a cache, since this must see its kernels."""

    def __deepcopy__(self, memo: Any) -> "Link":
        """Inductor works on a copy of its settings."""
        return self

    def has_new_guards(self) -> bool:
        return not set(arguments.conditions_of(self._shape_env)) <= set(self._conditions)

    def libraries(self) -> dict[str, Path]:
        """The file of each kernel, by its name in the package."""
        sources = (launches.launcher_for(each).record.source for each in self._descriptions)
        return {packaged.file_name(source): cpp.build(source) for source in sources}

    def _link(self, node: Any) -> None:
        description, inputs, sizes = node.args
        if description not in self._descriptions:
            self._descriptions.append(description)
        retarget(node, "call_function", packaged.CALL_AND_CHECK if node.target in launches.CHECKING else packaged.CALL)
        node.args = packaged.key_of(description), inputs, sizes
        node.meta.pop("eager_input_vals", None)


def _spell_leftover(node: Any) -> None:
    """The fuser reads these operators, so they must stay until it has run."""
    edit = Editor(node)
    if node.target is ops.total.default:
        retarget(node, "call_function", aten._local_scalar_dense.default)
        node.args = (edit.call(aten.sum.default, *node.args),)
    elif node.target is operator_behind(stacked):
        members = [edit.call(aten.unsqueeze.default, each, 0) for each in node.args[0]]
        replace(node, edit.call(aten.cat.default, members))
    elif node.target is operator_behind(upload):
        replace(node, edit.call(torch.ops.prims.device_put.default, *node.args))
    else:
        declined = Declined(f"{node.target} has no kernel for these operands")
        declined.where = Location.of(node)
        raise declined
