"""Decides which sizes of an export's arguments may vary, and which of them are equal."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ShapesCollection

from jagfuse.ir.compat.symbolic import functions
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.jagged import is_ours, ops
from jagfuse.ir.symbols import expression, fake

Size = tuple[int, int]
"""A tensor's place among the leaves of the arguments, and one of its dimensions."""


@dataclass(frozen=True)
class Shapes:
    dynamic: frozenset[Size]
    equal: tuple[tuple[Size, Size], ...] = ()
    limits: tuple[tuple[Size, int], ...] = ()

    @classmethod
    def of_examples(cls, args: Sequence[Any]) -> "Shapes":
        """All sizes may vary, but for the later ones that are 1, which are there to be broadcast."""
        return cls(frozenset((place, dim) for (place, dim), size in _sizes(args) if size != 1 or not dim))

    @classmethod
    def named_by(cls, dynamic_shapes: Any, args: tuple[Any, ...], as_module: Callable[[Any], nn.Module]) -> "Shapes":
        """torch has many ways to spell them, so it is asked: this exports a function that does nothing."""
        program = torch.export.export(as_module(lambda *_: None), args, dynamic_shapes=dynamic_shapes)
        given = [*map(fake, program.graph.find_nodes(op="placeholder")[-len(tree_leaves(args)) :])]
        symbolic = {at: expression(size) for at, size in _sizes(given) if expression(size).free_symbols}
        return cls(frozenset(symbolic), _pairs(symbolic.items()))

    def without_ones(self, args: Sequence[Any]) -> "Shapes":
        return replace(self, dynamic=self.dynamic - {at for at, size in _sizes(args) if size == 1})

    def without_last_sizes(self, args: Sequence[Any]) -> "Shapes":
        return replace(
            self, dynamic=self.dynamic - {(place, each.dim() - 1) for place, each in _floating_matrices(args)}
        )

    def without_widths(self, args: Sequence[Any], module: fx.GraphModule, traced: Mapping[int, Any]) -> "Shapes":
        """Fixes the sizes that are dense dimensions of jagged items, since kernels are built for those.

        A tensor whose first size is one is a weight, and is fixed whole.
        """
        of_whole_rows, fixed = (ops.rows.default, ops.put.default), set[Size]()
        calls = [node for node in module.graph.nodes if is_ours(node.target) and node.target not in of_whole_rows]
        lanes = {
            symbol for each in _tensors_of(calls) for size in each.shape[1:] for symbol in expression(size).free_symbols
        }
        for place, tensor in _floating_matrices(args):
            dims = [dim for dim, size in enumerate(traced.get(id(tensor), ())) if expression(size) in lanes]
            fixed |= {(place, dim) for dim in (range(tensor.dim()) if 0 in dims else dims)}
        return replace(self, dynamic=self.dynamic - fixed)

    def padded_alike(self, args: Sequence[Any]) -> "Shapes":
        """Takes tensors whose first two sizes agree, as those of tokens and their mask do, to agree always."""
        fronts = [(place, each.shape[:2]) for place, each in tensors_in(args) if each.dim() > 1]
        return replace(self, equal=_pairs(((place, dim), (front, dim)) for place, front in fronts for dim in (0, 1)))

    def within_slices(self, args: Sequence[Any], module: fx.GraphModule, traced: Mapping[int, Any]) -> "Shapes":
        """Takes a size that cuts a longer tensor, as in `positions[:length]`, never to pass the end of that."""
        values = _tensors_of(module.graph.nodes)
        cuts = {cut.args for value in values for size in value.shape for cut in expression(size).atoms(functions.Min)}
        return replace(
            self,
            limits=tuple(
                ((place, dim), int(cut[0]))
                for place, tensor in tensors_in(args)
                for dim, size in enumerate(traced.get(id(tensor), ()))
                for cut in cuts
                if cut[1:] == (expression(size),) and cut[0].is_Integer and tensor.shape[dim] <= cut[0]
            ),
        )

    def dims_of(self, place: int) -> list[int]:
        return sorted(dim for own, dim in self.dynamic if own == place)

    def for_export(self, args: Sequence[Any]) -> Any:
        shapes = ShapesCollection()
        for place, tensor in tensors_in(args):
            shapes[tensor] = dict.fromkeys(self.dims_of(place), Dim.AUTO)
        return shapes


def tensors_in(args: Sequence[Any]) -> Iterator[tuple[int, Tensor]]:
    return ((place, leaf) for place, leaf in enumerate(tree_leaves(args)) if isinstance(leaf, Tensor))


def _floating_matrices(args: Sequence[Any]) -> list[tuple[int, Tensor]]:
    """Also the tensors of higher rank."""
    return [(place, each) for place, each in tensors_in(args) if each.dim() > 1 and each.is_floating_point()]


def _tensors_of(nodes: Iterable[fx.Node]) -> Iterator[Tensor]:
    return (value for node in nodes for value in tree_leaves(fake(node)) if isinstance(value, Tensor))


def _sizes(args: Sequence[Any]) -> Iterator[tuple[Size, Any]]:
    return (((place, dim), size) for place, tensor in tensors_in(args) for dim, size in enumerate(tensor.shape))


def _pairs(labelled: Iterable[tuple[Size, Any]]) -> tuple[tuple[Size, Size], ...]:
    """Chains the sizes that have one label."""
    groups: dict[Any, list[Size]] = {}
    for size, label in labelled:
        groups.setdefault(label, []).append(size)
    return tuple(pair for group in groups.values() for pair in itertools.pairwise(group))
