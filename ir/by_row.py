"""The last resort for an operator that has no batching rule: one op that calls it on every row.

Rows of one shape go through `torch.vmap` together, where the operator allows that. Backward runs it all again, under
autograd. A tensor for each row is held as the batcher holds it: its items along dimension 0, with the ragged
dimensions nested from left to right there, and of size 1 in their own places.
"""

import functools
import itertools
import json
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jagfuse.ir.compat.dispatch import with_autograd
from jagfuse.ir.compat.operators import schema_of, without_vmap_fallback
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.errors import AssumptionFailed

# To enter `vmap` costs about as much as this many calls of a small operator.
MIN_GROUP = 6

Groups = dict[tuple[int, ...], list[int]]
"""The rows that have each combination of sizes."""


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

    def text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "RowCall":
        return RowCall(**json.loads(text))

    def bound_to(self, sizes: Sequence[int]) -> Callable[..., list[Tensor]]:
        """The call for a row of these `sizes`, as a function of the operands."""
        function = function_named(self.function)

        def fill(value: Any, operands: Sequence[Tensor]) -> Any:
            match value:
                case list():
                    return [fill(each, operands) for each in value]
                case {"operand": place}:
                    return operands[place]
                case {"size": column}:
                    return sizes[column]
                case {"torch": name}:
                    return getattr(torch, name)
            return value

        def call(*operands: Tensor) -> list[Tensor]:
            result = function(*fill(self.args, operands), **{key: fill(v, operands) for key, v in self.kwargs.items()})
            return [result] if isinstance(result, Tensor) else tree_leaves(result)

        return call

    def dense_shapes(self, sizes: Sequence[int]) -> list[list[int]]:
        """Cuts the sizes of all results into one shape for each."""
        rest = iter(sizes)
        return [list(itertools.islice(rest, len(ragged))) for _, ragged in self.results]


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
    groups: Groups = defaultdict(list)
    for row, own in enumerate(sizes.tolist()):
        groups[tuple(own)].append(row)
    order = sizes.new_tensor([*itertools.chain(*groups.values())])
    blocks = [
        itertools.repeat(data) if columns is None else _blocks(data, columns, sizes, groups, order)
        for data, columns in zip(operands, plan.operands, strict=True)
    ]
    in_dims = tuple(None if columns is None else 0 for columns in plan.operands)
    parts = [
        part
        for (own, rows), *tensors in zip(groups.items(), *blocks, strict=False)
        for part in _on_group(plan.bound_to(own), tensors, in_dims, len(rows))
    ]
    results, found, back = [], [], order.argsort()
    for place, ((dtype, ragged), shape) in enumerate(zip(plan.results, plan.dense_shapes(shapes), strict=True)):
        empty = sizes.new_empty((0, *shape), dtype=getattr(torch, dtype))
        items, own = _joined([part[place] for part in parts], ragged, empty)
        results.append(_reordered(items, own.prod(1), back))
        found.append(own[back])
    return [*results, torch.cat(found, 1)]


def _blocks(data: Tensor, columns: list[int | None], sizes: Tensor, groups: Groups, order: Tensor) -> Iterator[Tensor]:
    """For each group, its rows' tensors, stacked."""
    dims, used = [dim for dim, at in enumerate(columns, 1) if at is not None], [at for at in columns if at is not None]
    leading = [[len(rows), *(own[at] for at in used)] for own, rows in groups.items()]
    pieces = _reordered(data.squeeze(dims), sizes[:, used].prod(1), order).split([*map(math.prod, leading)])
    for piece, shape in zip(pieces, leading, strict=True):
        yield piece.view(*shape, *piece.shape[1:]).movedim([*range(1, len(shape))], dims).contiguous()


def _on_group(
    call: Callable[..., list[Tensor]], tensors: list[Tensor], in_dims: tuple[int | None, ...], rows: int
) -> list[list[Tensor]]:
    """The results for runs of rows, each stacked."""
    if 0 not in in_dims:
        return [[each.expand(rows, *each.shape) for each in call(*tensors)]]
    # `vmap` misses errors on empty tensors, and some of its rules take rows of no dimensions for one vector.
    is_usual = all(each.numel() and (dim is None or each.dim() > 1) for each, dim in zip(tensors, in_dims, strict=True))
    if rows >= MIN_GROUP and is_usual:
        try:
            with without_vmap_fallback():
                return [torch.vmap(call, in_dims)(*tensors)]
        except RuntimeError:
            pass
    columns = ([each] * rows if dim is None else each.unbind() for each, dim in zip(tensors, in_dims, strict=True))
    return [[each.unsqueeze(0) for each in call(*row)] for row in zip(*columns, strict=True)]


def _joined(stacks: list[Tensor], ragged: list[bool], empty: Tensor) -> tuple[Tensor, Tensor]:
    """The items of all rows, which must be like those of `empty`, and each row's ragged sizes."""
    dims, pieces, sizes = [dim for dim, varies in enumerate(ragged, 1) if varies], [empty], []
    for stack in stacks:
        shape = stack.shape
        dense = tuple(1 if varies else size for size, varies in zip(shape[1:], ragged, strict=True))
        if (dense, stack.dtype) != (empty.shape[1:], empty.dtype):
            raise AssumptionFailed("a result has another shape or type than was traced")
        own = [shape[dim] for dim in dims]
        pieces.append(stack.movedim(dims, [*range(1, len(dims) + 1)]).reshape(shape[0] * math.prod(own), *dense))
        sizes += [own] * shape[0]
    return torch.cat(pieces), empty.new_tensor(sizes, dtype=torch.long).view(len(sizes), len(dims))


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
