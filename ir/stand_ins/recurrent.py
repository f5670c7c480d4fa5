"""Stand-ins for torch's recurrent layers and cells. A layer is a loop over its steps, which carries its state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.stand_ins.table import stands_for
from jagfuse.ir.symbols import is_one

State = Sequence[Tensor]
Cell = Callable[[Sequence[Tensor], Sequence[Tensor], State], State]
"""Gives the next state, from the input's part of each gate, the state's part, and the state."""


def _plain(activation: Callable[[Tensor], Tensor], x: Sequence[Tensor], h: Sequence[Tensor], state: State) -> State:
    return [activation(h[0] + x[0])]


def _gru(x: Sequence[Tensor], h: Sequence[Tensor], state: State) -> State:
    reset, update = (h[0] + x[0]).sigmoid(), (h[1] + x[1]).sigmoid()
    new = (x[2] + h[2] * reset).tanh()
    return [(state[0] - new) * update + new]


def _lstm(x: Sequence[Tensor], h: Sequence[Tensor], state: State) -> State:
    enter, keep, new, leave = map(torch.add, h, x)
    memory = keep.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * memory.tanh(), memory]


def _advance(
    cell: Cell, x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None
) -> State:
    """The state meets each gate's weights apart, so that its gradient is no sum of padded slices."""
    gates = w_hh.shape[0] // state[-1].shape[-1]
    biases = [None] * gates if b_hh is None else b_hh.chunk(gates)
    own = [F.linear(state[0], *each) for each in zip(w_hh.chunk(gates), biases, strict=True)]
    return cell(F.linear(x, w_ih, b_ih).chunk(gates, -1), own, state)


def _one_step(
    cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = [hx] if isinstance(hx, Tensor) else hx
    for each in state:
        row_loop.require(each.shape[0] == input.shape[0], "a cell's input and state differ in their batch sizes")
    result = _advance(cell, input, state, w_ih, w_hh, b_ih, b_hh)
    return result[0] if isinstance(hx, Tensor) else tuple(result)


def _one_direction(
    cell: Cell, items: Tensor, state: State, weights: Sequence[Any], has_biases: bool, is_reversed: bool
) -> tuple[Tensor, State]:
    count, projection = items.shape[0], weights[2 + 2 * has_biases :]

    def advance(item: Tensor, state: State) -> State:
        hidden, *rest = _advance(cell, item, state, *weights[:2], *(weights[2:4] if has_biases else (None, None)))
        return [F.linear(hidden, *projection) if projection else hidden, *rest]

    if is_one(count):  # As in a decoder, whose own loop carries the state.
        return (ends := advance(items[0], state))[0].unsqueeze(0), ends
    step = row_loop.each(count)
    starts = [row_loop.carried(step, each, "the hidden state") for each in state]
    ends = advance(body_ops.subscript(items, count - 1 - step if is_reversed else step), starts)
    row_loop.close(step)
    outputs = row_loop.collect(ends[0], step, count)
    finals = [row_loop.carry_out(step, start, end) for start, end in zip(starts, ends, strict=True)]
    return outputs.flip(0) if is_reversed else outputs, finals


def _layers(
    cell: Cell,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    items, directions = input.transpose(0, 1) if batch_first else input, 1 + bidirectional
    row_loop.require(items.shape[0] > 0, "a recurrent layer is given no steps")
    size, finals = len(params) // (num_layers * directions), []
    for layer in range(num_layers):
        items, outputs = F.dropout(items, dropout) if layer and train and dropout else items, []
        for k in range(layer * directions, (layer + 1) * directions):
            state = [each[k] for each in ([hx] if isinstance(hx, Tensor) else hx)]
            weights = params[k * size : (k + 1) * size]
            output, final = _one_direction(cell, items, state, weights, has_biases, bool(k % directions))
            outputs.append(output)
            finals.append(final)
        items = torch.cat(outputs, -1)
    return items.transpose(0, 1) if batch_first else items, *map(torch.stack, zip(*finals, strict=True))


CELLS: dict[str, Cell] = {
    "gru": _gru,
    "lstm": _lstm,
    "rnn_tanh": functools.partial(_plain, torch.tanh),
    "rnn_relu": functools.partial(_plain, torch.relu),
}
for _name, _cell in CELLS.items():
    stands_for(getattr(torch, _name))(functools.partial(_layers, _cell))
    stands_for(getattr(torch, f"{_name}_cell"))(functools.partial(_one_step, _cell))
