"""Says what is wrong with a lookup's ids or offsets. Kernels only flag that something is."""

from collections.abc import Sequence

from torch import Tensor

from jagfuse.ir.tables import Call, Plan, TableInputError


def find_fault(plan: Plan, operands: Sequence[Tensor]) -> TableInputError:
    """The error for a group whose kernel has flagged bad input."""
    try:
        for call in plan.calls_apart(operands):
            check_call(call, len(call.weight))
    except TableInputError as error:
        return error
    return TableInputError("the ids or offsets of a lookup changed while it ran")


def check_call(call: Call, rows: int) -> None:
    """Raises for the first bad offset or id. `rows` is the row count of the whole table."""
    where, ids = f"table {call.table.name!r}", call.ids.flatten()
    if (offsets := call.offsets) is not None:
        if len(offsets) and offsets[0] != 0:
            raise TableInputError(f"{where}: offsets[0] is {int(offsets[0])}, but the first bag must start at 0")
        if (k := _first(offsets > len(ids))) is not None:
            raise TableInputError(f"{where}: offsets[{k}] is {int(offsets[k])}, but there are only {len(ids)} ids")
        if (k := _first(offsets[1:] < offsets[:-1])) is not None:
            fall = f"from {int(offsets[k])} to {int(offsets[k + 1])}"
            raise TableInputError(f"{where}: offsets fall {fall} at position {k + 1}")
        if call.bag_count <= 0:
            return
        if call.feature.bags == "bounds":
            ids = ids[: int(offsets[-1])]
    if (k := _first((ids < 0) | (ids.long() >= rows))) is not None:
        place = divmod(k, call.ids.shape[1]) if call.ids.dim() == 2 else k
        raise TableInputError(f"{where}: index {int(ids[k])} at position {place} is out of range for its {rows} rows")


def _first(flags: Tensor) -> int | None:
    found = flags.nonzero()
    return int(found[0]) if len(found) else None
