"""A row loop: a body traced once, on a symbolic row index, between markers.

    pooled = []                                          def body(values, offsets, count):
    for i in range(len(offsets) - 1):                        i = each(count)
        pooled.append(values[offsets[i] : ...].sum(0))       item = subscript(values, slice(...)).sum(0)
                                                             close(i)
                                                             return (collect(item, i),)

The graph calls `row_loop(*operands)`. Inner loops and branches are further markers in the same flat
body: a branch is a loop that runs once or not at all. Markers only ever see fake tensors. They give the fake
value of their result, and the batching pass gives them their meaning.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from jagfuse.ir.compat.dispatch import current_fake_mode
from jagfuse.ir.compat.symbolic import is_integer_from_data, rename_symbol
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.diagnostics import Declined, Location
from jagfuse.ir.symbols import expression, margins, same

Scalar = bool | int | float | torch.SymBool | torch.SymInt | torch.SymFloat
listeners: list[Callable[[Any, Sequence[Any]], Any]] = []
"""While a body is being recorded, the last of these is called in place of each marker."""

IS_A_CONVERSION = "jagfuse_is_a_conversion"
"""In the `meta` of arithmetic that stands for `int` or `float`, which give a number whatever they are given."""

_equal_symbols: weakref.WeakKeyDictionary[ShapeEnv, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_loop_counts: weakref.WeakKeyDictionary[ShapeEnv, dict[Any, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Origin:
    """A piece of the user's code in a body. `site` means something only to whoever captured it."""

    site: Any
    where: Location
    summary: str


class LoopDeclined(Exception):
    def __init__(self, origins: Sequence[Origin], cause: Declined) -> None:
        super().__init__(cause.reason)
        self.origins, self.cause = origins, cause


def row_loop(*operands: Any) -> tuple[Tensor, ...]:
    """Its node's `meta` holds the `body`, a graph module over `operands`, and the `origins` of that."""
    raise RuntimeError("a jagfuse row loop must be batched before its graph runs")


