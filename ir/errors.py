"""Failed run-time checks, and faults of jagfuse itself. A refusal at compile time is `diagnostics.Declined`."""

import warnings

from jagfuse.ir.diagnostics import Declined, log


class CheckFailed(Exception):
    """Batched code met data on which it would not do what eager does. The original code runs instead.

    Where that cannot run, as beside a collective, the caller sees this. So each kind is also what eager would raise.
    """


class AssumptionFailed(CheckFailed, RuntimeError):
    """The data may be valid, but is not of the kind that the batched code was built for."""


class BadLookup(CheckFailed, IndexError):
    """A tensor of indices names a place outside what it indexes. On CUDA, this alone is a device assert in eager."""


CHECKS: dict[str, type[CheckFailed]] = {kind.__name__: kind for kind in (AssumptionFailed, BadLookup)} | {
    eagers.__name__: type(f"Checked{eagers.__name__}", (CheckFailed, eagers), {"__module__": __name__})
    for eagers in (AssertionError, IndexError, OverflowError, RuntimeError, ValueError, ZeroDivisionError)
}
"""By the name that a graph gives to `jagfuse.require`."""


class BugWarning(RuntimeWarning):
    """jagfuse itself failed, so some code runs as written. The project's tests make this an error."""


def report_bug(error: Exception, doing: str, strict: bool) -> Declined:
    """For an exception that is neither a refusal nor a failed check: raises it, or warns and gives the reason."""
    if strict:
        raise error
    log.info("a bug in jagfuse while %s", doing, exc_info=error)
    cause = str(error).strip().partition("\n")[0]
    reason = f"jagfuse failed while {doing}: {type(error).__name__}: {cause}"
    try:
        warnings.warn(f"{reason}; the code runs as written", BugWarning, stacklevel=2)
    except BugWarning as warning:
        raise warning from error
    return Declined(reason, "this is a bug in jagfuse; please report it")
