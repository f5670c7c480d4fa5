"""A recurrence as torch's `while_loop`, whose body takes one step of all the sequences that are still running."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.operators import while_loop_op
from jagfuse.ir.jagged import ops
from jagfuse.ir.recurrence import Recurrence
from jagfuse.lowering.portable.jagged import check_lengths, starts


def recur(
    spell: Callable[[Any], Any],
    recurrence: str,
    lengths: Tensor,
    firsts: Sequence[Tensor],
    sources: Sequence[Tensor],
    items: Sequence[Tensor],
    shared: Sequence[Tensor],
    sizes: Sequence[Any],
) -> list[Tensor]:
    """`spell` gives the ATen form of each function that a step calls."""
    plan, take = Recurrence.parse(recurrence), spell(ops.take)
    check_lengths(lengths, sizes[0])
    histories = [torch.cat([each.new_zeros(sizes[0], *each.shape[1:]), each]).contiguous() for each in firsts]
    # The body may use nothing but what it is given. A size is given as a tensor that has it, and holds nothing.
    groups = histories, [starts(lengths)], sources, items, shared, [lengths.new_empty(size, 0) for size in sizes[1:]]

    def goes_on(taken: Tensor, ends: Tensor, *_: Tensor) -> Tensor:
        return (taken < ends).any()

    def step(taken: Tensor, ends: Tensor, *flat: Tensor) -> tuple[Tensor, ...]:
        rest = iter(flat)
        histories, (firsts,), sources, items, shared, sized = ([*itertools.islice(rest, len(each))] for each in groups)
        running = (is_running := taken < ends).nonzero()[:, 0]
        steps = (firsts + taken)[running]
        states = [take(histories[k], [source[steps]]) for k, source in zip(plan.reads, sources, strict=True)]
        own_sizes = [each.shape[0] for each in (steps, *sized)]
        results = plan.step(own_sizes, [*states, *(each[steps] for each in items), *shared], spell)
        histories = [
            each.index_put((steps,), new.to(each.dtype)) for each, new in zip(histories, results, strict=False)
        ]
        taken = taken + is_running
        if plan.stops:
            return (
                taken,
                ends.index_put((running,), torch.where(results[-1], taken[running], ends[running])),
                *histories,
            )
        return taken, ends.clone(), *histories

    carried: Any = torch.zeros_like(lengths), lengths.clone(), *histories
    given = tuple(each.clone() for each in itertools.chain(*groups[1:]))  # No two may share memory.
    taken, _, *histories = while_loop_op(goes_on, step, carried, given)
    return [taken] if plan.stops else histories
