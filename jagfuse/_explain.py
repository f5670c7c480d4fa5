"""`jagfuse.explain`: what the compiler did to a function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from jagfuse._backend import backend
from jagfuse.capture import records
from jagfuse.ir.diagnostics import Finding, Kernel, Stage
from jagfuse.kernels import watch


@dataclass(frozen=True)
class Report:
    rewrites: list[Finding]
    declined: list[Finding]
    stages: list[Stage]
    """Each graph after each pass."""
    kernels: list[Kernel]

    def __str__(self) -> str:
        lines = [
            f"jagfuse: {len(self.rewrites)} rewritten, {len(self.declined)} left as written, {len(self.kernels)} kernels"
        ]
        lines += [f"  rewritten  {finding}" for finding in self.rewrites]
        lines += [f"  left       {finding}" for finding in self.declined]
        lines += [f"  kernel     {kernel.name} ({kernel.target})" for kernel in self.kernels]
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Runs `function` once, compiled, on copies of its tensor arguments. If it is already compiled, its options apply."""
    if not _is_compiled(function):
        function = torch.compile(function, backend=backend)
    args, kwargs = tree_map_only(torch.Tensor, _copy, (args, kwargs))
    with (
        torch.random.fork_rng(),
        watch.launches() as kernels,
        records.retries() as retries,
        records.watching() as journals,
    ):
        function(*args, **kwargs)
    rewrites = [finding for journal in journals for finding in journal.rewrites]
    declined = [finding for journal in journals for finding in journal.declined]
    declined += [
        replace(finding, reason=f"it ran as written on this input, because {cause}", hint="")
        for journal, cause in retries
        for finding in journal.rewrites
    ]
    stages = [stage for journal in journals for stage in journal.stages]
    return Report(list(dict.fromkeys(rewrites)), list(dict.fromkeys(declined)), stages, list(kernels))


def _is_compiled(function: Any) -> bool:
    marks = ("_torchdynamo_orig_callable", "_orig_mod", "_compiled_call_impl")
    return any(getattr(function, mark, None) is not None for mark in marks)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.clone()
    copy = tensor.detach().clone()
    return copy.requires_grad_() if tensor.requires_grad and tensor.is_leaf else tensor.clone()
