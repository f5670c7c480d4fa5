"""`jagfuse.export` and `jagfuse.package`: a model for a process in which jagfuse is not installed."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from jagfuse.ir.options import Options


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    *,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | Options | None = None,
) -> ExportedProgram:
    """The model for inference, in ATen operators, with its loops batched.

    `dynamic_shapes` is as for `torch.export.export`. By default, the numbers of rows and of items may vary.
    """
    from jagfuse._deploy.tracing import traced
    from jagfuse.capture.small_sizes import serving_small_sizes
    from jagfuse.lowering.portable import spell_in_aten

    # To group lookups would only hide them: ATen has no operator for several at once.
    program = traced(model, args, dynamic_shapes, _without_groups(Options.parse(options)), spell_in_aten)
    if not program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.wrap_with_autocast):
        return program
    with serving_small_sizes():
        return program.run_decompositions({})  # This spells the casts out.


def package(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | Options | None = None,
) -> str:
    """Writes the model for inference, with its fused kernels, for `torch._inductor.aoti_load_package`. Gives `path`."""
    from jagfuse._deploy.shapes import tensors_in
    from jagfuse._deploy.tracing import traced
    from jagfuse.capture.small_sizes import serving_small_sizes
    from jagfuse.lowering.package import check_request, prepare_for_package, write_package

    check_request(args, path := os.fspath(path), options := Options.parse(options))
    # Triton's grouped lookup is given its tables' addresses, which a graph cannot tell.
    options = options if all(each.is_cpu for _, each in tensors_in(args)) else _without_groups(options)
    program = traced(model, args, dynamic_shapes, options, prepare_for_package)
    with serving_small_sizes():
        write_package(program, path, options)
    return path


def _without_groups(options: Options) -> Options:
    return replace(options, disable=(*options.disable, "tables"))
