"""Inductor and AOTAutograd."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional as triton_kernel_call
from torch._inductor import aot_compile, list_mode_options
from torch._inductor import config as inductor_config
from torch._inductor.codecache import CacheBase, torch_key
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import noop_registry
from torch._inductor.package import package_aoti
from torch._inductor.pattern_matcher import stable_topological_sort


def boxed(function: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    """`function`, as AOTAutograd calls a compiled graph: on one list."""

    def run(args: list[Any]) -> Any:
        return function(*args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def compile_ahead_of_time(program: Any, settings: dict[str, Any]) -> list[Any]:
    """The files of an AOTInductor package for the exported `program`."""
    module = program.module(check_guards=False)
    return aot_compile(module, *program.example_inputs, options=settings | {"aot_inductor.package": True})  # type: ignore


def register_triton_kernel(kernel: Any) -> dict[str, Any]:
    """The arguments by which `triton_kernel_call` knows `kernel`."""
    places = kernel_side_table.add_kernel(kernel), kernel_side_table.add_constant_args({})
    return {"kernel_idx": places[0], "constant_args_idx": places[1], "tma_descriptor_metadata": {}}


def passed_on_by(node: fx.Node) -> fx.Node | None:
    """The operand that Inductor may put in the place of `node`, as one that is merely copied."""
    if node.target not in noop_registry:
        return None
    _, place = noop_registry[node.target]
    # A function that picks the argument is given the node on newer versions of torch, and its arguments on older ones.
    given = node if callable(place) and "node" in inspect.signature(place).parameters else node.args
    source: Any = node.args[place] if isinstance(place, int) else place(given)
    is_alike = isinstance(source, fx.Node) and getattr(source.meta.get("val"), "dtype", None) == node.meta["val"].dtype
    return source if is_alike else None


def needs_no_wrappers(inputs: Sequence[Any]) -> bool:
    """Whether the graph that AOTAutograd is compiling can run bare.

    Its wrappers unpack subclasses, write inputs back, rebuild views of inputs and switch the gradient mode.
    """
    context = TracingContext.try_get()
    if context is None or (facts := context.fw_metadata) is None:
        return False
    return (
        not any(map(torch.utils._python_dispatch.is_traceable_wrapper_subclass, inputs))
        and not any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        and all(each.output_type is OutputType.non_alias and each.raw_type is not int for each in facts.output_info)
        and facts.grad_enabled_mutation is None
        and not facts.tokens
    )
