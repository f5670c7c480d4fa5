"""What the CPU's scheduler finds out first: what threads may share, and how memory is best reached."""

import collections
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from jagfuse.lowering.program import ONE, ZERO, Buffer, Expr, Output, Program, Store, const, run_of, usual_product, walk

MAX_STACK_ELEMENTS = 1024
# A row with this many elements takes some tens of microseconds, which pays for its threads' meetings.
LONG_ROW_ELEMENTS = 2**18
# On a Zen 3, streaming a 12 MiB result was 1.3 to 1.7 times as fast. A smaller one is worth more in the caches.
STREAMED_BYTES = 8 * 2**20
# To clear and add a few copies of a result this large takes some tens of microseconds.
MAX_PRIVATE_ELEMENTS = 2**14
_CACHE_LINE = 64


class Plan:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.prefixes = [expr for expr in program.exprs if expr.op == "prefix"]
        same_for_all = (expr for expr in program.exprs if expr.op == "reduce" and not expr.axes)
        self.totals = [expr for expr in same_for_all if not expr.dtype.is_floating_point]
        """Reductions that are computed once, before the rows."""
        scatters = [store for store in program.stores if store.is_scatter and not program.steps]
        scattered = [store for store in scatters if not any(map(_is_own_row, store.index))]
        self.runs = {store: run for store in scattered if (run := self._run_written(store)) is not None}
        """The scatters whose rows may run at once, if the survey finds that they write runs in order."""
        others = [store for store in scattered if store not in self.runs]
        is_small = all(map(_is_small_sum, others)) and len({store.buffer.dtype for store in others}) == 1
        self.private = others if is_small else []
        """The scatters that add to a copy for each part of the rows."""
        self.colliding = [] if is_small else others
        is_cheap = not any(expr.op == "reduce" and expr.args[1].op == "item" for expr in program.exprs)
        can_deal = self.colliding == program.stores and all(map(_has_one_owner, self.colliding))
        self.is_dealt = is_cheap and can_deal and any(map(_is_wide, self.colliding))
        """Whether each thread walks all the rows, and writes only the places that are dealt to it."""
        self.is_serial = bool(self.colliding) and not self.is_dealt
        self.can_split = not (others or program.steps)
        self.shuffle = others[0] if self.is_dealt and self._could_shuffle(others[0]) else None
        """A scatter that may write each place once, as the gradient of a permutation or a group-by does."""
        self.gapless = [store for store in (*self.runs, self.shuffle) if store and self._could_cover(store)]
        """The scatters that need no zeros to add to, if the survey finds that they write all of their buffer."""
        items = program.splittable_axes() if self.can_split else []
        self.split = {axis: max(LONG_ROW_ELEMENTS // program.item_elements(axis), 16) for axis in items}
        """The item axes that threads can share, each with the length from which they do."""

    @property
    def sharing(self) -> Literal["deferred", "every"] | None:
        """The rows that all threads run together."""
        return "every" if self.is_dealt else "deferred" if self.split else None

    def _run_written(self, store: Store) -> Expr | None:
        """The window of the first dimension that a row writes, if it writes just one."""
        start, _ = run_of(store.index[0])
        return start if start.op == "window" and start.axes <= {self._program.row} else None

    def _could_shuffle(self, store: Store) -> bool:
        """Whether `store` is all that the kernel does, and has as many ids as places."""
        if self._program.statements != [store] or store.index[0].op != "check" or not self._could_cover(store):
            return False
        ids = gather_at(store.index[0], self._program).ids
        return ids is not None and ids.shape[0] is store.buffer.shape[0]

    def _could_cover(self, store: Store) -> bool:
        """Whether what `store` adds to zeros may turn out to be all of its buffer."""
        zeros = [Output(store.buffer, const(0, dtype)) for dtype in (torch.int64, torch.float64)]
        adds_to_zeros = store.mode == "add" and any(output in zeros for output in self._program.outputs)
        return adds_to_zeros and _fills_its_places(store)


def _fills_its_places(store: Store) -> bool:
    """Whether `store` writes each element of the places that it chooses, and just once. A diagonal does not."""
    first, *others = store.index
    spans = [ONE if place is ZERO else place.extent if place.op == "lane" else None for place in others]
    own = [axis for axis in store.axes if axis not in first.axes]
    is_once = Counter(place for place in others if place is not ZERO) == Counter(own)
    return is_once and spans == list(store.buffer.shape[1:])


def _is_small_sum(store: Store) -> bool:
    shape = store.buffer.shape
    is_small = all(extent.op == "const" for extent in shape) and usual_product(shape) <= MAX_PRIVATE_ELEMENTS
    return is_small and store.mode == "add" and store.buffer.dtype.itemsize >= 4


def _has_one_owner(store: Store) -> bool:
    return all(axis.op != "lane" for axis in store.index[0].axes)


def _is_wide(store: Store) -> bool:
    """Whether an item writes a cache line, which takes longer than to find out whose it is."""
    lanes = (axis.extent for axis in store.axes if axis.op == "lane")
    return usual_product(lanes) * store.buffer.dtype.itemsize >= _CACHE_LINE


def may_stream(store: Store) -> bool:
    """Whether `store` writes whole cache lines of a result that may be too large for the caches."""
    lane, width, size = store.index[-1:], store.buffer.shape[-1:], store.buffer.dtype.itemsize
    if not (lane and lane == store.axes[-1:] and lane[0].op == "lane" and lane[0].extent is width[0]):
        return False
    if store.mode == "scan" or any(lane[0] in place.axes for place in store.index[:-1]) or width[0].op != "const":
        return False
    is_static = all(extent.op == "const" for extent in store.buffer.shape)
    if is_static and math.prod(extent.attr for extent in store.buffer.shape) * size < STREAMED_BYTES:
        return False
    return 0 < width[0].attr <= MAX_STACK_ELEMENTS and width[0].attr * size % _CACHE_LINE == 0


@dataclass(frozen=True)
class Gather:
    """Rows of `tables` are read at a checked index, which is the element `place` of `ids` if that is known."""

    tables: list[Buffer]
    ids: Buffer | None = None
    place: Expr | None = None


def gather_at(check: Expr, program: Program) -> Gather:
    loaded = {load.attr for load in program.exprs if load.op == "load" and load.args[:1] == (check,)}
    tables = [table for table in program.inputs if table in loaded and len(table.shape) == 2 and table.unit_dim == 1]
    source = check.args[0]
    while source.op in ("cast", "where"):  # A negative id wraps in the other arm.
        source = source.args[-1]
    if source.op == "load" and len(source.args) == 1:
        start, item = run_of(source.args[0])
        if item is not None and start.op == "window" and start.args[2] is source.attr.shape[0]:
            return Gather(tables, source.attr, source.args[0])
    return Gather(tables)


def is_run_of(item: Expr, load: Expr) -> bool:
    """Whether `load` reads the next row of a matrix for each `item`."""
    is_matrix = load.op == "load" and len(load.args) == 2 and load.attr.unit_dim == 1
    return is_matrix and run_of(load.args[0])[1] is item


def loop_order(axes: Iterable[Expr], expr: Expr) -> list[Expr]:
    """Items go outside, and the lane along which most loads are contiguous goes inside."""
    loads = [each for each in walk([expr]) if each.op == "load" and each.attr.unit_dim is not None]
    contiguous = collections.Counter(axis for load in loads for axis in load.args[load.attr.unit_dim].axes)
    return sorted(
        axes, key=lambda axis: (1, contiguous[axis], axis.attr) if axis.op == "lane" else (0, 0, len(axis.axes))
    )


def _is_own_row(index: Expr) -> bool:
    """Whether `index` is the row's own number plus a constant."""
    if index.op == "add":
        return any(_is_own_row(arg) and not other.axes for arg, other in (index.args, index.args[::-1]))
    return index.op == "row" or (index.op == "check" and _is_own_row(index.args[0]))
