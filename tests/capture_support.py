"""Compares a compiled function with eager in all that a caller can see, types and absent gradients included."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

from jagfuse.capture import records


def _described(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone(), value.requires_grad
    return value if value is None else (value, _TYPES.index(type(value)))


_TYPES = [bool, int, float]


def _shared(tensors):
    """For each tensor, the others that a write to it shows in."""
    shared = []
    for written in (each.data for each in tensors):
        before, saved = [each.detach().clone() for each in tensors], written.clone()
        written.fill_(77)
        shared.append([not torch.equal(each.nan_to_num(), old.nan_to_num()) for each, old in zip(tensors, before)])
        written.copy_(saved)
    return shared


def outcome(function, make):
    torch.manual_seed(0)
    args = make()
    given = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
    try:
        result = function(*args)
    except Exception as error:
        return {"error": [ord(letter) for letter in type(error).__name__]}
    returned = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
    seen = {"result": tree_map(_described, result), "arguments": tree_map(_described, given)}
    if losses := [(each * (place + 1)).sum() for place, each in enumerate(returned) if each.requires_grad]:
        sum(losses).backward()
    gradients = [each.grad for each in given if each.is_leaf]
    return seen | {"gradients": gradients, "sharing": _shared([*returned, *given])}


def is_batched(function, make, **settings):
    """Asserts that `function(*make())` is as in eager, and says whether every loop ran batched."""
    torch._dynamo.reset()
    with records.compilations() as journals, records.retries() as retries:
        found = outcome(torch.compile(function, backend="jagfuse", **settings), make)
    torch.testing.assert_close(found, outcome(function, make), equal_nan=True)
    passes = {finding.pass_name for journal in journals for finding in journal.rewrites}
    return "batch" in passes and not retries and not any(journal.declined for journal in journals)


def cases():
    """A list, and a decorator that adds a function to it."""
    functions = []
    return functions, lambda function: functions.append(function) or function
