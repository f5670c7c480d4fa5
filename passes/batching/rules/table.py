"""How each operator is batched: by a rule, as a composite of others, or by one of the `fallbacks`.

A rule is called as `rule(batch, step, *arguments)`, with a view in place of each tensor, and returns views.
Its meaning is the operator applied to each row in turn. A composite is plain PyTorch on one row's tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagfuse.ir.compat.operators import OpOverload, core_aten_decompositions, schema_of

Rule = Callable[..., Any]

RULES: dict[Any, Rule] = {}
COMPOSITES: dict[Any, Callable[..., Any]] = {}
PRECONDITIONS: dict[Any, Callable[..., None]] = {}
POINTWISE, IN_PLACE, ANY_OTHER = "pointwise", "in place", "any other"
"""Keys for whole families of operators."""


def _registrar(table: dict[Any, Any]) -> Callable[..., Callable[[Any], Any]]:
    def register(*operators: Any) -> Callable[[Any], Any]:
        return lambda function: table.update(dict.fromkeys(operators, function)) or function

    return register


rule, composite, precondition = _registrar(RULES), _registrar(COMPOSITES), _registrar(PRECONDITIONS)


def _lookup(table: dict[Any, Any], op: Any) -> Any:
    """An entry for all overloads does not cover those with `out=`, which are changes in place."""
    if op in table or not isinstance(op, OpOverload):
        return table.get(op)
    return None if any(each.is_out for each in schema_of(op).arguments) else table.get(op.overloadpacket)


def _family(op: Any) -> str:
    if schema_of(op).is_mutable:
        return IN_PLACE
    return POINTWISE if torch.Tag.pointwise in op.tags else ANY_OTHER


def rule_for(op: Any) -> Rule:
    return _lookup(RULES, op) or RULES[_family(op)]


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
    return _torch_decompositions().get(op, op.decompose)(*args, **kwargs)
