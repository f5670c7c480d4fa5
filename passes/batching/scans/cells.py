"""A tensor whose places the steps of a loop read and write, as in `out[t] = out[t - 1] * decay + x[t]`.

Some of its axes say where a step works, and the others make a *cell*. Each step gets a copy of the cells that it uses,
from whichever step wrote them last, and may change one. The tensor itself is written once, after the loop.
"""

import math
from collections.abc import Callable, Sequence

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.jagged import ops
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import memory
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.levels import Level
from jagfuse.passes.batching.scans.lessons import CONFLICT, CONFLICT_HINT, Memory
from jagfuse.passes.batching.tape import SHARES_MEMORY, Step
from jagfuse.passes.batching.views import ONE, Frame, Term, View

# Each step keeps a whole cell, though it may write only a part. This bounds what that wastes.
MAX_SPARSE_CELL = 1024

_KEEPERS = (row_loop.collect, row_loop.concatenate, row_loop.carried, row_loop.carry_out, row_loop.last)

Place = tuple[sympy.Expr, ...]


def uses_of(key: Memory, steps: Sequence[Step], views: Sequence[Step]) -> tuple[dict[int, Tensor], set[int], set[int]]:
    """By `id`: the views of a tensor that `steps` use, those written through, and those read from then on."""
    origins: dict[int, set[int]] = {}
    used, written, late = dict[int, Tensor](), set[int](), set[int]()

    def behind(values: object) -> set[int]:
        own = [each for each in tensors_in(values) if memory(each) == key and id(each) not in origins]
        used.update({id(each): each for each in own})
        return {*map(id, own), *(origin for each in tensors_in(values) for origin in origins.get(id(each), ()))}

    for step in (step for step in steps if step not in views):
        found = behind((step.args, step.kwargs))
        if found and step.op in _KEEPERS:
            raise Declined("the loop keeps a view of a tensor that its later steps may write", "keep a `.clone()`")
        late |= found if written or step.op is SHARES_MEMORY else set()
        written |= behind(step.args[0]) if step.writes else set()
        aliases = [each for each in tensors_in(step.result) if memory(each) == key or step.op is row_loop.either]
        origins |= {} if step.writes else dict.fromkeys(map(id, aliases), found)
    return used, written, late


class Cells:
    def __init__(
        self, batch: Batch, views: dict[int, View], written: set[int], late: set[int], outermost: Level
    ) -> None:
        """`views`, `written` and `late` are as `uses_of` gives them. The steps run in order within `outermost`."""
        self._batch, self._views, self._level, self._outermost = batch, views, batch.level, outermost
        self.storage = next(iter(views.values())).storage
        sizes, targets = self.storage.frame.shape, [views[key] for key in written]
        if any(view.storage is not self.storage for view in views.values()) or not targets:
            raise Declined(CONFLICT, CONFLICT_HINT)
        single = (axis for axis in range(len(sizes)) if all(view.terms[axis].dim is None for view in views.values()))
        self._axes = [axis for axis in single if len({view.terms[axis] for view in targets}) == 1]
        self._shape = tuple(size for axis, size in enumerate(sizes) if axis not in self._axes)
        elements = math.prod(self._shape, start=ONE)
        is_filled = any(math.prod(view.shape, start=ONE) == elements for view in targets)
        self.is_whole_tensor = not (self._axes or is_filled)
        """Whether each step keeps a copy of all of the tensor, to write a part of it."""
        if not batch.is_fixed(elements) or not (is_filled or guard_or_false(batch.number(elements) <= MAX_SPARSE_CELL)):
            raise Declined(CONFLICT, CONFLICT_HINT)
        self.places = list(dict.fromkeys(map(self._place, [targets[0], *views.values()])))
        """The first is the one that a step writes."""
        self._written = self._address(self.places[0])
        for place in {self._place(views[key]) for key in late} & {*self.places[1:]}:
            batch.require(self._address(place) != self._written, "AssumptionFailed", "a step reads what it has written")
        self._keys, self._order = (self._written * self._level.size + self._level.numbers).sort()

    def first_values(self) -> list[Tensor]:
        """For each of `places`: what each step finds there if none has written it."""
        return [self._batch.read(self._cell(place), Frame(self._level, self._shape, {})) for place in self.places]

    def sources(self) -> list[Tensor]:
        """For each of `places`: where each step finds it in the history, which has `first_values` behind the steps."""
        steps, total = self._level.numbers, self._level.size
        writers = (self._last_writer(self._address(place), steps) for place in self.places)
        return [torch.where(each < 0, steps + total * count, each) for count, each in enumerate(writers, 1)]

    def redirected(self, cells: Sequence[View], part_of: Callable[..., View]) -> dict[int, View]:
        """Each use as a part of the copy of its cell."""
        copies = dict(zip(self.places, cells, strict=True))
        return {
            key: part_of(
                copies[self._place(view)],
                [term for axis, term in enumerate(view.terms) if axis not in self._axes],
                view.shape,
            )
            for key, view in self._views.items()
        }

    def write_back(self, values: View) -> None:
        """`values` are the cells as each step leaves them."""
        steps = self._level.numbers
        is_last = self._last_writer(self._written, torch.full_like(steps, self._level.size)) == steps
        with self._batch.inside(self._level.child(is_last.long())):
            self._batch.write(self._cell(self.places[0]), values)

    def _place(self, view: View) -> Place:
        return tuple(view.terms[axis].start for axis in self._axes)

    def _terms(self, place: Place) -> list[Term]:
        """An index from a branch may be out of range in the steps that do not take it."""
        batch, sizes = self._batch, [self.storage.frame.shape[axis] for axis in self._axes]
        return [
            Term(batch.derive(lambda at, n: at.minimum(n - 1).clamp(min=0), index, size))
            if batch.scope([index]).is_within(self._outermost)
            else Term(index)
            for index, size in zip(place, sizes, strict=True)
        ]

    def _cell(self, place: Place) -> View:
        chosen, lanes = dict(zip(self._axes, self._terms(place), strict=True)), iter(range(len(self._shape)))
        rank = len(self.storage.frame.shape)
        return View(self.storage, tuple(chosen.get(axis) or Term(dim=next(lanes)) for axis in range(rank)), self._shape)

    def _address(self, place: Place) -> Tensor:
        """A number for the cell that each step means."""
        batch = self._batch
        frame = batch.frame(tuple(self.storage.frame.shape[axis] for axis in self._axes), self.storage.owner)
        shape = batch.dense_shape(frame)
        numbers = batch.wrap(torch.arange(math.prod(shape), device=batch.root.device).view(shape), frame)
        with batch.unlogged():
            return batch.read(View(numbers.storage, tuple(self._terms(place)), ()), Frame(self._level, (), {}))

    def _last_writer(self, address: Tensor, before: Tensor) -> Tensor:
        """The last step ahead of `before` that writes to `address`, or -1."""
        first = address * self._level.size
        at = torch.searchsorted(self._keys, first + before) - 1
        key, step = (ops.take(each, [at.clamp(min=0)]) for each in (self._keys, self._order))
        return torch.where((at >= 0) & (key >= first), step, -1)
