"""One optimizer step over the touched rows of many tables. Nothing is written unless all of it can be."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.ir.tables import Feature, Plan, Result, Table, TableInputError
from jagfuse.kernels import on_device
from jagfuse.kernels.native import NativeKernel
from jagfuse.kernels.tables.launcher import SparseRows
from jagfuse.kernels.tables.lookup import launcher_for
from jagfuse.kernels.tables.on_triton import tile_for
from jagfuse.kernels.tables.operands import address, describe, upload_records
from jagfuse.kernels.tables.records import Format, Operand, Rule, Setting, Update
from jagfuse.kernels.tables.rounding import round_stochastically
from jagfuse.kernels.tables.sources import (
    alignment_of,
    cpp_source,
    triton_kernel,
    triton_source,
)

_ROWS_PER_PROGRAM, _WARPS = 16, 4
_WIDE_STATES = {Rule.adagrad: [Update.first_state], Rule.adam: [Update.first_state, Update.second_state]}
_FLOATS = np.array([Format.float16, Format.bfloat16, Format.float32, Format.float64])


class Settings(NamedTuple):
    """As in `records.Setting`."""

    rate: float
    eps: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    sign: float = 1.0
    decay: float = 0.0


class TableStep(NamedTuple):
    name: str
    table: Tensor
    values: Tensor
    numbers: Tensor | None
    """`[1, touched]` row numbers, in any order and maybe repeated, or None for a dense gradient."""
    states: Sequence[Tensor]
    settings: Settings
    seed: int
    """As in `records.Update`, and so are the last three."""
    is_coalesced: bool
    """Whether `numbers` is known to rise strictly."""
    first_row: int = 0
    first_column: int = 0
    squares: Tensor | None = None


def state_type(table: Tensor) -> torch.dtype:
    return torch.promote_types(table.dtype, torch.float32)


def coalesce(
    names: Sequence[str], rows: Sequence[int], gradients: Sequence[SparseRows], target: str
) -> list[SparseRows]:
    """Sums the values of repeated rows. That is the backward of looking the rows up, so it takes the same kernel."""
    values = [gradient.values for gradient in gradients]
    plan = Plan(
        tuple(Table(name, part.shape[1], part.dtype) for name, part in zip(names, values, strict=True)),
        tuple(Feature(k) for k in range(len(values))),
        tuple(Result(1, part.dtype) for part in values),
    )
    shapes = [part.new_empty(part.shape[1]).expand(count, -1) for count, part in zip(rows, values, strict=True)]
    operands = [*shapes, *(gradient.numbers[0] for gradient in gradients)]
    found = launcher_for(plan, target, False).table_gradients(operands, values, None, ["sparse"] * len(values))
    return [gradient for gradient in found if isinstance(gradient, SparseRows)]


def apply_step(rule: Rule, steps: Sequence[TableStep], target: str) -> None:
    """All of `steps` are on one device."""
    run = {"cpp": _on_cpp, "triton": _on_triton, "aten": _on_aten}[target]
    # Each target checks the order of the rows before it writes. On the CPU, to ask it costs no wait.
    doubtful = [] if target == "cpp" else [k for k, step in enumerate(steps) if not step.is_coalesced]
    if not (run(rule, in_order(steps, doubtful, target)) or run(rule, in_order(steps, range(len(steps)), target))):
        raise TableInputError("a gradient names a row that another rank holds")


def in_order(steps: Sequence[TableStep], chosen: Iterable[int], target: str) -> list[TableStep]:
    """`steps`, with the sparse gradients among the `chosen` ones coalesced."""
    steps = list(steps)
    if sparse := {k: SparseRows(numbers, steps[k].values) for k in chosen if (numbers := steps[k].numbers) is not None}:
        names, stops = [steps[k].name for k in sparse], [steps[k].first_row + len(steps[k].table) for k in sparse]
        for k, rows in zip(sparse, coalesce(names, stops, list(sparse.values()), target), strict=True):
            steps[k] = steps[k]._replace(numbers=rows.numbers, values=rows.values)
    return steps


def _records(rule: Rule, steps: Sequence[TableStep]) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Tensor]]:
    """Updates, operands and settings, and the tensors that the operands point into."""
    _, tables, values, numbers, states, settings, seeds, _, first_rows, first_columns, squares = zip(
        *steps, strict=True
    )
    count, dense = len(steps), np.array([part is None for part in numbers])
    if any(map(Tensor.is_neg, values)):
        values = tuple(map(Tensor.resolve_neg, values))
    rows_of = [table if part is None else part.contiguous() for table, part in zip(tables, numbers, strict=True)]
    tensors = [*tables, *map(Tensor.contiguous, values), *rows_of, *itertools.chain(*zip(*states, strict=True))]
    regular, split = len(tensors), [k for k, part in enumerate(squares) if part is not None]
    tensors += [squares[k] for k in split]
    operands = describe(tensors)

    table, gradient, rows, *kept = operands[:regular].reshape(-1, count, len(Operand)).transpose(0, 2, 1)
    size, inner, dtype, form = Operand.size, Operand.inner, Operand.dtype, Operand.form
    fits = (table[form] == table[form][0]) & (table[form] >= 0) & (table[dtype][:, None] == _FLOATS).any(1)
    fits &= (gradient[[inner, dtype, form]] == table[[inner, dtype, form]]).all(0) & (rows[form] == table[form])
    fits &= gradient[size] == np.where(dense, table[size], rows[inner] * rows[size])
    for state in kept:
        row_wise = rule == Rule.row_wise_adagrad
        fits &= (state[size] == table[size]) & (state[inner] == (1 if row_wise else table[inner]))
        fits &= (state[form] == table[form] - row_wise) & ((state[Operand.stride] > 0) | (state[size] < 2))
        fits &= state[dtype] == np.where(table[dtype] == Format.float64, Format.float64, Format.float32)
    if not fits.all():
        raise ValueError(
            f"table {steps[int(fits.argmin())].name!r}: its gradient or optimizer state differs from it in shape, "
            "type or device, or its rows are not contiguous; build the optimizer after moving or casting the model"
        )
    updates = np.full((count, len(Update)), -1, np.int64)
    updates[:, : 3 + len(kept)] = np.arange(regular).reshape(-1, count).T
    updates[dense, Update.rows], updates[split, Update.squares] = -1, range(regular, len(tensors))
    updates[:, Update.first_row :].T[...] = first_rows, first_columns, seeds
    scalars = np.empty((count, len(Setting)))
    scalars[:] = settings[0] if settings.count(settings[0]) == count else settings
    if any(negated := list(map(Tensor.is_neg, tables))):  # Such a table's memory holds its negative.
        scalars[np.ix_(negated, [Setting.rate, Setting.decay])] *= -1
    return updates, operands, scalars, tensors


def _formats(operands: np.ndarray, count: int) -> frozenset[int]:
    return frozenset(operands[:count, Operand.dtype].tolist())


@functools.cache
def _cpp_kernel(rule: Rule, formats: frozenset[int], widest: int) -> NativeKernel:
    cases = [
        f"format == {format} ? update_rows<{format}, {'double' if format == Format.float64 else 'float'}> : "
        for format in sorted(formats)
    ]
    chooser = f"Variant variant_for(int64_t format) {{ return {''.join(cases)}Variant(nullptr); }}"
    source = cpp_source("step.cpp", f"constexpr int kRule = Rule_{rule.name}, kSettings = {len(Setting)};", chooser)
    twins = triton_step_kernels(rule, formats, tile_for(widest), 0 if widest % 8 else 16)
    return NativeKernel(Kernel("update_tables", "cpp", source, on_cuda=twins))


def _on_cpp(rule: Rule, steps: Sequence[TableStep]) -> bool:
    updates, operands, settings, _alive = _records(rule, steps)
    kernel = _cpp_kernel(rule, _formats(operands, len(steps)), int(operands[: len(steps), Operand.inner].max()))
    return not kernel.fails(address(updates), address(operands), address(settings), len(steps))


@functools.cache
def triton_step_kernels(rule: Rule, formats: frozenset[int], tile: int, alignment: int) -> tuple[Kernel, Kernel]:
    settings = {"RULE": int(rule), "ROWS": _ROWS_PER_PROGRAM, "TILE": tile, "ALIGNMENT": alignment}
    source = triton_source("step", formats | {Format.float32}, SETTINGS=len(Setting), **settings)
    return triton_kernel(source, "check_rows", 1), triton_kernel(source, "update_tables", _WARPS)


def _on_triton(rule: Rule, steps: Sequence[TableStep]) -> bool:
    updates, operands, settings, _alive = _records(rule, steps)
    device, count = steps[0].table.device, len(steps)
    wide = operands[updates[:, [Update.table, Update.values, *_WIDE_STATES.get(rule, ())]].flatten()]
    element_sizes = np.where(np.isin(wide[:, Operand.dtype], (Format.float16, Format.bfloat16)), 2, 4)
    alignment = alignment_of(wide[:, Operand.address], wide[:, [Operand.inner, Operand.stride]].T * element_sizes)
    tile = tile_for(int(wide[:, Operand.inner].max()))
    check_rows, update_tables = triton_step_kernels(rule, _formats(operands, count), tile, alignment)
    blocks = -(-max(len(step.values) for step in steps) // _ROWS_PER_PROGRAM)
    *records, numbers = upload_records([updates, operands, settings.view(np.int64)], device)
    arguments = [*records, word := on_device.soundness(device, waits=False), blocks]
    on_device.launch(check_rows, device, (count * blocks, 1), arguments)
    on_device.launch(update_tables, device, (count * blocks, 1), [*arguments, numbers.view(torch.float64)])
    return on_device.proved_sound(word, device, "jagfuse: a gradient names a row outside its table")


def _rows_are_sound(step: TableStep) -> bool:
    if step.numbers is None:
        return True
    rows = step.numbers[0] - step.first_row
    return bool(((rows >= 0) & (rows < len(step.table))).all() & (rows.diff() > 0).all())


def _on_aten(rule: Rule, steps: Sequence[TableStep]) -> bool:
    _records(rule, steps)
    if not all(_rows_are_sound(step) for step in steps):
        return False
    for step in steps:
        _update_on_aten(rule, step)
    return True


def _update_on_aten(rule: Rule, step: TableStep) -> None:
    table, values, states, (rate, eps, beta1, beta2, _, decay) = step.table, step.values, step.states, step.settings
    rows = values.ne(0).any(1).nonzero()[:, 0] if step.numbers is None else step.numbers[0] - step.first_row
    weights = table[rows].to(state_type(table))
    change = gradient_of(rule, step.settings, values[rows] if step.numbers is None else values, weights)
    if rule == Rule.adagrad:
        states[0][rows] += change.square()
        change = change / (states[0][rows].sqrt() + eps)
    elif rule == Rule.row_wise_adagrad:
        states[0][rows] += change.square().mean(1) if step.squares is None else step.squares
        change = change / (states[0][rows, None].sqrt() + eps)
    elif rule == Rule.adam:
        states[0][rows] = states[0][rows].lerp(change, 1 - beta1)
        states[1][rows] = states[1][rows].lerp(change.square(), 1 - beta2)
        change = states[0][rows] / (states[1][rows].sqrt() + eps) + (decay * weights if decay else 0)
    weights -= rate * change
    if step.seed >= 0 and table.dtype.itemsize == 2:
        weights = round_stochastically(weights, table.dtype, step.seed, rows + step.first_row, step.first_column)
    table[rows] = weights.to(table.dtype)


def gradient_of(rule: Rule, settings: Settings, values: Tensor, weights: Tensor) -> Tensor:
    """What a rule takes for the gradient of the rows `weights`: `values` with the sign, and any coupled decay."""
    signed = settings.sign * values.to(state_type(weights))
    return signed.add(weights, alpha=settings.decay) if settings.decay and rule != Rule.adam else signed