def marker(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def announced(*args: Any) -> Any:
        return listeners[-1](announced, args) if listeners else function(*args)

    return announced


def _shape_env() -> ShapeEnv:
    return current_fake_mode().shape_env


def new_size() -> torch.SymInt:
    size = _shape_env().create_unbacked_symint()
    check_that(size >= 0)
    return size


def is_data_dependent(size: Any) -> bool:
    return bool(free_unbacked_symbols(expression(size)))


def is_always_inside(index: torch.SymInt, size: int) -> bool:
    """Whether `0 <= index < size` in every iteration. It may add guards, so that every trace gets the same answer."""
    env = index.node.shape_env
    counts = {symbol: env.replace(count) for symbol, count in _loop_counts.get(env, {}).items()}
    gaps = margins(expression(index), expression(size), counts)
    return not any(map(free_unbacked_symbols, gaps)) and all(env.evaluate_expr(gap >= 0) for gap in gaps)


def kind_of(scalar: Any) -> type:
    """`bool`, `int` or `float`, for a Python or a symbolic number."""
    return {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}.get(type(scalar), type(scalar))


SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def as_fake_tensor(value: Tensor | Scalar) -> Tensor:
    return value if isinstance(value, Tensor) else torch.empty((), dtype=SCALAR_DTYPES[kind_of(value)])


def _like(value: Tensor | Scalar, shape: Sequence[Any] | None = None, requires_grad: bool = False) -> Any:
    if isinstance(value, Tensor):
        leaf = torch.empty(value.shape if shape is None else shape, dtype=value.dtype, device=value.device)
        return leaf.requires_grad_(value.requires_grad or requires_grad).clone()
    env, kind = _shape_env(), kind_of(value)
    if kind is bool:
        return env.create_unbacked_symint() != 0
    return env.create_unbacked_symfloat() if kind is float else env.create_unbacked_symint()


@marker
def each(count: int) -> torch.SymInt:
    """Opens a loop of `count` iterations, and gives its index."""
    index = new_size()
    _loop_counts.setdefault(_shape_env(), {})[expression(index)] = expression(count)
    return index


@marker
def when(condition: Tensor | Scalar, expected: bool) -> torch.SymInt:
    """Opens a branch, for the rows in which the truth of `condition` is `expected`."""
    return new_size()


@marker
def close(scope: torch.SymInt) -> None:
    """Ends a loop or a branch."""


@marker
def stop(loop: torch.SymInt, exit: int) -> None:
    """The iteration that gets here is the last. `exit` counts the ways out of the loop, from 1."""


@marker
def exit_of(loop: torch.SymInt) -> torch.SymInt:
    """The way by which the closed `loop` was left, or 0 if it ran to its end."""
    return new_size()


@marker
def ran(scope: torch.SymInt, times: int, device: torch.device, *flags: Tensor) -> Tensor:
    """Whether the closed `scope` ran `times` times. With `flags`: for each element, with one of them true."""
    return torch.empty(flags[0].shape if flags else (), dtype=torch.bool, device=device)


@marker
def member(index: torch.SymInt, tensors: list[Tensor]) -> Tensor:
    """`tensors[index]`, of tensors that are alike."""
    return tensors[0].clone()


@marker
def assume(condition: Tensor | Scalar, expected: bool, error: str, message: str) -> None:
    """The batched code raises `error` if, in any row that gets here, the truth of `condition` is not `expected`."""


def require(condition: Tensor | Scalar, message: str) -> None:
    """Where `condition` does not hold throughout, the code as written runs, and raises its own error if it has one."""
    assume(condition.all() if isinstance(condition, Tensor) else condition, True, "AssumptionFailed", message)


@marker
def either(first: torch.SymInt, chosen: Any, second: torch.SymInt, other: Any) -> Any:
    """`chosen` in the rows that took the branch `first`, and `other` in those that took `second`."""
    if not isinstance(chosen, Tensor) or not isinstance(other, Tensor):
        return _like(
            max(
                chosen,
                other,
                key=lambda value: (isinstance(value, Tensor), kind_of(value) is float, kind_of(value) is int),
            )
        )
    shape = [left if same(left, right) else new_size() for left, right in zip(chosen.shape, other.shape, strict=True)]
    return _like(chosen, shape, other.requires_grad)


@marker
def carried(loop: torch.SymInt, initial: Tensor | Scalar, name: str, *wider: Any) -> Any:
    """The variable `name` as an iteration finds it: `initial`, or what the one before left.

    `wider` is `float`, or the shape, dtype and device of a tensor, if `initial` is to be converted to that.
    """
    if wider[1:]:
        return torch.empty(wider[0], dtype=wider[1], device=wider[2])
    return _like(0.0 if wider else initial)


@marker
def carry_out(loop: torch.SymInt, start: Tensor | Scalar, end: Tensor | Scalar, grows: int | None = None) -> Any:
    """Says that an iteration turns the carried value `start` into `end`, and gives its value after the loop.

    If that is by concatenating to it, `grows` is the dimension.
    """
    if grows is None or not isinstance(end, Tensor):
        return _like(end)
    return _like(end, [new_size() if dim == grows % end.dim() else size for dim, size in enumerate(end.shape)])


@marker
def last(loop: torch.SymInt, value: Tensor | Scalar, ragged: Sequence[int], has_run: bool = True) -> Any:
    """What `value` was in the last iteration. Its dimensions `ragged` differ from row to row.

    Unless the loop `has_run`, the result is used only where it has.
    """
    if not isinstance(value, Tensor):
        return _like(value)
    return _like(value, [new_size() if dim in ragged else size for dim, size in enumerate(value.shape)])


@marker
def collect(item: Tensor | Scalar, scope: torch.SymInt, count: int | None) -> Tensor:
    """Stacks the values that `item` had in the closed `scope`. `count` is how many there are, if that is known."""
    item = as_fake_tensor(item)
    return _like(item, [new_size() if count is None else count, *item.shape])


@marker
def concatenate(item: Tensor, scope: torch.SymInt, dim: int, total: int | None) -> Tensor:
    """Joins the values that `item` had in the closed `scope`, along its ragged `dim`."""
    return _like(item, [*item.shape[:dim], new_size() if total is None else total, *item.shape[dim + 1 :]])


@marker
def partition(lengths: Tensor, total: int, error: str, message: str) -> None:
    """Checks that `lengths` cuts `total` items into pieces."""


@marker
def piece(values: Tensor, dim: int, lengths: Tensor, index: int, length: int) -> Tensor:
    """`values.split(lengths.tolist(), dim)[index]`, which is `length` long, for lengths that are known to fit."""
    check_that(length >= 0)
    return values.as_strided([*values.shape[:dim], length, *values.shape[dim + 1 :]], values.stride(), new_size())


def unify(size: Any, key: Hashable) -> Any:
    """Gives equal values one symbol. `key` is all that the value of `size` depends on."""
    if not isinstance(size, torch.SymInt) or not (symbol := expression(size)).is_Symbol:
        return size
    env = _shape_env()
    first = _equal_symbols.setdefault(env, {}).setdefault(key, symbol)
    if all(map(is_integer_from_data, (first, symbol))) and int(first.name[1:]) < int(symbol.name[1:]):
        rename_symbol(env, symbol, first)
    return size
