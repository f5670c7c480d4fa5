"""The operator for a loop whose steps depend on each other. It owns the code of one step, and its backward.

The steps lie end to end, and `lengths` cuts them into *sequences*. Each kind of state has a *history*, with an entry
for each step, and behind those the `firsts` that it starts from. The steps of a sequence run in order:

    states = [histories[k][source[j]] for k, source in zip(reads, sources)]
    histories[0][j], histories[1][j], ... = step(*states, *(each[j] for each in items), *shared)

For a variable, the source is the step before. For a tensor that the loop writes, it is the last step that wrote the
place. Backward is such a loop too, in reverse, and finds the gradients of the states alone. All others are then found
for all steps at once.
"""

import functools
import json
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.library import custom_op

from jagfuse.ir.compat.dispatch import with_autograd
from jagfuse.ir.compat.operators import OpOverload
from jagfuse.ir.errors import CHECKS
from jagfuse.ir.jagged import LENGTHS_OUT_OF_RANGE, WAITS, ops
from jagfuse.ir.reductions import accumulator

aten = torch.ops.aten

Update = tuple[int, Tensor, Tensor]
"""A history's number, places in it, and what goes there."""


@dataclass(frozen=True)
class Recurrence:
    calls: list[tuple[str, list[Any], dict[str, Any]]]
    """The code of any number of steps at once. `{"value": k}` counts through the sizes, the operands and the calls."""
    results: list[Any]
    reads: list[int]
    stops: bool = False
    """Whether a last result is a flag that ends a sequence. The operator then gives only the number of steps taken."""
    learning: list[int] = field(default_factory=list)
    """In backward: the histories whose whole gradients are the `firsts`. The states then come first among the items."""

    @classmethod
    def of(cls, graph: fx.Graph, inputs: Sequence[fx.Node], reads: list[int], stops: bool) -> "Recurrence":
        calls = [node for node in graph.nodes if node.op == "call_function"]
        numbers = {node: number for number, node in enumerate([*inputs, *calls])}

        def spelled(values: Any) -> Any:
            return fx.node.map_aggregate(values, lambda each: _spelled(each, numbers))

        code = [(_name_of(node.target), spelled(node.args), spelled(node.kwargs)) for node in calls]
        return cls(code, spelled(graph.output_node().args[0]), reads, stops)

    def text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Recurrence":
        return Recurrence(**json.loads(text))

    def step(
        self, sizes: Sequence[int], operands: Sequence[Tensor], spell: Callable[[Any], Any] = lambda function: function
    ) -> list[Tensor]:
        """The first of `sizes` is the number of steps. `spell` gives what is called in the place of each function."""
        values: list[Any] = [*sizes, *operands]
        for name, args, kwargs in self.calls:
            options = {key: _filled(each, values) for key, each in kwargs.items()}
            values.append(spell(_resolved(name))(*_filled(args, values), **options))
        return _filled(self.results, values)

    def pull_back(
        self, sizes: Sequence[int], operands: Sequence[Tensor], wanted: Sequence[int], gradients: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """The gradients of those among the operands `wanted` that get any, from those of the results."""
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_(place in wanted) for place, each in enumerate(operands)]
            results = self.step(sizes, leaves)
            pairs = [(results[k], each.to(results[k].dtype)) for k, each in zip(self.learning, gradients, strict=True)]
            if not (pairs := [pair for pair in pairs if pair[0].requires_grad]) or not wanted:
                return {}
            outputs, given = zip(*pairs, strict=True)
            found = torch.autograd.grad(outputs, [leaves[place] for place in wanted], given, allow_unused=True)
        return {place: each for place, each in zip(wanted, found, strict=True) if each is not None}

    def advance(
        self,
        steps: Tensor,
        histories: Sequence[Tensor],
        sources: Sequence[Tensor],
        items: Sequence[Tensor],
        shared: Sequence[Tensor],
        sizes: Sequence[int],
    ) -> tuple[list[Update], Tensor | None]:
        """What `steps` write, or in backward add, and if it `stops`, which of them are the last.

        Each is of another sequence. `sources` and `items` have only their entries.
        """
        sizes = [steps.shape[0], *sizes[1:]]
        if not self.learning:
            states = [ops.take(histories[k], [source]) for k, source in zip(self.reads, sources, strict=True)]
            results = self.step(sizes, [*states, *items, *shared])
            return [(k, steps, results[k]) for k in range(len(histories))], results[-1] if self.stops else None
        wanted = [place for place, k in enumerate(self.reads) if k in self.learning]
        found = self.pull_back(sizes, [*items, *shared], wanted, [ops.take(each, [steps]) for each in histories])
        return [(self.learning.index(self.reads[place]), sources[place], each) for place, each in found.items()], None

    def room_for(self, first: Tensor, steps: int) -> Tensor:
        """An empty history that is to end in `first`."""
        return first.new_empty(first.shape[0] + (0 if self.learning else steps), *first.shape[1:])


