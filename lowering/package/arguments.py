"""The C++ that checks a package's arguments. AOTInductor's own code trusts them, and would read out of bounds."""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.ir.compat.symbolic import CppPrinter, functions, int_oo
from jagfuse.ir.effects import written
from jagfuse.ir.symbols import expression, fake
from jagfuse.kernels.literals import literal
from jagfuse.kernels.native import DEVICE_NUMBERS, DTYPE_NUMBERS


def conditions_of(shape_env: Any) -> list[sympy.Basic]:
    """All that has been assumed of the arguments' sizes."""
    asserts = [each for group in shape_env.deferred_runtime_asserts.values() for each in group]
    found = [shape_env.replace(each.expr) for each in (*shape_env.guards, *asserts)]
    for symbol, bounds in shape_env.var_to_range.items():
        if symbol.is_integer and symbol not in shape_env.replacements:
            found += [symbol >= bounds.lower] if bounds.lower > 0 else []
            found += [symbol <= bounds.upper] if bounds.upper != int_oo else []
    return [each for each in dict.fromkeys(found) if each.free_symbols and not free_unbacked_symbols(each)]


def checks(names: Sequence[str], inputs: Sequence[fx.Node], conditions: Sequence[sympy.Basic]) -> Iterator[str]:
    """The statements of a function that is given a `jf::Given`."""
    for place, (name, node) in enumerate(zip(names, inputs, strict=True)):
        if any(node in written(user) for user in node.users):
            message = literal(f"{name} is changed in place, so it must be contiguous and share no memory")
            yield f"given.require_writable({place}, {message});"
    sizes = {}
    for place, (name, tensor) in enumerate(zip(names, map(fake, inputs), strict=True)):
        device, dtype = tensor.device.type, str(tensor.dtype).removeprefix("torch.")
        message = literal(f"{name} must be a dense {tensor.dim()}-D tensor of {dtype} on the {device} device")
        numbers = place, DTYPE_NUMBERS.get(tensor.dtype, -1), tensor.dim(), DEVICE_NUMBERS[device]
        yield f"given.take({', '.join(map(str, numbers))}, {message});"
        for dim, size in enumerate(tensor.shape):
            sizes[sympy.Symbol(f"size{place}_{dim}", integer=True)] = f"{name}.shape[{dim}]", expression(size)
            yield f"const int64_t size{place}_{dim} = given.size({place}, {dim});"

    meanings, mismatches = _solved({symbol: size for symbol, (_, size) in sizes.items()})
    spoken = {symbol: sympy.Symbol(name) for symbol, (name, _) in sizes.items()}
    for condition in (*mismatches, *(each.xreplace(meanings) for each in conditions)):
        if condition.free_symbols and condition.free_symbols <= sizes.keys():
            found = sorted(condition.free_symbols, key=str)
            listed = ", ".join(f"{{{literal(sizes[each][0])}, {each}}}" for each in found)
            needed = literal(_as_python(condition.xreplace(spoken)))
            yield f"if (!({CppPrinter().doprint(condition)})) refuse_sizes({needed}, {{{listed}}});"


def _solved(sizes: dict[sympy.Symbol, sympy.Expr]) -> tuple[dict[Any, sympy.Expr], list[sympy.Basic]]:
    """Each symbol of the trace in terms of the sizes that are given, and what those must then be to each other."""
    meanings: dict[Any, sympy.Expr] = {}
    for given, size in sorted(sizes.items(), key=lambda pair: not pair[1].is_Symbol):
        if len(unknown := size.free_symbols - meanings.keys()) == 1:
            (symbol,) = unknown
            slope, rest = size.coeff(symbol), size.subs(symbol, 0).xreplace(meanings)
            meanings[symbol] = given - rest if slope == 1 else functions.FloorDiv(given - rest, slope)
    return meanings, [sympy.Eq(given, size.xreplace(meanings)) for given, size in sizes.items()]


def _as_python(condition: Any) -> str:
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)
