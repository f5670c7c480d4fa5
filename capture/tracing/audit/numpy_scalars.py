"""NumPy's scalars, for which the trace has Python's numbers.

Arithmetic on them gives the same values, since a batched loop gives up where Python's would grow past 64 bits or raise.
Their type shows if they are collected, returned, or turned into a tensor, and if a comparison is counted or inverted.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from jagfuse.capture.tracing.audit.trace import Trace
from jagfuse.capture.tracing.sites import Site
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.symbols import SYMBOLIC, fake

SHOWS = "a NumPy scalar is used where it differs from a Python number", "convert it with `int()` or `float()`"

_OPENERS = (row_loop.each, row_loop.when)
_SHOW_THE_TYPE = (row_loop.collect, torch.tensor, torch.as_tensor)
_TAKE_A_TRUTH = (row_loop.when, row_loop.assume, torch.sym_not, operator.and_, operator.or_)
_MAY_PASS_32_BITS = (operator.mul, operator.imul, operator.pow, operator.ipow, operator.lshift, operator.ilshift)


class NumpyScalars:
    def __init__(self) -> None:
        self._read: list[tuple[Any, bool]] = []
        self.sites: set[Site] = set()

    def note(self, number: Any, dtype: torch.dtype, sites: Iterable[Site]) -> None:
        self._read.append((number, dtype == torch.int32))
        self.sites.update(sites)

    def is_one(self, number: Any) -> bool:
        """Whether `number` was read from an array, as it is."""
        return any(number is each for each, _ in self._read)

    def can_be_told(self, trace: Trace) -> bool:
        is_narrow: dict[Any, bool] = {}  # For each number that is NumPy's in eager, whether it may have 32 bits.
        read = {id(number): narrow for number, narrow in self._read}
        for node in trace.nodes * 2 if read else ():  # Twice, for what a row leaves to the next.
            sources = [each for each in map(trace.source, node.all_input_nodes) if each in is_narrow]
            if id(fake(node)) in read and not sources:
                is_narrow[node] = read[id(fake(node))]
            elif sources and row_loop.IS_A_CONVERSION not in node.meta:
                narrow = any(is_narrow[each] for each in sources)
                if _shows(node, sources) or (narrow and node.target in _MAY_PASS_32_BITS and _is_number(node)):
                    return True
                is_narrow |= {node: narrow} if _is_number(node) and node.target not in _OPENERS else {}
                is_narrow |= {node.args[1]: narrow} if node.target is row_loop.carry_out and _is_number(node) else {}
        return any(trace.source(each) in is_narrow for each in trace.output.all_input_nodes)


def _is_number(node: fx.Node) -> bool:
    return isinstance(fake(node), SYMBOLIC)


def _shows(node: fx.Node, sources: list[fx.Node]) -> bool:
    is_truth = any(isinstance(fake(each), torch.SymBool) for each in sources)
    infers_a_dtype = node.target is body_ops.tensor_of and node.args[1:2] in ((), (None,))
    return node.target in _SHOW_THE_TYPE or infers_a_dtype or (is_truth and node.target not in _TAKE_A_TRUTH)
