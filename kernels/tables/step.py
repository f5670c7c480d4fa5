"""One optimizer step over the touched rows of many tables. Nothing is written unless all of it can be."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.compat.tensors import sparse_parts, stored_parts
from jagfuse.ir.diagnostics import Kernel
from jagfuse.ir.tables import Feature, Plan, Result, Table, TableInputError
from jagfuse.kernels import on_device
from jagfuse.kernels.native import NativeKernel
from jagfuse.kernels.tables.launcher import SparseRows
from jagfuse.kernels.tables.leaves import describe_gradients
from jagfuse.kernels.tables.lookup import launcher_for, sparse_gradient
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
# Code for a known width updates rows of 64 floats a tenth faster on Zen 5, and takes time to compile.
_LARGE_TABLE, _MOST_KNOWN_WIDTHS = 1 << 17, 4
_WIDE_STATES = {Rule.adagrad: [Update.first_state], Rule.adam: [Update.first_state, Update.second_state]}
_FLOATS = np.array([Format.float16, Format.bfloat16, Format.float32, Format.float64])[:, None]
_SHAPE_AND_TYPE = np.array([Operand.size, Operand.inner, Operand.dtype, Operand.form])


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
    gradient: Tensor
    """Dense, or sparse with its rows in any order and maybe repeated."""
    states: Sequence[Tensor]
    settings: Settings
    seed: int
    """As in `records.Update`, and so are the last three."""
    is_coalesced: bool
    """Whether the gradient's rows are known to rise strictly."""
    first_row: int = 0
    first_column: int = 0
    squares: Tensor | None = None

    @property
    def rows(self) -> SparseRows:
        """Those of a sparse gradient."""
        return SparseRows(*sparse_parts(self.gradient))

    def with_rows(self, rows: SparseRows, is_coalesced: bool) -> "TableStep":
        shape = torch.Size([len(self.gradient), rows.values.shape[1]])
        return self._replace(gradient=sparse_gradient(rows, shape), is_coalesced=is_coalesced)


class Steps(NamedTuple):
    """The fields of many `TableStep`s. To make one for each of hundreds of tables would take as long as the kernel."""

    names: Sequence[str]
    tables: Sequence[Tensor]
    gradients: Sequence[Tensor]
    states: Sequence[Sequence[Tensor]]
    settings: Sequence[Settings]
    seeds: Sequence[int]
    are_coalesced: Sequence[bool]
    first_rows: Sequence[int]
    first_columns: Sequence[int]
    squares: Sequence[Tensor | None]

    @classmethod
    def of(cls, steps: Iterable[TableStep]) -> "Steps":
        return cls(*zip(*steps, strict=True))

    def apart(self) -> list[TableStep]:
        return list(map(TableStep, *self))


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


def apply_step(rule: Rule, steps: Steps, target: str) -> None:
    """All of `steps` are on one device."""
    run = {"cpp": _on_cpp, "triton": _on_triton, "aten": _on_aten}[target]
    # Each target checks the order of the rows before it writes. On the CPU, to ask it costs no wait.
    doubtful = [] if target == "cpp" else [k for k, is_known in enumerate(steps.are_coalesced) if not is_known]
    for chosen in (doubtful, range(len(steps.tables))):
        if run(rule, Steps.of(in_order(steps.apart(), chosen, target)) if chosen else steps):
            return
    raise TableInputError("a gradient names a row that another rank holds")


def in_order(steps: Sequence[TableStep], chosen: Iterable[int], target: str) -> list[TableStep]:
    """`steps`, with the sparse gradients among the `chosen` ones coalesced."""
    steps = list(steps)
    if sparse := {k: steps[k].rows for k in chosen if steps[k].gradient.is_sparse}:
        names, stops = [steps[k].name for k in sparse], [steps[k].first_row + len(steps[k].table) for k in sparse]
        for k, rows in zip(sparse, coalesce(names, stops, list(sparse.values()), target), strict=True):
            steps[k] = steps[k].with_rows(rows, True)
    return steps


