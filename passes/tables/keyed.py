"""Looks ids up where they lie, if those of all features come in one tensor, as FBGEMM's and torchrec's do.

    pieces = values.split(lengths.sum(1).tolist())
    a = embedding_bag(pieces[0], table_a, pad(lengths[0].cumsum(0), (1, 0)))
    b = embedding_bag(pieces[1], table_b, pad(lengths[1].cumsum(0), (1, 0)))
->
    bounds: i64[F, B + 1] = where each bag begins in `values`, from one running sum of `lengths`
    lookup_tables(plan, [table_a, table_b, values, bounds])

No size is read on the host, and no tensor is made for a feature.
"""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from jagfuse.ir.calls import call_of, match, part
from jagfuse.ir.editor import Editor, erase_unused
from jagfuse.ir.effects import storages
from jagfuse.ir.jagged import ops
from jagfuse.ir.modes import is_check, mode_of
from jagfuse.ir.symbols import SYMBOLIC, expression, fake, is_one, same
from jagfuse.passes.shared.forms import CREATION, ITEM, JOINS, SPLITS, STACK, copied
from jagfuse.passes.shared.nodes import is_plain
from jagfuse.passes.tables.recognize import Lookup

aten = torch.ops.aten
_INTEGERS = (torch.int32, torch.int64)
_ZEROS = {aten.zeros: f"size {CREATION}", aten.new_zeros: f"self size {CREATION}"}
_READS = {ops.read_integers: "vector places"}
_PADS = {aten.pad: "self pad mode value", aten.constant_pad_nd: "self pad value"}


class _Counts(NamedTuple):
    """A tensor that follows from the `[F, B]` matrix `lengths`. With a `key`, it is that feature's part."""

    lengths: fx.Node
    kind: Literal["lengths", "ends", "starts", "bounds", "sizes", "stops"]
    """The first four have an entry for each bag. A feature has its `sizes` ids, which end at its `stops`."""
    key: int | None = None


class _Piece(NamedTuple):
    values: fx.Node
    lengths: fx.Node
    key: int
    is_split: bool
    """Whether the pieces must use `values` up."""


