"""Gives None for a gradient to the inputs that no result of a call came from. This runs on every call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from jagfuse.ir.compat.autograd import gradient_hooks, next_node_number, node_number
from jagfuse.ir.errors import AssumptionFailed

Place = tuple[int, int]
"""One of a graph's results, and one of its elements."""


class Flags(NamedTuple):
    """Each tuple has the places of flags of which one must be true."""

    inputs: dict[tuple[Place, ...], list[int]]
    """The flags that decide whether some inputs are used, and the places of those inputs."""
    results: set[tuple[Place, ...]]
    """The flags that decide whether a result requires a gradient, as it was traced to."""


def dropping_unreached(graph: Callable[..., Any], flags: Flags, may_retry: bool) -> Callable[..., Any]:
    every = (*flags.inputs, *flags.results)
    holders = {at for places in every for at, _ in places}

    def run(*args: Any) -> Any:
        first_node = next_node_number()
        results = graph(*args)
        found = {at: results[at].tolist() if results[at].dim() else [bool(results[at])] for at in holders}
        is_false = {places: not any(found[at][element] for at, element in places) for places in every}
        unreached = [args[at] for places, inputs in flags.inputs.items() if is_false[places] for at in inputs]
        if may_retry and any(is_false[places] for places in flags.results):
            raise AssumptionFailed("no row gives a result its gradient")
        if any(gradient_hooks(each) for each in unreached):  # Autograd would call the hook, and with None.
            if may_retry:
                raise AssumptionFailed("no row uses a tensor that has a gradient hook")
        elif unreached:
            _cut(unreached, [*results, *args], first_node)
        return results

    return run


def _cut(inputs: Sequence[Tensor], ends: Sequence[Any], first_node: int) -> None:
    """Drops what `inputs` get from the autograd nodes behind `ends`, of those numbered from `first_node`."""
    edges = {get_gradient_edge(each)[:2] for each in inputs}
    pending, seen = [each.grad_fn for each in ends if isinstance(each, Tensor)], set()
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen or node_number(node) < first_node:
            continue
        seen.add(node)
        pending += [source for source, _ in node.next_functions]
        if any(is_cut := [edge in edges for edge in node.next_functions]):
            drop_gradients(node, lambda is_cut=is_cut: is_cut)  # type: ignore[misc]


def drop_gradients(node: Any, are_dropped: Callable[[], Sequence[bool]]) -> None:
    """Makes an autograd node give None to some of its inputs. It asks which ones during backward."""
    node.register_hook(
        lambda gradients, _: tuple(None if drop else each for each, drop in zip(gradients, are_dropped(), strict=True))
    )
