"""Emits the packed values of a plan. A packed tensor is a batch of one row, whose places are the live tokens."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.effects import name_of
from jagfuse.ir.jagged import ops
from jagfuse.ir.modes import mode_of
from jagfuse.ir.symbols import expression
from jagfuse.ir.tables import IDS_ARE_CHECKED
from jagfuse.passes.batching.loops import WrittenLoop
from jagfuse.passes.padding.masked.attention import Attention
from jagfuse.passes.padding.masked.axes import PARTNER, PLACE, Factors, Layout, as_size
from jagfuse.passes.padding.masked.liveness import Plan, reasons_before, reasons_for, side_of
from jagfuse.passes.padding.masked.tokens import Reasons, Tokens, Windowed, live_for
from jagfuse.passes.padding.masked.values import Value
from jagfuse.passes.padding.masked.wiring import RESHAPES, Uses, bound_on_indices, is_cheap, is_window, uses_of
from jagfuse.passes.shared.emit import Emitter, autocast_at

aten = torch.ops.aten


class Packer:
    def __init__(self, emitter: Emitter, plan: Plan) -> None:
        self._emitter, self._plan = emitter, plan
        self._autocasts = {
            each: torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)
        }
        self._tokens: dict[Reasons, Tokens] = {}
        self._made: dict[Value, Any] = {}
        """The packed values, and the whole results of readers."""
        self._gathers: dict[Any, Tensor] = {}
        self._here: dict[Value, Any] = {}
        """The whole values that were computed again, for as long as nothing changes them."""
        self._loops: dict[str, WrittenLoop] = {}

    @contextlib.contextmanager
    def before(self, place: fx.Node) -> Iterator[None]:
        if self._emitter.forgets_before(place):
            self._here.clear()
        with self._emitter.before(place):
            yield

    def emit(self, value: Value) -> None:
        if attention := self._plan.attentions.get(value):
            self._made[value] = self._attend(attention)
            return
        with self.before(value.node):
            reader = self._plan.readers.get(value)
            self._made[value] = reader.read(self) if reader else self._compute(value)

    def dense(self, value: Value) -> Any:
        """All of `value`. A mask that the graph makes only later is computed here as well."""
        place, is_dropped = self._emitter.editor.place, self._plan.is_dropped(value)
        if value.is_held_at(place) and not is_dropped and isinstance(value.fake, Tensor):
            assert value.holder is not None
            return self._emitter.tensor(value.holder)
        if value in self._made and not is_dropped:
            return self._made[value]
        if value.node.target is torch.tensor and not value.node.all_input_nodes:
            node = value.node
            return self._emitter.tensor(
                self._emitter.editor.call(torch.tensor, *node.args, value=value.fake, **node.kwargs)
            )
        if value not in self._here:
            is_unique = value.op is None or value.is_random or value.node.meta.get("unbacked_bindings")
            if is_unique or (is_dropped and value.is_computed):
                reason = f"`{name_of(value.node) or value.node.name}` would have to be run again, or ahead of the model"
                raise Declined(reason, "make the masks first, and leave them unchanged")
            arguments = value.given(lambda _, operand: self.dense(operand))
            # The operand may lie otherwise than it did, and so not allow a view.
            result = (
                arguments["self"].reshape(value.tensor.shape) if value.op in RESHAPES else self.call(value, arguments)
            )
            stops_gradients = not value.learns and any(each.learns for each in value.operands)
            self._here[value] = result.detach() if stops_gradients and isinstance(result, Tensor) else result
        return self._here[value]

    def call(self, value: Value, arguments: Mapping[str, Any]) -> Any:
        """The operator of `value`, under the autocast that it was written in."""
        with self._autocast(value.node):
            return value.apply(arguments)

    def reasons_of(self, value: Value) -> Reasons:
        return self._plan.packed[value].reasons

    def items(self, value: Value) -> tuple[Tensor, Tokens]:
        """A packed value as `[count, *lanes]`."""
        layout, reasons = self._plan.packed[value]
        tokens = self._tokens_for(reasons, layout)
        return Factors(value.shape, layout).to_front(self._made[value], {PLACE: tokens.count}), tokens

    def packed_arguments(self, value: Value, uses: Uses, reasons: Reasons) -> dict[str, Any]:
        """A bad index at a dead position raises in eager, so all are checked. No kernel sees one before that."""
        arguments = value.given(
            lambda slot, each: (
                self._packed(each, uses[slot, each], reasons) if (slot, each) in uses else self.dense(each)
            )
        )
        if bound := bound_on_indices(value):
            slot, size, ignored = bound[0], as_size(bound[1]), arguments.get("ignore_index", 0)

            def is_valid(index: Tensor) -> Tensor:
                return (index >= 0) & (index < size) | (index == ignored)

            ops.require(is_valid(self.dense(value[slot])).all(), "IndexError", "an index is out of range")
            arguments[slot] = torch.where(is_valid(arguments[slot]), arguments[slot], 0)
        return arguments

    def selected(self, like: Value, grid: Tensor, mask: Tensor) -> Tensor:
        """`grid[mask]`, whose size is called what that of `like` is."""
        is_named_here = bool(like.node.meta.get("unbacked_bindings"))
        return self._emitter.call_with_size(aten.index.Tensor, (grid, [mask]), like.tensor.shape[0], is_named_here)

    @contextlib.contextmanager
    def _autocast(self, node: fx.Node) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in self._autocasts.items():
                stack.enter_context(torch.autocast(device, dtype))
            stack.enter_context(autocast_at(node))
            yield

    def _tokens_for(self, reasons: Reasons, layout: Layout) -> Tokens:
        if reasons not in self._tokens:
            first, *others = reasons
            same = self._tokens_for(first.reasons, first.layout) if isinstance(first, Windowed) and not others else None
            self._tokens[reasons] = Tokens(live_for(reasons, layout, self.dense), same and same.count)
        return self._tokens[reasons]

    def _compute(self, value: Value) -> Any:
        need = layout, reasons = self._plan.packed[value]
        count, before = self._tokens_for(reasons, layout).count, reasons_before(value, need)
        if is_window(value, layout):  # The same tokens, counted from another place.
            operand = self._plan.uses[value]["self", value["self"]]
            self._tokens_for(before, operand)
            return self._packed(value["self"], operand, before)
        arguments = self.packed_arguments(value, self._plan.uses[value], before)
        result = self._rerun(value, layout, {PLACE: count}, arguments)
        if value.family is aten.embedding:
            self._emitter.node(result).meta[IDS_ARE_CHECKED] = True
        return result

    def _rerun(self, value: Value, layout: Layout, sizes: Mapping[int, Any], arguments: Mapping[str, Any]) -> Any:
        if value.op not in RESHAPES and value.family is not aten.expand:
            return self.call(value, arguments)
        shape = Factors(value.shape, layout).shape(sizes)
        return arguments["self"].expand(shape) if value.family is aten.expand else arguments["self"].reshape(shape)

    def _packed(self, value: Value, layout: Layout, reasons: Reasons) -> Any:
        """`value` at the tokens for `reasons`, which must have been counted."""
        tokens, need = self._tokens[reasons], self._plan.packed.get(value)
        if need and need.reasons == reasons:
            return self._made[value]
        if not (layout.row.varies or layout.place.varies):
            return self.dense(value)
        is_full = layout.sizes[:2] == tokens.sizes
        is_spread = value.family is aten.expand or not (value.learns or value.is_computed)
        if not need and is_full and is_spread and is_cheap(value) and (uses := uses_of(value, layout)):
            return self._rerun(value, layout, {PLACE: tokens.count}, self.packed_arguments(value, uses, reasons))
        if (key := (value, layout, reasons, mode_of(self._emitter.editor.place).grad)) not in self._gathers:
            self._gathers[key] = self._gathered(value, layout, tokens)
        return self._gathers[key]

    def _gathered(self, value: Value, layout: Layout, tokens: Tokens) -> Any:
        factors = Factors(value.shape, layout)
        if value not in self._plan.packed:
            return factors.from_front(tokens.gathered(self.dense(value), factors, value.learns), [PLACE])
        own = self._tokens[self.reasons_of(value)]
        numbers = own.numbers[tokens.rows, tokens.places]

        def narrowed(tensor: Tensor, whole: Tensor) -> Tensor:
            factors = Factors([*map(expression, whole.shape)], layout)
            return factors.from_front(ops.take(factors.to_front(tensor, {PLACE: own.count}), [numbers]), [PLACE])

        made = self._made[value]
        return narrowed(made, value.fake) if isinstance(made, Tensor) else [*map(narrowed, made, value.fake)]

    def _attend(self, attention: Attention) -> Tensor:
        result, operands = attention.result, {}
        reasons = reasons_for(attention, self.reasons_of(result))
        with self.before(result.node):
            layouts = {PLACE: attention.layout, PARTNER: attention.layout._replace(place=attention.partner)}
            sides = {kind: self._tokens_for(reasons[kind], layout) for kind, layout in layouts.items()}
            for value, layout in attention.leaves:
                if side := side_of(layout):
                    data, sizes = self._packed(value, side[1], reasons[side[0]]), {PLACE: sides[side[0]].count}
                    operands[value, layout] = Factors(value.shape, side[1]).to_front(data, sizes)
                else:
                    factors = Factors(value.shape, layout)
                    operands[value, layout] = factors.to_front(self.dense(value), factors.whole)
            cuts = {kind: (tokens.lengths, tokens.places) for kind, tokens in sides.items()}
        tensors, learns = [*operands.values()], mode_of(result.node).grad
        learning = [data for (value, _), data in operands.items() if learns and value.learns]

        def body(data: list[Tensor], cuts: Any) -> Tensor:
            return attention.for_each_row(dict(zip(operands, data, strict=True)), cuts, self._rerun)

        with self._autocast(result.node):
            # The layers of a model are alike, and to trace one takes as long as to batch it.
            if (form := attention.form() + WrittenLoop.form_of((tensors, cuts), learning)) not in self._loops:
                self._loops[form] = WrittenLoop(result.node, body, (tensors, cuts), learning)
            items = self._loops[form].emit(self._emitter, result.node, (tensors, cuts))
        with self.before(result.node):
            return Factors(result.shape, attention.layout).from_front(items, [PLACE])
