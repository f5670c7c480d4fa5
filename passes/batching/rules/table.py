"""How each operator is batched: by a rule, as a composite of others, or as a last resort by `torch.vmap`.

A rule is called as `rule(batch, step, *arguments)`, with a view in place of each tensor, and returns views.
Its meaning is the operator applied to each row in turn. A composite is plain PyTorch on one row's tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagfuse.ir.compat.operators import core_aten_decompositions, schema_of, without_vmap_fallback
from jagfuse.ir.compat.trees import tree_flatten, tree_map_only, tree_unflatten
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import SYMBOLIC
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import View

Rule = Callable[..., Any]

RULES: dict[Any, Rule] = {}
COMPOSITES: dict[Any, Callable[..., Any]] = {}
PRECONDITIONS: dict[Any, Callable[..., None]] = {}
POINTWISE, IN_PLACE = "pointwise", "in place"
"""Keys for whole families of operators."""


def _registrar(table: dict[Any, Any]) -> Callable[..., Callable[[Any], Any]]:
    def register(*operators: Any) -> Callable[[Any], Any]:
        return lambda function: table.update(dict.fromkeys(operators, function)) or function

    return register


rule, composite, precondition = _registrar(RULES), _registrar(COMPOSITES), _registrar(PRECONDITIONS)


def _lookup(table: dict[Any, Any], op: Any) -> Any:
    return table.get(op) or table.get(getattr(op, "overloadpacket", None))


def _family(op: Any) -> str | None:
    if schema_of(op).is_mutable:
        return IN_PLACE
    return POINTWISE if torch.Tag.pointwise in op.tags else None


def rule_for(op: Any) -> Rule:
    return _lookup(RULES, op) or RULES.get(_family(op), _with_vmap)


@functools.cache
def _torch_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions())


def decompose(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if check := _lookup(PRECONDITIONS, op):
        check(*args, **kwargs)
    if own := _lookup(COMPOSITES, op):
        return own(*args, **kwargs)
    if _lookup(RULES, op) or _family(op) == POINTWISE:
        return NotImplemented
    if _family(op) == IN_PLACE:
        return COMPOSITES[IN_PLACE](op, *args, **kwargs)
    if torchs := _torch_decompositions().get(op):
        return torchs(*args, **kwargs)
    return op.decompose(*args, **kwargs)


def _with_vmap(batch: Batch, step: Step, *args: Any, **kwargs: Any) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    views = [leaf for leaf in leaves if isinstance(leaf, View)]
    sizes = [
        *(size for view in views for size in view.shape),
        *(batch.expr(n) for n in leaves if isinstance(n, SYMBOLIC)),
    ]
    hint = "move it out of the loop, or write it with simpler operators"
    if any(map(batch.varies, sizes)) or torch.Tag.dynamic_output_shape in step.op.tags:
        raise Declined(f"{step.op} has no batching rule for sizes that differ from row to row", hint)
    frame = batch.frame_for(views, ())

    def call(*tensors: torch.Tensor) -> Any:
        supply = iter(tensors)
        values = [next(supply) if isinstance(leaf, View) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(
            [batch.number(batch.expr(v)) if isinstance(v, SYMBOLIC) else v for v in values], structure
        )
        return step.op(*args, **kwargs)

    shared = [batch.scope_of([view]) is batch.root for view in views]
    scopes = [batch.root if is_shared else frame.scope for is_shared in shared]
    data = [batch.read(view, batch.frame(view.shape, scope)) for view, scope in zip(views, scopes, strict=True)]
    data = [tensor.squeeze(0) if is_shared else tensor for tensor, is_shared in zip(data, shared, strict=True)]
    if all(shared):
        results = tree_map_only(torch.Tensor, batch.shared, call(*data))
    else:
        # vmap's own fallback is a loop over the rows, which is what this pass removes.
        try:
            with without_vmap_fallback():
                batched = torch.vmap(call, in_dims=tuple(None if is_shared else 0 for is_shared in shared))(*data)
        except (RuntimeError, ValueError) as error:
            raise Declined(f"{step.op} has no batching rule", hint) from error
        results = tree_map_only(torch.Tensor, lambda tensor: batch.wrap(tensor, frame), batched)
    return tree_map_only(View, lambda view: batch.borrow(view, *views), results) if step.op.is_view else results