class KeyedInputs:
    """Makes the lookups of one group keyed. New nodes go before `first`."""

    def __init__(self, first: fx.Node, overwritten: Container[int]) -> None:
        self._first, self._graph, self._overwritten = first, first.graph, overwritten
        self._known: dict[fx.Node, _Counts | None] = {}
        self._splits: dict[fx.Node, fx.Node | None] = {}
        self._bounds: dict[tuple[fx.Node, fx.Node, bool], fx.Node] = {}
        self._numbers: dict[fx.Node, _Counts] = {}
        self._replaced: list[fx.Node] = []

    def applied_to(self, lookup: Lookup) -> Lookup:
        if lookup.sharding or lookup.offsets is None or (ids := self._piece(lookup.ids)) is None:
            return lookup
        detached = match(lookup.factors, {aten.detach: "self"})
        weights = detached["self"] if detached else lookup.factors
        factors = weights and self._piece(weights)
        if lookup.factors and not (factors and factors[1:] == ids[1:] and self._can_weigh(lookup, factors, ids)):
            return lookup
        if self._counts(lookup.offsets) != (ids.lengths, lookup.feature.bags, ids.key):
            return lookup
        self._replaced += filter(None, (lookup.ids, lookup.offsets, lookup.factors, weights))
        if detached and factors:
            factors = factors._replace(values=self._detached(factors.values))
        return replace(
            lookup,
            feature=lookup.feature._replace(bags="bounds", key=ids.key),
            ids=ids.values,
            offsets=self._bounds_of(ids),
            factors=factors.values if factors else None,
        )

    def sweep(self) -> None:
        """Erases the pieces and offsets that nothing uses any more, and then the sizes that were read for them."""
        spent = {*self._replaced, *filter(self._known.get, self._known), *filter(self._splits.get, self._splits)}
        spent |= {user for node in spent for user in node.users if _is_a_part(user) and user not in self._numbers}
        spent |= {source for node in spent for source in node.all_input_nodes if match(source, _ZEROS)}
        spent |= {node.all_input_nodes[0] for node in self._numbers}
        erase_unused(spent if self._bounds else ())
        for values, lengths, is_split in self._bounds:
            numbers = {node: each for node, each in self._numbers.items() if each.lengths is lengths}
            erase_unused(_only_checked(self._graph, numbers, expression(fake(values).shape[0]), is_split))
            erase_unused(spent.intersection(self._graph.nodes))

    def _detached(self, tensor: fx.Node) -> fx.Node:
        return Editor(self._first).call(aten.detach.default, tensor) if fake(tensor).requires_grad else tensor

    def _can_weigh(self, lookup: Lookup, factors: _Piece, ids: _Piece) -> bool:
        """A piece that was cut under `no_grad` passes no gradient on."""
        cuts: Any = (lookup.factors, *self._splits)
        is_in_one_mode = all(mode_of(each) == mode_of(lookup.node) for each in cuts)
        return is_in_one_mode and guard_or_false(fake(factors.values).shape[0] == fake(ids.values).shape[0])

    def _bounds_of(self, piece: _Piece) -> fx.Node:
        if (key := (piece.values, piece.lengths, piece.is_split)) not in self._bounds:
            edit = Editor(self._first)
            edit.sizes.learn(piece.lengths)
            edit.sizes.learn(piece.values)
            (features, bags), count = fake(piece.lengths).shape, edit.shape(fake(piece.values).shape)[0]
            flat = edit.call(aten.reshape.default, piece.lengths, [-1])
            ends = edit.call(aten.constant_pad_nd.default, edit.call(aten.cumsum.default, flat, 0), [1, 0])
            # No length can be so large that the sum wraps round.
            each_fits = edit.call(aten.eq.Tensor, edit.call(aten.clamp.default, flat, 0, count), flat)
            total = edit.call(aten.slice.Tensor, ends, 0, -1)
            all_fit = edit.call(aten.eq.Scalar if piece.is_split else aten.le.Scalar, total, count)
            holds = edit.call(aten.logical_and.default, edit.call(aten.all.default, each_fits), all_fit)
            edit.call(ops.require.default, holds, "AssumptionFailed", "the lengths do not fit the ids")
            self._bounds[key] = edit.call(
                aten.as_strided.default, ends, edit.shape([features, bags + 1]), edit.shape([bags, 1])
            )
        return self._bounds[key]

    def _piece(self, node: fx.Node) -> _Piece | None:
        """If `node` is one feature's part of a vector."""
        if self._may_change(node):
            return None
        if _is_a_part(node) and (lengths := self._lengths_behind(split := call_of(node)["parts"])):
            return _Piece(call_of(split)["self"], lengths, call_of(node)["place"] % len(fake(split)), True)
        if (cut := match(node, {aten.slice: "self dim start end"})) and fake(node).dim() == 1:
            start, stop = (self._number(cut[name]) for name in ("start", "end"))
            if stop and stop.kind == "stops" and stop.key is not None:
                follows = start == stop._replace(key=stop.key - 1) if stop.key else cut["start"] in (0, None)
                return _Piece(cut["self"], stop.lengths, stop.key, False) if follows else None
        return None

    def _lengths_behind(self, split: fx.Node) -> fx.Node | None:
        """If `split` cuts a vector into the pieces of all features."""
        if split not in self._splits:
            call = match(split, SPLITS)
            sizes = call.arguments.get(_sizes_name(split)) if call and fake(call["self"]).dim() == 1 else None
            found = [*map(self._number, sizes)] if isinstance(sizes, list | tuple) else []
            lengths = found[0].lengths if found and found[0] else None
            is_whole = lengths and same(fake(lengths).shape[0], len(found))
            is_in_order = is_whole and found == [(lengths, "sizes", key) for key in range(len(found))]
            self._splits[split] = lengths if is_in_order else None
        return self._splits[split]

    def _number(self, node: Any) -> _Counts | None:
        """If `node` is one element of such a tensor, as a Python integer."""
        found = self._counts(item["self"]) if (item := match(node, ITEM)) else None
        if isinstance(node, fx.Node) and _is_a_part(node) and (read := match(call_of(node)["parts"], _READS)):
            whole = self._counts(read["vector"])
            found = whole._replace(key=read["places"][call_of(node)["place"]]) if whole and whole.key is None else None
        if found and found.kind in ("sizes", "stops") and found.key is not None:
            self._numbers[node] = found
        return self._numbers.get(node) if found else None

    def _counts(self, node: Any) -> _Counts | None:
        value = fake(node)
        if not (isinstance(node, fx.Node) and is_plain(value) and value.dtype in _INTEGERS) or self._may_change(node):
            return None
        if node not in self._known:
            self._known[node] = self._derived(node) or (_Counts(node, "lengths") if value.dim() == 2 else None)
        return self._known[node]

    def _derived(self, node: fx.Node) -> _Counts | None:
        rank = fake(node).dim()
        if (source := copied(node)) and fake(source).device == fake(node).device:
            return self._counts(source) if fake(node).dtype.itemsize >= fake(source).dtype.itemsize else None
        if (picked := _picked(node)) and (whole := self._counts(picked[0])) and whole.key is None:
            return whole._replace(key=picked[1])
        if (call := match(node, {aten.sum: "self dim"})) and call.arguments.get("dim") in (
            1,
            -1,
            [1],
            [-1],
            (1,),
            (-1,),
        ):
            return _step(self._counts(call["self"]), {"lengths": "sizes"}) if rank == 1 else None
        if (call := match(node, {aten.cumsum: "self dim"})) and call["dim"] in (-1, rank - 1):
            return _step(self._counts(call["self"]), {"lengths": "ends"} | ({"sizes": "stops"} if rank == 1 else {}))
        if (tail := _after_a_zero(node)) and not any(map(self._may_change, node.all_input_nodes)):
            return _step(self._counts(tail), {"ends": "bounds"})
        if (call := match(node, {aten.sub: "self other"})) and (ends := self._counts(call["self"])):
            is_own = self._counts(call["other"]) == ends._replace(kind="lengths")
            return _step(ends, {"ends": "starts"}) if is_own else None
        if (call := match(node, {aten.slice: "self dim start end"})) and call["dim"] in (-1, rank - 1):
            is_all_but_last = call["start"] in (0, None) and call["end"] == -1
            return _step(self._counts(call["self"]), {"bounds": "starts"}) if is_all_but_last else None
        return None

    def _may_change(self, node: fx.Node) -> bool:
        return any(storage in self._overwritten for storage in storages(node))


