"""What batching rules are written in: making, broadcasting, mapping and reducing views."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.reductions import REDUCTIONS, accumulator
from jagfuse.ir.row_loop import SCALAR_DTYPES, kind_of
from jagfuse.ir.symbols import SYMBOLIC, memory
from jagfuse.ir.transfers import moved
from jagfuse.passes.batching.levels import Level, deepest
from jagfuse.passes.batching.memory import Memory
from jagfuse.passes.batching.views import ONE, Frame, Shape, Storage, View
from jagfuse.passes.shared.emit import Emitter


class Batch(Memory):
    def __init__(self, device: torch.device, emitter: Emitter) -> None:
        super().__init__(Level(device), emitter)
        self.accesses = []
        self.scopes: dict[sympy.Basic, Level] = {}
        """The level of each loop and branch on the tape."""
        self.opened: list[int] = []
        """For each open loop or branch, the number of accesses made before it."""
        self.written: set[int | None] = set()
        """The memory of the tape's tensors that are changed in place."""
        self.learning: set[int | None] = set()
        """The memory of the tape's tensors that may need a gradient."""
        self.referenced: set[int] = set()
        """The `id`s of the tape's tensors that are operands or results."""
        self.tiles: dict[Any, Any] = {}
        """The pieces that, over a whole loop, cover a shared tensor."""
        self.operands: dict[Storage, fx.Node] = {}
        """The node behind each tensor that the loop is given."""
        self.sharded: dict[Storage, Callable[..., Tensor]] = {}
        """For the stand-in of each sharded table, what emits a lookup in the table itself."""
        self.draws: dict[Any, Any] = {}
        """The random numbers that each step has drawn on a level."""
        self.by_row: dict[Any, tuple[str, Level]] = {}
        """For each step that runs row by row: its function, and the level that it runs on."""
        self.joined: dict[Storage, list[View]] = {}
        """The pieces of each matrix that is made of some side by side, where none of them is ever changed."""
        self.stacks: dict[Storage, list[Tensor]] = {}
        """The members of each stack of weights."""
        self.masks: dict[int, Any] = {}
        """What `groups` knows of the tape's tensors, by their `id`."""
        self.exits: dict[Level, Tensor] = {}
        """On a loop that can stop early: the way out that each step takes, or 0."""
        self.scanned: set[tuple[Storage, Level]] = set()
        """The tensors whose places a scan passes on among the steps of a loop."""
        self.graph = emitter.editor.graph
        self._pinned = False

    @contextlib.contextmanager
    def inside(self, level: Level) -> Iterator[None]:
        before = self.level, self.floor
        self.enter(level)
        try:
            yield
        finally:
            self.level, self.floor = before

    def enter(self, level: Level) -> None:
        self.level = level
        self.floor = deepest([self.root, *(each for each in level.below(self.root) if not each.is_uniform)])

    @contextlib.contextmanager
    def unlogged(self) -> Iterator[None]:
        count = len(self.accesses)
        yield
        del self.accesses[count:]

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps even work on shared tensors inside the current branch."""
        self._pinned = True
        yield
        self._pinned = False

    def learns(self, traced: Tensor) -> bool:
        return memory(traced) in self.learning

    def frame_for(self, views: Sequence[View], shape: Shape, last: Sequence[int] = ()) -> Frame:
        """Work moves out of loops that it does not depend on. Only work on shared tensors leaves a branch."""
        scope = deepest([self.scope_of(views), self.scope(shape)])
        return self.frame(
            shape, scope if scope is self.root and not self._pinned else deepest([scope, self.floor]), last
        )

    def shared(self, tensor: Tensor) -> View:
        return self.wrap(moved(tensor, self.root.device).unsqueeze(0), Frame(self.root, (), {}))

    def is_shared(self, view: View) -> bool:
        """Whether it is one dense tensor for all rows."""
        return self.scope_of([view]) is self.root and not any(map(self.varies, view.shape))

    def whole(self, view: View) -> Tensor:
        """The tensor that a shared view shows."""
        return self.read(view, self.frame(view.shape, self.root)).squeeze(0)

    def scalar(self, expr: sympy.Basic) -> View:
        scope = self.scope([expr])
        return self.wrap(self.on(expr, scope), Frame(scope, (), {}))

    def formula(self, view: View) -> sympy.Expr:
        """A name for the one element of `view`, as a Python number, which passes no gradient."""
        frame = self.frame_for([view], ())
        return self.name(frame.scope, self.read(view.without(range(view.rank)), frame).detach())

    def full(self, shape: Shape, value: Any, dtype: torch.dtype) -> View:
        expr = self.expr(value)
        if self.varies(expr):
            return self.map(lambda data: data.to(dtype), self.expand(self.scalar(expr), shape))
        frame = self.frame(shape, self.scope(shape))
        value = self.number(expr) if isinstance(value, SYMBOLIC) else value
        return self.wrap(torch.full(self.dense_shape(frame), value, dtype=dtype, device=self.root.device), frame)

    def arange(self, count: sympy.Expr) -> View:
        frame = self.frame((count,), self.scope([count]))
        return self.wrap(self.position(frame, frame.shape, 0, frame.bottom), frame)

    def expand(self, view: View, shape: Shape) -> View:
        """Broadcasts `view`. Sizes that are only assumed to match are checked."""
        new = len(shape) - view.rank
        for own, wanted in zip(view.shape, shape[new:], strict=True):
            if own != 1:
                self.require_equal(own, wanted)
        sources = [
            None if own == 1 and wanted != 1 else dim
            for dim, (own, wanted) in enumerate(zip(view.shape, shape[new:], strict=True))
        ]
        return view.rearranged([*[None] * new, *sources], shape)

    def common_shape(self, views: Sequence[View]) -> Shape:
        """A dense size is preferred to a ragged one, which must then equal it."""
        shape = []
        for dim in range(-max(view.rank for view in views), 0):
            sizes = [view.shape[dim] for view in views if view.rank >= -dim and view.shape[dim] != 1]
            shape.append(min(sizes, key=self.varies, default=ONE))
        return tuple(shape)

    def map(self, function: Callable[..., Tensor], *views: View) -> View:
        """Applies `function` to the data of `views`, broadcast together."""
        shape = self.common_shape(views)
        frame = self.frame_for(views, shape)
        return self.wrap(function(*(self.read(self.expand(view, shape), frame) for view in views)), frame)

    def copy(self, view: View, dtype: torch.dtype | None = None) -> View:
        return self.map(lambda data: data.to(dtype or view.dtype), view)

    def borrow(self, copy: View, *sources: View) -> View:
        """Marks `copy` as what, in eager, may share memory with `sources`."""
        for source in sources:
            copy.storage.borrowed += [*source.storage.borrowed, (source.storage, source.storage.version)]
        return copy

    def reduce(self, view: View, dims: Sequence[int], kind: str) -> View:
        """Keeps `dims`, with size 1. An empty row gives the identity."""
        frame = self.frame_for([view], view.shape, last=dims)
        data = self.read(view, frame)
        wide = data if REDUCTIONS[kind].picks else data.to(accumulator(data.dtype))
        if REDUCTIONS[kind].picks and any(view.shape[dim] == 0 for dim in dims):  # Torch would refuse to pick.
            widths = [
                width for dim in reversed(range(view.rank)) for width in (0, int(dim in dims and view.shape[dim] == 0))
            ]
            wide = torch.nn.functional.pad(wide, widths, value=REDUCTIONS[kind].identity(wide.dtype))
        if dense := [dim + 1 for dim in dims if dim not in frame.levels]:
            wide = REDUCTIONS[kind].dense(wide, dense, True)
        rest = Frame(frame.scope, view.shape, {dim: level for dim, level in frame.levels.items() if dim not in dims})
        return self.wrap(frame.bottom.reduce(wide, rest.bottom, kind).to(data.dtype), rest)

    def add(self, target: View, term: View) -> None:
        """`target += term`. Rows that all add to the same place are summed first."""
        scope = deepest([self.scope_of([target]), target.storage.owner])
        if scope is self.level or any(map(self.varies, target.shape)):
            return self.write(target, term, accumulate=True)
        data = self.read(term, Frame(self.level, term.shape, {}))
        total = self.level.reduce(data.to(accumulator(data.dtype)), scope, "sum").to(data.dtype)
        with self.inside(scope):
            self.write(target, self.wrap(total, Frame(scope, term.shape, {})), accumulate=True)

    def require_all(self, condition: View, error: str, message: str) -> None:
        frame = self.frame(condition.shape, deepest([self.scope_of([condition]), self.floor]))
        self.require(self.read(condition, frame), error, message)

    def require_that(self, test: Callable[..., Tensor], exprs: Sequence[sympy.Expr], error: str, message: str) -> None:
        level = self.checking_level(*exprs)
        self.require(test(*(self.on(expr, level) for expr in exprs)), error, message)

    def derive(self, function: Callable[..., Tensor], *exprs: sympy.Expr) -> sympy.Expr:
        """A name for a tensor function of integers."""
        level = self.scope(exprs)
        return self.name(level, function(*(self.on(expr, level) for expr in exprs)))

    def count(self, expr: sympy.Expr) -> sympy.Expr:
        """A size that the body asks for. Kernels must never see a negative one."""
        if not self.varies(expr) or expr in self.counts:
            return expr
        self.require_that(lambda size: size >= 0, [expr], "RuntimeError", "a size in a batched loop is negative")
        return self.counted(self.derive(lambda size: size.clamp(min=0), expr))

    def counted(self, expr: sympy.Expr) -> sympy.Expr:
        self.counts.add(expr)
        return expr

    def gather_levels(self, data: Tensor, level: Level, scope: Level, shape: Shape, dim: int) -> View:
        """Joins all that `level` has under each element of `scope` along `dim`, which has size 1 in `data`."""
        levels = level.below(scope)
        if scope is self.root or all(each.is_uniform for each in levels):
            count = level.size if scope is self.root else math.prod(each.counts for each in levels)
            grouped = data.unsqueeze(0) if scope is self.root else data.reshape(scope.size, count, *data.shape[1:])
            return self.wrap(grouped.squeeze(dim + 2).movedim(1, dim + 1), Frame(scope, shape, {}))
        assert level.parent is not None
        lengths = level.parent.reduce(level.lengths, scope, "sum")
        size = self.counted(self.name(scope, lengths))
        shape = (*shape[:dim], size, *shape[dim + 1 :])
        return self.wrap(data, Frame(scope, shape, {dim: scope.child(lengths, level.size)}))

    def dim_as_level(self, view: View, dim: int, scope: Level) -> tuple[Tensor, Level]:
        """The data of `view` with `dim`, its only ragged dimension if it has one, as a level under `scope`."""
        frame = self.frame(view.shape, scope)
        if frame.levels.keys() - {dim}:
            raise Declined("a result is ragged in more than one dimension", "pad or flatten it inside the loop")
        data = self.read(view, frame)
        if frame.levels:
            return data, frame.bottom
        level = scope.child(self.number(view.shape[dim]))
        moved = data.unsqueeze(dim + 2).movedim(dim + 1, 1)
        return moved.reshape(level.size, *moved.shape[2:]), level

    def as_view(self, value: Any) -> View:
        return value if isinstance(value, View) else self.full((), value, SCALAR_DTYPES[kind_of(value)])
