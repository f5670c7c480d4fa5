# mypy: ignore-errors
# ruff: noqa: F821
import triton
import triton.language as tl

from jagfuse.kernels.tables.triton.rounding import round_stochastically
from jagfuse.kernels.tables.triton.rows import element_size, load_as, load_rows, operand_of, quotient, root, store_rows

# One optimizer step, with operands as in step.cpp. `check_rows` runs first, and may stop `update_tables`.


@triton.jit
def touched_rows(updates, operands, blocks):
    """Each table has `blocks` programs, of ROWS rows of its gradient each."""
    update = updates + (tl.program_id(0) // blocks).to(tl.int64) * UPDATE_FIELDS
    slots = (tl.program_id(0) % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = slots < tl.load(operand_of(update, UPDATE_VALUES, operands) + OPERAND_SIZE)
    rows, previous = slots, slots - 1
    if tl.load(update + UPDATE_ROWS) >= 0:
        numbers = tl.load(operand_of(update, UPDATE_ROWS, operands) + OPERAND_ADDRESS) + 8 * slots
        first_row = tl.load(update + UPDATE_FIRST_ROW)
        rows = load_as(numbers, tl.int64, live) - first_row
        previous = tl.where(slots > 0, load_as(numbers - 8, tl.int64, live & (slots > 0)) - first_row, -1)
    return update, slots, live, rows, previous


@triton.jit(do_not_specialize=["blocks"])
def check_rows(updates, operands, is_sound, blocks):
    update, slots, live, rows, previous = touched_rows(updates, operands, blocks)
    sound = (rows > previous) & (rows < tl.load(operand_of(update, UPDATE_TABLE, operands) + OPERAND_SIZE))
    tl.store(is_sound + 0 * slots, 0, live & ~sound)


@triton.jit
def row_addresses(operand, rows):
    format = tl.load(operand + OPERAND_DTYPE)
    return tl.load(operand + OPERAND_ADDRESS) + rows * tl.load(operand + OPERAND_STRIDE) * element_size(format), format


@triton.jit(do_not_specialize=["blocks"])
def update_tables(updates, operands, is_sound, blocks, settings):
    update, slots, live, rows, _ = touched_rows(updates, operands, blocks)
    live &= tl.load(is_sound) != 0
    settings += (tl.program_id(0) // blocks) * SETTINGS
    rate, eps = tl.load(settings + SETTING_RATE).to(REAL), tl.load(settings + SETTING_EPS).to(REAL)
    pull1, pull2 = (1 - tl.load(settings + SETTING_BETA1)).to(REAL), (1 - tl.load(settings + SETTING_BETA2)).to(REAL)
    sign, decay = tl.load(settings + SETTING_SIGN).to(REAL), tl.load(settings + SETTING_DECAY).to(REAL)
    table = operand_of(update, UPDATE_TABLE, operands)
    width = tl.load(table + OPERAND_INNER)
    weights, format = row_addresses(table, rows)
    gradients, _gradient_format = row_addresses(operand_of(update, UPDATE_VALUES, operands), slots)
    states1, state_format = row_addresses(operand_of(update, UPDATE_FIRST_STATE, operands), rows)
    states2, _state_format = row_addresses(operand_of(update, UPDATE_SECOND_STATE, operands), rows)

    rates, dense = tl.zeros((ROWS, 1), REAL) + rate, tl.load(update + UPDATE_ROWS) < 0
    if dense | (RULE == RULE_ROW_WISE_ADAGRAD):
        squares, changes, read = tl.zeros((ROWS,), REAL), tl.zeros((ROWS,), tl.int32), 0 * width
        while read < width:
            values = load_rows(gradients, live, format, width, read + tl.arange(0, TILE), ALIGNMENT)
            changes += tl.sum((values != 0).to(tl.int32), 1)
            if decay != 0:
                values += sign * decay * load_rows(weights, live, format, width, read + tl.arange(0, TILE), ALIGNMENT)
            squares += tl.sum(values * values, 1)
            read += TILE
        live &= (changes > 0) | ~dense  # In a dense gradient, a row of zeros was not touched.
        if RULE == RULE_ROW_WISE_ADAGRAD:
            sums = load_rows(states1, live, state_format, 1, tl.arange(0, 1), 0)
            if tl.load(update + UPDATE_SQUARES) < 0:
                sums += quotient(squares, width.to(REAL))[:, None]
            else:
                given, _given_format = row_addresses(operand_of(update, UPDATE_SQUARES, operands), slots)
                sums += load_rows(given, live, state_format, 1, tl.arange(0, 1), 0)
            tl.debug_barrier()  # Every thread of a row reads its sum before one of them replaces it.
            store_rows(states1, live, state_format, 1, tl.arange(0, 1), sums, 0)
            rates = quotient(rates, root(sums) + eps)

    first_column = 0 * width
    while first_column < width:
        columns = first_column + tl.arange(0, TILE)
        change = sign * load_rows(gradients, live, format, width, columns, ALIGNMENT)
        if RULE != RULE_ADAM and decay != 0:
            change += decay * load_rows(weights, live, format, width, columns, ALIGNMENT)
        if RULE == RULE_ADAGRAD:
            total = load_rows(states1, live, state_format, width, columns, ALIGNMENT) + change * change
            store_rows(states1, live, state_format, width, columns, total, ALIGNMENT)
            change = quotient(change, root(total) + eps)
        if RULE == RULE_ADAM:
            mean = load_rows(states1, live, state_format, width, columns, ALIGNMENT)
            square = load_rows(states2, live, state_format, width, columns, ALIGNMENT)
            mean += (change - mean) * pull1
            square += (change * change - square) * pull2
            store_rows(states1, live, state_format, width, columns, mean, ALIGNMENT)
            store_rows(states2, live, state_format, width, columns, square, ALIGNMENT)
            change = quotient(mean, root(square) + eps)
        updated = load_rows(weights, live, format, width, columns, ALIGNMENT)
        if RULE == RULE_ADAM and decay != 0:
            change += decay * updated
        updated -= rates * change
        if HAS_FLOAT16 or HAS_BFLOAT16:
            seed = tl.load(update + UPDATE_SEED)
            if (seed >= 0) & (element_size(format) == 2):
                first_row, leftmost = tl.load(update + UPDATE_FIRST_ROW), tl.load(update + UPDATE_FIRST_COLUMN)
                updated = round_stochastically(updated, format, seed, first_row + rows, leftmost + columns).to(REAL)
        store_rows(weights, live, format, width, columns, updated, ALIGNMENT)
        first_column += TILE
