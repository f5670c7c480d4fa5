"""The last resort for an operator that has no batching rule: one op that calls it on every row.

If many rows have one shape, they go through `torch.vmap` together, where it can. Backward runs it all again, under
autograd. A tensor for each row is held as the batcher holds it: its items along dimension 0, with the ragged
dimensions nested from left to right there, and of size 1 in their own places.
"""

import functools
import itertools
import json
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jagfuse.ir.compat.dispatch import with_autograd
from jagfuse.ir.compat.operators import schema_of, without_vmap_fallback
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.errors import AssumptionFailed

# To enter `vmap` costs about as much as this many calls of a small operator.
MIN_GROUP = 6

Key = tuple[int, ...]
"""One row's sizes. The first is always 0."""
Part = tuple[Any, Tensor]
"""One result: the items of all rows, without the ragged dimensions, and each row's sizes along those."""

_without_vmap: set[str] = set()
"""The functions that `vmap` has failed on, for rows that they then took one by one."""


def refuse_unrepeatable(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Backward calls the operator again, and hands on a dense gradient."""
    given = dict(zip((each.name for each in schema_of(op).arguments), args, strict=False)) | kwargs
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Declined(f"{op} draws random numbers, and has no batching rule", "draw them before the loop")
    if given.get("sparse") is True:
        raise Declined(f"{op} has no batching rule for sparse=True", "look up all ids before the loop")


def function_named(name: str) -> Callable[..., Any]:
    """For a name such as `torch.Tensor.roll` or `torch.ops.aten.mode.default`."""
    return operator.attrgetter(name.removeprefix("torch."))(torch)


@dataclass(frozen=True)
class RowCall:
    function: str
    args: list[Any]
    """Constants and lists, among which `{"operand": k}`, `{"size": column}` and `{"torch": name}` stand for values."""
    kwargs: dict[str, Any]
    operands: list[list[int | None] | None]
    """For each dimension of each operand, the column of the sizes that it has. None for an operand that rows share."""
    results: list[tuple[str, list[bool]]]
    """The dtype of each, and which of its dimensions are ragged."""
    is_exception: bool = False
    """Whether the function has a rule, which leaves it only a few odd rows."""

    def text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "RowCall":
        return RowCall(**json.loads(text))

    def caller(self) -> Callable[..., list[Tensor]]:
        """The call as a function of one row's sizes, and then of its operands."""
        function, args = function_named(self.function), _filler(self.args)
        kwargs = {name: _filler(value) for name, value in self.kwargs.items()}

        def call(*row: Any) -> list[Tensor]:
            result = function(*args(row), **{name: fill(row) for name, fill in kwargs.items()})
            return [result] if isinstance(result, Tensor) else list(result)

        return call

    def dense_shapes(self, sizes: Sequence[int]) -> list[list[int]]:
        """Cuts the sizes of all results into one shape for each."""
        rest = iter(sizes)
        return [list(itertools.islice(rest, len(ragged))) for _, ragged in self.results]


def _filler(spelled: Any) -> Callable[[Sequence[Any]], Any]:
    """Gives an argument of a `RowCall` from a row's sizes and operands. The spelling is read once, not for each row."""
    match spelled:
        case list():
            parts = [*map(_filler, spelled)]
            return lambda row: [part(row) for part in parts]
        case {"operand": place}:
            return operator.itemgetter(place + 1)
        case {"size": column}:
            return lambda row: row[0][column]
        case {"torch": name}:
            spelled = getattr(torch, name)
    return lambda row: spelled


@custom_op("jagfuse::by_row", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def by_row(call: str, operands: Sequence[Tensor], sizes: Tensor, shapes: Sequence[int]) -> list[Tensor]:
    """The results of a `RowCall`, and then their ragged sizes. Those and `sizes` are `[rows, columns]`."""
    plan = RowCall.parse(call)
    generator = torch.default_generator if sizes.is_cpu else torch.cuda.default_generators[sizes.get_device()]
    state = generator.get_state()
    try:
        results = _apply(plan, operands, sizes, shapes)
        if not torch.equal(state, generator.get_state()):
            raise AssumptionFailed("it draws random numbers, so backward could not repeat it")
    except Exception as error:  # The code as written meets an error too, at the row where it belongs.
        generator.set_state(state)
        raise AssumptionFailed(f"{plan.function} cannot run row by row: {error}") from error
    return results


@custom_op("jagfuse::by_row_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def by_row_backward(
    call: str,
    operands: Sequence[Tensor],
    sizes: Tensor,
    shapes: Sequence[int],
    gradients: Sequence[Tensor],
    wanted: Sequence[int],
) -> list[Tensor]:
    """The gradients of the operands `wanted`, from those of the results that are floats."""
    with with_autograd():
        leaves = [each.detach().requires_grad_(place in wanted) for place, each in enumerate(operands)]
        floats = [each for each in _apply(RowCall.parse(call), leaves, sizes, shapes) if each.is_floating_point()]
        # What autograd hands over for a result that nothing used is zeros, which need not be harmless.
        pairs = [pair for pair in zip(floats, gradients, strict=True) if pair[0].requires_grad and pair[1].any()]
        sources = [leaves[place] for place in wanted]
        if not pairs:
            return [each.new_zeros(each.shape) for each in sources]
        outputs, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, sources, seeds, materialize_grads=True)
    return [each.clone(memory_format=torch.contiguous_format) for each in found]


def _apply(plan: RowCall, operands: Sequence[Tensor], sizes: Tensor, shapes: Sequence[int]) -> list[Tensor]:
    keys = [*map(tuple, sizes.tolist())]
    parts: list[Part]
    if not keys:
        parts = [(None, sizes.new_empty(0, sum(ragged))) for _, ragged in plan.results]
    else:
        parts = _in_groups(plan, operands, sizes, keys) or _one_by_one(plan, operands, sizes, keys)
    results = []
    for (items, _), (dtype, ragged), shape in zip(parts, plan.results, plan.dense_shapes(shapes), strict=True):
        dense = tuple(size for size, varies in zip(shape, ragged, strict=True) if not varies)
        items = items if keys else sizes.new_empty((0, *dense), dtype=getattr(torch, dtype))
        if (items.shape[1:], items.dtype) != (dense, getattr(torch, dtype)):
            raise AssumptionFailed("a result has another shape or type than was traced")
        results.append(items.view(len(items), *shape))
    return [*results, torch.cat([found for _, found in parts], 1)]


def _one_by_one(plan: RowCall, operands: Sequence[Tensor], sizes: Tensor, keys: list[Key]) -> list[Part]:
    def rows_of(data: Tensor, columns: list[int | None] | None) -> Iterable[Tensor]:
        if columns is None:
            return itertools.repeat(data)
        dims, used = _ragged(columns)
        items = data.squeeze([dim + 1 for dim in dims]).contiguous()
        pieces = items.split(sizes[:, used].prod(1).tolist()) if dims else items.unbind()
        if dims in ([], [0]):
            return pieces
        return (_unfolded(piece, [key[at] for at in used], dims) for piece, key in zip(pieces, keys, strict=True))

    call, rows = plan.caller(), zip(keys, *map(rows_of, operands, plan.operands), strict=False)
    columns = zip(*(call(*row) for row in rows), strict=True)
    return [_joined(column, _ragged_dims(ragged)) for column, (_, ragged) in zip(columns, plan.results, strict=True)]


def _in_groups(plan: RowCall, operands: Sequence[Tensor], sizes: Tensor, keys: list[Key]) -> list[Part] | None:
    """None where `vmap` would not pay, or cannot be used."""
    groups = defaultdict[Key, list[int]](list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    # `vmap` misses errors on empty rows, and some of its rules take rows of no dimensions for one vector.
    is_usual = all(all(key[1:]) for key in groups) and [] not in plan.operands and all(map(Tensor.numel, operands))
    if len(groups) * MIN_GROUP > len(keys) or not is_usual or plan.function in _without_vmap:
        return None
    order = sizes.new_tensor([*itertools.chain(*groups.values())])

    def stacks_of(data: Tensor, columns: list[int | None] | None) -> Iterable[Tensor]:
        if columns is None:
            return itertools.repeat(data)
        dims, used = _ragged(columns)
        leading = [[len(rows), *(key[at] for at in used)] for key, rows in groups.items()]
        items = _reordered(data.squeeze([dim + 1 for dim in dims]), sizes[:, used].prod(1), order)
        pieces = zip(items.split([*map(math.prod, leading)]), leading, strict=True)
        return (_unfolded(piece, shape, [0, *(dim + 1 for dim in dims)]) for piece, shape in pieces)

    call, in_dims = plan.caller(), tuple(None if columns is None else 0 for columns in plan.operands)
    stacks = zip(groups, *map(stacks_of, operands, plan.operands), strict=False)
    try:
        with without_vmap_fallback():
            results = [torch.vmap(functools.partial(call, key), in_dims)(*tensors) for key, *tensors in stacks]
    except (RuntimeError, ValueError):
        parts = _one_by_one(plan, operands, sizes, keys)  # This raises if the rows were at fault.
        _without_vmap.add(plan.function)
        return parts
    parts, back = [], order.argsort()
    for column, (_, ragged) in zip(zip(*results, strict=True), plan.results, strict=True):
        items, found = _joined(column, [0, *(dim + 1 for dim in _ragged_dims(ragged))])
        found = found[:, 1:].repeat_interleave(found[:, 0], 0)
        parts.append((_reordered(items, found.prod(1), back), found[back]))
    return parts


def _ragged(columns: list[int | None]) -> tuple[list[int], list[int]]:
    """An operand's ragged dimensions, and the columns of their sizes."""
    return _ragged_dims([at is not None for at in columns]), [at for at in columns if at is not None]


def _ragged_dims(flags: list[bool]) -> list[int]:
    return [dim for dim, is_ragged in enumerate(flags) if is_ragged]


def _unfolded(items: Tensor, sizes: list[int], dims: list[int]) -> Tensor:
    """Makes the dimensions `dims`, of these `sizes`, out of the first."""
    return items.unflatten(0, sizes).movedim([*range(len(dims))], dims).contiguous()


def _joined(tensors: Sequence[Tensor], dims: list[int]) -> Part:
    """Folds the dimensions `dims` of each into one first dimension, and lays them end to end."""
    if len({(each.dtype, each.dim()) for each in tensors}) > 1:
        raise AssumptionFailed("the results of two rows differ in type or in rank")
    sizes = torch.tensor([each.shape[dim] for each in tensors for dim in dims], dtype=torch.long)
    if dims[1:] or any(dims):
        tensors = [each.movedim(dims, [*range(len(dims))]).flatten(0, len(dims) - 1) for each in tensors]
    items = (torch.cat if dims else torch.stack)(list(tensors)).contiguous()
    return items, sizes.view(len(tensors), len(dims)).to(items.device)


def _reordered(items: Tensor, lengths: Tensor, order: Tensor) -> Tensor:
    """The rows `order` of `items`, end to end."""
    moved = lengths[order]
    shifts = (lengths.cumsum(0)[order] - moved.cumsum(0)).repeat_interleave(moved)
    return items.contiguous().index_select(0, shifts + torch.arange(len(items), device=items.device))


@by_row.register_fake
def _(call: str, operands: Sequence[Tensor], sizes: Tensor, shapes: Sequence[int]) -> list[Tensor]:
    plan, results = RowCall.parse(call), []
    for (dtype, ragged), shape in zip(plan.results, plan.dense_shapes(shapes), strict=True):
        items = torch.library.get_ctx().new_dynamic_size() if any(ragged) else sizes.shape[0]
        results.append(sizes.new_empty((items, *shape), dtype=getattr(torch, dtype)))
    return [*results, sizes.new_empty(sizes.shape[0], sum(sum(ragged) for _, ragged in plan.results))]


by_row_backward.register_fake(
    lambda call, operands, sizes, shapes, gradients, wanted: [operands[k].new_empty(operands[k].shape) for k in wanted]
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.call, operands, sizes, ctx.shapes = inputs
    ctx.wanted = [place for place, each in enumerate(operands) if each.requires_grad]
    ctx.floats = [place for place, each in enumerate(output) if each.is_floating_point()]
    ctx.save_for_backward(sizes, *operands)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    sizes, *operands = ctx.saved_tensors
    found = by_row_backward(ctx.call, operands, sizes, ctx.shapes, [gradients[k] for k in ctx.floats], ctx.wanted)
    by_place = dict(zip(ctx.wanted, found, strict=True))
    return None, [by_place.get(place) for place in range(len(operands))], None, None if ctx.shapes else []


by_row.register_autograd(_backward, setup_context=_save)
