"""The sympy functions and symbols in which torch writes sizes."""

from typing import Any

from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import CppPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type


def is_integer_from_data(symbol: Any) -> bool:
    return symbol_is_type(symbol, SymT.UNBACKED_INT)


def rename_symbol(shape_env: Any, old: Any, new: Any) -> None:
    """Both are integers from data."""
    shape_env._rename_unbacked_to(old, new)