def _described(gradients: Sequence[Tensor]) -> tuple[np.ndarray, list[int], list[Tensor]]:
    """Operands for the values and then for the row numbers, which gradients are dense, and what to keep alive."""
    if (operands := describe_gradients(gradients)) is not None:
        return operands, [], []
    numbers, values = stored_parts(gradients)
    values = [(part.resolve_neg() if part.is_neg() else part).contiguous() for part in values]
    tensors = values + [own if rows is None else rows.contiguous() for own, rows in zip(values, numbers, strict=True)]
    return describe(tensors), [k for k, rows in enumerate(numbers) if rows is None], tensors


def _records(rule: Rule, steps: Steps) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Tensor]]:
    """Updates, operands and settings, and the temporary tensors that the operands point into."""
    count, squares = len(steps.tables), {k: part for k, part in enumerate(steps.squares) if part is not None}
    own = describe([*steps.tables, *itertools.chain(*zip(*steps.states, strict=True)), *squares.values()])
    parts, dense, tensors = _described(steps.gradients)
    operands = np.concatenate([own[:count], parts, own[count:]])
    regular = len(operands) - len(squares)
    if not (fits := _fit(rule, operands[:regular].reshape(-1, count, len(Operand)).transpose(0, 2, 1), dense)).all():
        raise ValueError(
            f"table {steps.names[int(fits.argmin())]!r}: its gradient or optimizer state differs from it in shape, "
            "type or device, or its rows are not contiguous; build the optimizer after moving or casting the model"
        )
    updates = np.full((count, len(Update)), -1, np.int64)
    updates[:, : regular // count] = np.arange(regular).reshape(-1, count).T
    updates[:, Update.seed] = steps.seeds
    for field, firsts in ((Update.first_row, steps.first_rows), (Update.first_column, steps.first_columns)):
        updates[:, field] = firsts if any(firsts) else 0
    if dense or squares:
        updates[dense, Update.rows], updates[list(squares), Update.squares] = -1, range(regular, len(operands))
    scalars, settings = np.empty((count, len(Setting))), steps.settings
    scalars[:] = settings[0] if settings.count(settings[0]) == count else settings
    if any(map(Tensor.is_neg, steps.tables)):  # Such a table's memory holds its negative.
        scalars[np.ix_([table.is_neg() for table in steps.tables], [Setting.rate, Setting.decay])] *= -1
    return updates, operands, scalars, tensors


def _fit(rule: Rule, operands: np.ndarray, dense: list[int]) -> np.ndarray:
    """For each table, whether its gradient and states suit it. `operands` are `[kind of tensor, field, table]`."""
    (_, size, inner, _, dtype, form), gradient, rows, *states = operands
    touched, is_row_wise = rows[Operand.size] * rows[Operand.inner], rule == Rule.row_wise_adagrad
    touched[dense] = size[dense]
    fits = (form == form[0]) & (form >= 0) & (dtype == _FLOATS).any(0) & (rows[Operand.form] == form)
    fits &= (gradient[_SHAPE_AND_TYPE] == (touched, inner, dtype, form)).all(0)
    state_dtype = np.where(dtype == Format.float64.value, Format.float64.value, Format.float32.value)
    for state in states:
        expected = size, np.ones_like(inner) if is_row_wise else inner, state_dtype, form - is_row_wise
        fits &= (state[_SHAPE_AND_TYPE] == expected).all(0) & ((state[Operand.stride] > 0) | (size < 2))
    return fits


def _formats(operands: np.ndarray, count: int) -> frozenset[int]:
    return frozenset(operands[:count, Operand.dtype].tolist())


@functools.cache
def _cpp_kernel(rule: Rule, formats: frozenset[int], widest: int, known_widths: tuple[int, ...]) -> NativeKernel:
    cases = [
        f"format == {format}{f' && width == {width}' * bool(width)} ? "
        f"update_rows<{format}, {'double' if format == Format.float64 else 'float'}, {width}> : "
        for format in sorted(formats)
        for width in (*known_widths, 0)
    ]
    chooser = f"Variant variant_for(int64_t format, int64_t width) {{ return {''.join(cases)}Variant(nullptr); }}"
    source = cpp_source("step.cpp", f"constexpr int kRule = Rule_{rule.name}, kSettings = {len(Setting)};", chooser)
    twins = triton_step_kernels(rule, formats, tile_for(widest), 0 if widest % 8 else 16)
    return NativeKernel(Kernel("update_tables", "cpp", source, on_cuda=twins))


def _on_cpp(rule: Rule, steps: Steps) -> bool:
    updates, operands, settings, _alive = _records(rule, steps)
    count = len(updates)
    rows, widths = operands[:count, Operand.size], operands[:count, Operand.inner]
    known = sorted(set(widths[rows * widths >= _LARGE_TABLE].tolist()))[-_MOST_KNOWN_WIDTHS:]
    kernel = _cpp_kernel(rule, _formats(operands, count), int(widths.max()), tuple(known))
    return not kernel.fails(address(updates), address(operands), address(settings), count)


@functools.cache
def triton_step_kernels(rule: Rule, formats: frozenset[int], tile: int, alignment: int) -> tuple[Kernel, Kernel]:
    settings = {"RULE": int(rule), "ROWS": _ROWS_PER_PROGRAM, "TILE": tile, "ALIGNMENT": alignment}
    source = triton_source("step", formats | {Format.float32}, SETTINGS=len(Setting), **settings)
    return triton_kernel(source, "check_rows", 1), triton_kernel(source, "update_tables", _WARPS)


def _on_triton(rule: Rule, steps: Steps) -> bool:
    updates, operands, settings, _alive = _records(rule, steps)
    device, count = steps.tables[0].device, len(updates)
    wide = operands[updates[:, [Update.table, Update.values, *_WIDE_STATES.get(rule, ())]].flatten()]
    element_sizes = np.where(np.isin(wide[:, Operand.dtype], (Format.float16, Format.bfloat16)), 2, 4)
    alignment = alignment_of(wide[:, Operand.address], wide[:, [Operand.inner, Operand.stride]].T * element_sizes)
    tile = tile_for(int(wide[:, Operand.inner].max()))
    check_rows, update_tables = triton_step_kernels(rule, _formats(operands, count), tile, alignment)
    blocks = -(-int(operands[updates[:, Update.values], Operand.size].max()) // _ROWS_PER_PROGRAM)
    *records, numbers = upload_records([updates, operands, settings.view(np.int64)], device)
    arguments = [*records, word := on_device.soundness(device, waits=False), blocks]
    on_device.launch(check_rows, device, (count * blocks, 1), arguments)
    on_device.launch(update_tables, device, (count * blocks, 1), [*arguments, numbers.view(torch.float64)])
    return on_device.proved_sound(word, device, "jagfuse: a gradient names a row outside its table")


def _rows_are_sound(step: TableStep) -> bool:
    if not step.gradient.is_sparse:
        return True
    rows = step.rows.numbers[0] - step.first_row
    return bool(((rows >= 0) & (rows < len(step.table))).all() & (rows.diff() > 0).all())


def _on_aten(rule: Rule, steps: Steps) -> bool:
    _records(rule, steps)
    if not all(map(_rows_are_sound, steps.apart())):
        return False
    for step in steps.apart():
        _update_on_aten(rule, step)
    return True


def _update_on_aten(rule: Rule, step: TableStep) -> None:
    table, states, (rate, eps, beta1, beta2, _, decay) = step.table, step.states, step.settings
    if step.gradient.is_sparse:
        rows, values = step.rows.numbers[0] - step.first_row, step.rows.values
    else:
        values = step.gradient[rows := step.gradient.ne(0).any(1).nonzero()[:, 0]]
    weights = table[rows].to(state_type(table))
    change = gradient_of(rule, step.settings, values, weights)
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