def _step(source: Any, kinds: dict[str, Any]) -> _Counts | None:
    return source._replace(kind=kinds[source.kind]) if source and source.kind in kinds else None


def _is_a_part(node: fx.Node) -> bool:
    return node.op == "call_function" and call_of(node).op is part and type(call_of(node)["place"]) is int


def _sizes_name(split: fx.Node) -> str:
    return "split_sizes" if "split_sizes" in call_of(split).arguments else "split_size"


def _picked(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The tensor and the place, if `node` is `tensor[place]`."""
    if (call := match(node, {aten.select.int: "self dim index"})) and type(place := call["index"]) is int:
        return (call["self"], place) if call["dim"] in (0, -fake(call["self"]).dim()) and place >= 0 else None
    if _is_a_part(node) and (call := match(call_of(node)["parts"], {aten.unbind: "self"})):
        return call["self"], call_of(node)["place"] % len(fake(call.node))
    return None


def _after_a_zero(node: fx.Node) -> fx.Node | None:
    """The tensor of which `node` is a copy with one zero in front, along the last dimension."""
    if (call := match(node, _PADS)) and call.arguments.get("mode", "constant") == "constant":
        return call["self"] if [*call["pad"]] == [1, 0] and call["value"] in (None, 0) else None
    if (call := match(node, JOINS)) and not match(node, STACK) and len(tensors := call["tensors"]) == 2:
        is_zero = match(tensors[0], _ZEROS) and is_one(fake(tensors[0]).shape[-1])
        return tensors[1] if is_zero and call["dim"] in (-1, fake(node).dim() - 1) else None
    return None


def _only_checked(
    graph: fx.Graph, numbers: Mapping[fx.Node, _Counts], count: sympy.Expr, is_split: bool
) -> set[fx.Node]:
    """`numbers` and all that follows from them, if that is only checks which those of the bounds imply."""
    found, pending = set[fx.Node](), [node for node in graph.nodes if node in numbers]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.users
    meanings = {expression(fake(node)): each for node, each in numbers.items()}
    total = sympy.Add(*(symbol for symbol, each in meanings.items() if each.kind == "sizes"))

    def is_implied(claim: Any) -> bool:
        if isinstance(claim, sympy.Eq):
            return is_split and {*claim.args} == {total, count}
        if not isinstance(claim, sympy.Le | sympy.Ge):
            return claim is sympy.true
        low, high = meanings.get(claim.lts), meanings.get(claim.gts)
        if low and high:
            return low.kind == high.kind == "stops" and low.key <= high.key  # type: ignore[operator]
        return bool((high and claim.lts == 0) or (low and claim.gts == count))

    def is_idle(node: fx.Node) -> bool:
        return is_implied(expression(fake(node.args[0]))) if is_check(node) else isinstance(fake(node), SYMBOLIC)

    return found if all(map(is_idle, found)) else set()
