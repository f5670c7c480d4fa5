"""NumPy's arrays as rows. Torch takes their scalars for Python's numbers, and so does the trace.

`audit/numpy_scalars.py` makes sure that nothing else could tell the two apart.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch._dynamo.variables import NumpyNdarrayVariable, SliceVariable, TupleVariable

from jagfuse.capture.tracing import rows, values
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.rows import RowSequence
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value, call, example, method, plain, size, variable
from jagfuse.capture.tracing.variables import RowsVariable
from jagfuse.ir import body_ops, row_loop

# Narrower floats round at each step, and narrower integers soon wrap.
_LIKE_PYTHONS = (torch.int64, torch.int32, torch.float64)


def is_array(value: Value) -> bool:
    return type(plain(value)) is NumpyNdarrayVariable


def holds_numbers(value: Value) -> bool:
    """Whether it is an array whose scalars the trace can take for Python's."""
    return is_array(value) and example(value).dtype in _LIKE_PYTHONS and example(value).dim() > 0


def tensor_behind(array: Value) -> Value:
    return call(torch.ops.aten.alias.default, array)


@dataclass(frozen=True)
class ArrayRows(RowSequence):
    """The scalars of a NumPy array, or for a matrix its rows of those."""

    tensor: Value
    site: Site
    is_whole: bool = True
    container = numpy.ndarray

    def count(self) -> Value:
        return size(self.tensor)

    def item(self, index: Value) -> Any:
        row = call(body_ops.subscript, self.tensor, index)
        if self.is_whole and example(row).dtype == torch.int32:  # So that no sum of them wraps in NumPy.
            reach = method(method(method(self.tensor, "double"), "abs"), "sum")
            call(row_loop.require, call(operator.lt, reach, 2.0**29), "NumPy's 32-bit integers may wrap")
        if example(row).dim():
            return replace(self, tensor=row, is_whole=False)
        number = call(body_ops.item, row)
        ledger().numpy_scalars.note(example(number), example(row).dtype, [self.site])
        return number


def integers(key: Value) -> list[Value] | None:
    """The parts of a subscript, if they are all Python's integers."""
    keys = [plain(each) for each in key.items] if type(key) is TupleVariable else [key]
    return keys if all(values.is_integer(each) and values.is_number(each) for each in keys) else None


def assignable(array: Value, key: Value, value: Value) -> Value:
    """The variable to assign to the tensor behind `array`, if NumPy and torch would do the same with it."""
    keys = [plain(each) for each in key.items] if type(key) is TupleVariable else [key]
    if not all(isinstance(each, SliceVariable) or integers(each) for each in keys):
        return None
    if isinstance(value, RowsVariable) and value.kind is list and getattr(value.rows, "listed", False):
        value = rows.as_tensor(value.take())
    elif not values.is_number(value):
        return None
    is_float = row_loop.as_fake_tensor(example(value)).is_floating_point()
    is_wide = example(array).dtype in (torch.float32, torch.float64) or (
        example(array).dtype == torch.int64 and not is_float
    )
    return variable(value) if is_wide else None
