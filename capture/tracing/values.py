"""Computing with Dynamo's variables. A `Value` is one of those, or a Python constant."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    ConstantVariable,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, statically_known_true

from jagfuse.capture.entry.objects import is_named_tuple, is_plain_class
from jagfuse.ir import body_ops
from jagfuse.ir.compat.dispatch import FakeTensor, without_modes, without_torch_function
from jagfuse.ir.row_loop import is_data_dependent
from jagfuse.ir.symbols import SYMBOLIC, fake, same

Value = Any


def translator() -> Any:
    return InstructionTranslator.current_tx().output.current_tx


def variable(value: Value) -> VariableTracker:
    if isinstance(value, VariableTracker):
        return value
    if isinstance(value, tuple | list):
        return (TupleVariable if isinstance(value, tuple) else ListVariable)([variable(each) for each in value])
    return VariableTracker.build(translator(), value)


def plain(value: Value) -> Value:
    """A constant as itself, and anything else as a realised variable."""
    if not isinstance(value, VariableTracker):
        return value
    value = value.realize()
    return value.value if isinstance(value, ConstantVariable) else value


def example(value: Value) -> Any:
    """The fake tensor, symbolic number or constant behind `value`."""
    value = plain(value)
    return fake(value.as_proxy().node) if isinstance(value, TensorVariable | SymNodeVariable) else value


def node_of(value: Value) -> fx.Node:
    return plain(value).as_proxy().node


def from_node(node: fx.Node) -> Value:
    """The variable for a number that the graph already has."""
    return SymNodeVariable(fx.Proxy(node, translator().output.current_tracer), fake(node))


def is_tensor(value: Value) -> bool:
    """Whether it is an ordinary strided tensor: no subclass, and no NumPy array."""
    return (
        type(plain(value)) is TensorVariable
        and type(example(value)) is FakeTensor
        and example(value).layout == torch.strided
    )


def is_number(value: Value) -> bool:
    return isinstance(example(value), (bool, int, float, *SYMBOLIC))


def is_integer(value: Value) -> bool:
    found = example(value)
    return type(found) in (int, torch.SymInt) or (is_tensor(value) and body_ops.is_integer_scalar(found))


def _proxy(value: Value) -> Any:
    if isinstance(value, slice):
        return slice(*map(_proxy, (value.start, value.stop, value.step)))
    if isinstance(value, tuple | list):
        return type(value)(map(_proxy, value))
    return value.as_proxy() if isinstance(value, VariableTracker) else value


def call(function: Callable[..., Any], *args: Value, **kwargs: Value) -> Value:
    """Puts a call into the graph. Arithmetic on constants is done at once."""
    args = tuple(map(plain, args))
    is_arithmetic = getattr(function, "__module__", "") == "_operator" or function in (torch.sym_max, torch.sym_min)
    if is_arithmetic and not any(isinstance(arg, VariableTracker) for arg in args):
        return function(*args)
    tx = translator()
    proxy = tx.output.create_proxy("call_function", function, _proxy(args), {k: _proxy(v) for k, v in kwargs.items()})
    return plain(wrap_fx_proxy(tx, proxy))


def method(owner: Value, name: str, *args: Value, **kwargs: Value) -> Value:
    return plain(
        owner.call_method(translator(), name, [*map(variable, args)], {k: variable(v) for k, v in kwargs.items()})
    )


def size(tensor: Value, dim: int = 0) -> Value:
    return method(tensor, "size", dim)


def add(left: Value, right: Value) -> Value:
    return left if plain(right) == 0 else right if plain(left) == 0 else call(operator.add, left, right)


def subtract(left: Value, right: Value) -> Value:
    return left if plain(right) == 0 else call(operator.sub, left, right)


def multiply(left: Value, right: Value) -> Value:
    return left if plain(right) == 1 else call(operator.mul, left, right)


def holds(test: Callable[..., Any], *values: Value) -> bool:
    """Whether `test` is known to hold. It may add a guard on shapes."""
    return guard_or_false(test(*map(example, values)))


def is_known(test: Callable[..., Any], *values: Value) -> bool:
    """Whether `test` is known to hold, with no guard."""
    return statically_known_true(test(*map(example, values)))


def smaller(left: Value, right: Value) -> Value:
    if same(example(left), example(right)) or holds(operator.eq, left, right):
        return left
    if is_data_dependent(example(left)) or is_data_dependent(example(right)):
        return call(torch.sym_min, left, right)
    return left if holds(operator.lt, left, right) else right


def at_least_zero(value: Value) -> Value:
    return value if holds(operator.ge, value, 0) else call(torch.sym_max, value, 0)


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """Turns the trace's modes off, for work on the frame's real tensors."""
    with without_modes(), without_torch_function():
        yield


def attributes(instance: Value) -> dict[str, Value]:
    """Those that the trace has given an object."""
    return translator().output.side_effects.store_attr_mutations.get(instance, {})


def inline(function: Any, *args: Value) -> Value:
    """Has Dynamo trace a call."""
    return UserFunctionVariable(function).call_function(translator(), [*map(variable, args)], {})


def is_parameter(value: Value) -> bool:
    return plain(value).class_type is torch.nn.Parameter


def symbols_in(value: Value) -> set[Any]:
    """The symbols that can differ by row, in a number or in the place in memory of a 0-d tensor."""
    if is_tensor(value):
        return set(free_unbacked_symbols(example(value).storage_offset()))
    return set(free_unbacked_symbols(example(value))) if is_number(value) else set()


def holds_data(sequence: Value) -> bool:
    """Whether a list begins with a number, a tensor or a container, and not with a module or a name."""
    if not sequence.items:
        return False
    first = sequence.items[0]
    kind = first.python_type() if first.is_realized() else first.peek_type()
    return kind in (bool, int, float, torch.Tensor, list, tuple, dict) or is_named_tuple(kind) or is_plain_class(kind)
