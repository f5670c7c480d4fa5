"""NumPy's arrays as rows. Torch takes their scalars for Python's numbers, and so does the trace.

`audit/numpy_scalars.py` makes sure that nothing else could tell the two apart.
"""

import torch
from torch._dynamo.variables import NumpyNdarrayVariable

from jagfuse.capture.tracing.values import Value, call, example, plain

# Narrower floats round at each step, and narrower integers soon wrap.
_LIKE_PYTHONS = (torch.int64, torch.int32, torch.float64)


def is_array(value: Value) -> bool:
    return type(plain(value)) is NumpyNdarrayVariable


def holds_numbers(value: Value) -> bool:
    """Whether it is an array whose scalars the trace can take for Python's."""
    return is_array(value) and example(value).dtype in _LIKE_PYTHONS and example(value).dim() > 0


def tensor_behind(array: Value) -> Value:
    return call(torch.ops.aten.alias.default, array)
