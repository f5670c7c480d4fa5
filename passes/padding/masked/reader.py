"""A reader is a call that needs only some positions of a padded tensor. Liveness starts there, and packed work ends."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from jagfuse.passes.padding.masked.axes import Layout
from jagfuse.passes.padding.masked.tokens import Reasons, Tokens
from jagfuse.passes.padding.masked.values import Value
from jagfuse.passes.padding.masked.wiring import Uses


class Source(Protocol):
    """What a reader asks of the packer."""

    def dense(self, value: Value) -> Any: ...

    def items(self, value: Value) -> tuple[Tensor, Tokens]: ...

    def call(self, value: Value, arguments: dict[str, Any]) -> Any: ...

    def reasons_of(self, value: Value) -> Reasons: ...

    def packed_arguments(self, value: Value, uses: Uses, reasons: Reasons) -> dict[str, Any]: ...

    def selected(self, like: Value, grid: Tensor, mask: Tensor) -> Tensor: ...


@dataclass
class Reader:
    value: Value
    operand: Value
    layout: Layout
    reasons: Reasons
    shows_padding: bool = field(default=False, kw_only=True)
    """Whether code with this reader is likely to be given padded batches."""

    def read(self, source: Source) -> Tensor:
        """`value`, from the packed `operand`."""
        raise NotImplementedError