def _name_of(function: Any) -> str:
    """A view need not be one when the operands lie otherwise than they were traced."""
    function = aten.reshape.default if function in (aten.view.default, aten._unsafe_view.default) else function
    if isinstance(function, OpOverload):
        return f"torch:ops.{function}"
    return f"{function.__module__}:{function.__name__}"


_resolved = functools.cache(pkgutil.resolve_name)


def _spelled(value: Any, numbers: dict[fx.Node, int]) -> Any:
    if isinstance(value, fx.Node):
        return {"value": numbers[value]}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"name": str(value)}
    return str(value) if isinstance(value, torch.device) else value


def _filled(spelled: Any, values: Sequence[Any]) -> Any:
    if isinstance(spelled, dict):
        return values[spelled["value"]] if "value" in spelled else _resolved(spelled["name"])
    return [_filled(each, values) for each in spelled] if isinstance(spelled, list) else spelled


@custom_op("jagfuse::recur", mutates_args=(), tags=WAITS)
def recur(
    recurrence: str,
    lengths: Tensor,
    firsts: Sequence[Tensor],
    sources: Sequence[Tensor],
    items: Sequence[Tensor],
    shared: Sequence[Tensor],
    sizes: Sequence[int],
) -> list[Tensor]:
    """The histories. The first of `sizes` is the sum of `lengths`.

    This reference takes the same step of all running sequences at once.
    """
    plan = Recurrence.parse(recurrence)
    if bool((lengths < 0).any()) or int(lengths.sum()) != sizes[0]:
        raise CHECKS["RuntimeError"](LENGTHS_OUT_OF_RANGE)
    histories, taken = [plan.room_for(each, sizes[0]).zero_() for each in firsts], torch.zeros_like(lengths)
    for history, first in zip(histories, firsts, strict=True):
        history[len(history) - len(first) :] = first
    ends, running = lengths.cumsum(0), lengths.nonzero()[:, 0]
    while len(running):
        steps = (ends - 1 - taken if plan.learning else ends - lengths + taken)[running]
        own_sources, own_items = ([each[steps] for each in group] for group in (sources, items))
        with with_autograd(), torch.no_grad():
            updates, stops = plan.advance(steps, histories, own_sources, own_items, shared, sizes)
        for k, places, values in updates:
            histories[k].index_put_((places,), values.to(histories[k].dtype), accumulate=bool(plan.learning))
        taken[running] += 1
        goes_on = (taken < lengths)[running]
        running = running[goes_on if stops is None else goes_on & ~stops]
    return [taken] if plan.stops else histories


@recur.register_fake
def _fake(recurrence: str, lengths: Tensor, firsts: Sequence[Tensor], *operands: Any) -> list[Tensor]:
    plan, (*_, sizes) = Recurrence.parse(recurrence), operands
    return [lengths.new_empty(lengths.shape)] if plan.stops else [plan.room_for(each, sizes[0]) for each in firsts]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.recurrence, lengths, _, sources, items, shared, ctx.sizes = inputs
    ctx.wanted = [place for place, each in enumerate([*items, *shared], len(sources)) if each.requires_grad]
    ctx.counts = [*map(len, (output, sources, items, shared))]
    ctx.save_for_backward(lengths, *output, *sources, *items, *shared)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    lengths, *saved = ctx.saved_tensors
    rest, count = iter(saved), ctx.sizes[0]
    histories, sources, items, shared = ([next(rest) for _ in range(size)] for size in ctx.counts)
    learning = [k for k, each in enumerate(histories) if each.is_floating_point()]
    plan = replace(Recurrence.parse(ctx.recurrence), learning=learning)
    states = [ops.take(histories[k].detach(), [source]) for k, source in zip(plan.reads, sources, strict=True)]
    given = [gradients[k].to(accumulator(gradients[k].dtype)) for k in learning]
    totals = recur(plan.text(), lengths, given, sources, [*states, *items], shared, ctx.sizes)

    found = plan.pull_back(ctx.sizes, [*states, *items, *shared], ctx.wanted, [each[:count] for each in totals])
    of_items, of_shared = (
        [found.get(len(states) + start + place) for place in range(len(group))]
        for start, group in ((0, items), (len(items), shared))
    )
    of_firsts = {k: each[count:].to(histories[k].dtype) for k, each in zip(learning, totals, strict=True)}
    return None, None, [*map(of_firsts.get, range(len(histories)))], [None] * len(sources), of_items, of_shared, None


recur.register_autograd(_backward, setup_context=_save)
