"""Tells a refusal from a bug in jagfuse, among the exceptions that end a trace."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass

from torch._dynamo import exc
from torch._dynamo.variables.base import AsPythonConstantNotImplementedError
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound

from jagfuse.ir.compat.dispatch import DataDependentOutputException, DynamicOutputShapeException
from jagfuse.ir.diagnostics import Declined, Journal, Location
from jagfuse.ir.errors import report_bug

_REFUSALS = (
    Declined,
    exc.Unsupported,
    exc.UserError,
    exc.ObservedException,
    exc.SkipFrame,
    exc.TorchRuntimeError,
    exc.UncapturedHigherOrderOpError,
    getattr(exc, "StepUnsupported", exc.Unsupported),
    AsPythonConstantNotImplementedError,
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


def is_refusal(error: BaseException) -> bool:
    """Whether jagfuse or torch meant to raise `error`, for code that it cannot trace or compile."""
    if isinstance(error, IndexError):  # Dynamo lets this one through from an operator that the user called wrongly.
        return any(frame.f_code.co_name == "get_fake_value" for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(getattr(error, "inner_exception", error), _REFUSALS)


@dataclass(frozen=True)
class Fault:
    """An exception that nobody meant. It is reported once the frame has been traced again with less rewritten."""

    error: Exception
    doing: str
    places: tuple[Location, ...]


def report(faults: Iterable[Fault], journal: Journal, strict: bool, failure: Exception | None = None) -> None:
    """`failure` is what the frame raised even as written. A fault that it repeats is torch's or the user's."""
    for fault in {str(each.error): each for each in faults}.values():
        if failure is None or str(fault.error).strip().partition("\n")[0] not in str(failure):
            declined = report_bug(fault.error, fault.doing, strict)
            for place in fault.places:
                journal.left("capture", place, declined.reason, declined.hint)
