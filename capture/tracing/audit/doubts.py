"""What differs from row to row in eager, though the trace has one value for all rows.

Where the arms of a branch give an integer and a float, or a number and a tensor, the trace has the wider type. Where
only one arm's tensor requires a gradient, the trace's does. A flag says for each row whether eager's value has that
trait too: True, False, a symbolic bool, or `UNKNOWN`.
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.values import Value, example
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.diagnostics import Declined, Location
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import fake

UNKNOWN = "unknown"
MIXED_TYPES = "a value's type differs from row to row", "give it one type in every arm and every row"

_ARITHMETIC = {
    *(
        getattr(operator, prefix + name)
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
        for prefix in ("", "i")
    ),
    *(operator.neg, operator.pos, operator.abs, abs, operator.and_, operator.or_, torch.sym_max, torch.sym_min),
}
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_TAKE_ANY_NUMBER = {
    *(row_loop.either, row_loop.carried, row_loop.carry_out, row_loop.collect, row_loop.last),
    *(row_loop.when, row_loop.assume, body_ops.item, torch.sym_int, torch.sym_float, *_COMPARISONS),
}


class Trait(enum.Enum):
    WIDE = "has a value the wider of its types"
    LEARNS = "does a value require a gradient"


def type_of(value: Any) -> Any:
    return value.dtype if isinstance(value, Tensor) else row_loop.kind_of(value)


class Doubts:
    def __init__(self) -> None:
        self._noted: dict[tuple[Trait, int], tuple[Any, int, Value]] = {}
        self.body_start: fx.Node | None = None
        """The first marker of the open body."""
        self.has_branched = False
        """Whether the open body has run code in only some of its rows."""

    def note(self, trait: Trait, value: Value, flag: Value) -> None:
        found = example(value)
        if isinstance(found, Tensor | torch.SymInt | torch.SymFloat):
            self._noted[trait, id(found)] = found, _version(found), flag

    def flag(self, trait: Trait, value: Value) -> Value:
        if not isinstance(value := values.plain(value), TensorVariable | SymNodeVariable):
            return trait is Trait.WIDE
        flag, node = self._flags(trait), self.body_start
        while node is not None and node < values.node_of(value):  # In order, so that the recursion stays shallow.
            flag(node)
            node = node.next
        return flag(values.node_of(value))

    def differs(self, trait: Trait, value: Value) -> bool:
        return self.flag(trait, value) is not (trait is Trait.WIDE or getattr(example(value), "requires_grad", False))

    def check_uses(self, body: Iterable[fx.Node]) -> None:
        """Declines a use whose result, or whether it raises, depends on the type of a value that has several."""
        flag = self._flags(Trait.WIDE)
        for node in body:
            if _drops_a_float(node):
                raise _at(node, Declined("the loop cancels a Python float, which may be NaN or infinite"))
            doubtful = [each for each in node.all_input_nodes if flag(each) is not True]
            if doubtful and not _takes_any_type(node, doubtful):
                raise _at(node, Declined(*MIXED_TYPES))

    def _flags(self, trait: Trait) -> Callable[[fx.Node], Value]:

        @functools.cache
        def flag(node: fx.Node) -> Value:
            if (trait, id(fake(node))) in self._noted:
                value, before, found = self._noted[trait, id(fake(node))]
                return found if _version(value) == before or found is True or trait is Trait.WIDE else UNKNOWN
            if self.body_start is None or node < self.body_start:
                return trait is Trait.WIDE or getattr(fake(node), "requires_grad", False)
            return _wide(node, flag) if trait is Trait.WIDE else self._learns(node, flag)

        return flag

    def _learns(self, node: fx.Node, flag: Callable[[fx.Node], Value]) -> Value:
        flags = [each for each in map(flag, node.all_input_nodes) if each is not False]
        if not any(getattr(each, "requires_grad", False) for each in tree_leaves(fake(node))):
            # A carried tensor is traced as it began, and may have gained a history since.
            return UNKNOWN if may_gain_a_history(node) and any(each is UNKNOWN for each in flags) else False
        if not flags:  # A write gave it its history.
            return UNKNOWN if self.has_branched else True
        return True if any(each is True for each in flags) else _common(flags)


def may_gain_a_history(node: fx.Node) -> bool:
    """Whether it would pass a gradient on, were a carried variable behind it to become a tensor that needs one."""
    if tensors := tensors_in(fake(node)):
        return any(each.is_floating_point() for each in tensors) and node.target != "detach"
    return node.target in _ARITHMETIC and row_loop.IS_A_CONVERSION not in node.meta


def _version(value: Any) -> int:
    return version_of(value) if isinstance(value, Tensor) else 0


def _common(flags: list[Value]) -> Value:
    return flags[0] if all(each is flags[0] for each in flags) else UNKNOWN


def _wide(node: fx.Node, flag: Callable[[fx.Node], Value]) -> Value:
    """Arithmetic passes a doubt on, unless an operand that is beyond doubt already has the type of the result."""
    if node.target not in _ARITHMETIC:
        return True
    doubts = {each: flag(each) for each in node.all_input_nodes if flag(each) is not True}
    certain = [type_of(fake(each)) for each in node.args if not (isinstance(each, fx.Node) and each in doubts)]
    is_quotient = node.target in (operator.truediv, operator.itruediv) and not isinstance(fake(node), Tensor)
    if not doubts or is_quotient or type_of(fake(node)) in certain:
        return True
    return _common([*doubts.values()]) if type_of(fake(next(iter(doubts)))) == type_of(fake(node)) else UNKNOWN


def _takes_any_type(node: fx.Node, doubtful: list[fx.Node]) -> bool:
    if node.target in _ARITHMETIC or node.target in _TAKE_ANY_NUMBER:
        return True
    if node.target is body_ops.tensor_of:
        return node.args[1:2] not in ((), (None,))
    if node.all_input_nodes[0] in doubtful:
        return False
    if node.target in (body_ops.subscript, body_ops.assign, body_ops.narrow):
        return True
    # As in `row.clamp(min=limit)`: beside a tensor of floats, a number does not decide the result's dtype.
    first = fake(node.all_input_nodes[0])
    is_weak = not any(isinstance(fake(each), Tensor) for each in doubtful)
    return is_weak and isinstance(first, Tensor) and first.is_floating_point()


def _drops_a_float(node: fx.Node) -> bool:
    """sympy takes `x - x` and `0 * x` for zero."""
    operands = [value for value in map(fake, node.all_input_nodes) if isinstance(value, torch.SymFloat)]
    if node.target not in _ARITHMETIC or isinstance(fake(node), Tensor):
        return False
    return not set(free_unbacked_symbols(operands)) <= set(free_unbacked_symbols(fake(node)))


def _at(node: fx.Node, declined: Declined) -> Declined:
    declined.where = Location.of(node)
    return declined
