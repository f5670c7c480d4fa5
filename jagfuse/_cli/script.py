"""`python -m jagfuse explain`."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from jagfuse._report.report import Report
from jagfuse.capture import records
from jagfuse.kernels import watch


def explain_script(script: Path, arguments: Sequence[str], folder: Path | None, architecture: str | None) -> int:
    """The report comes however the script ends, and the exit status is the script's."""
    with watch.launches() as kernels, records.retries() as retries, records.compilations() as journals:
        status = _run(script, arguments)
    report = Report.of(journals, kernels, retries)
    try:
        report = report.for_cuda(architecture) if architecture else report
    except RuntimeError as error:  # The script may have run for hours, so the rest of its report must not be lost.
        print(error, file=sys.stderr)
        status = status or 1
    print(report)
    if folder:
        print(f"saved {report.save(folder)}")
    return status


def _run(script: Path, arguments: Sequence[str]) -> int:
    """Runs `script` as `python script` does."""
    sys.argv[:] = [str(script), *arguments]
    sys.path[: not sys.flags.safe_path] = [str(script.resolve().parent)]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        traceback.print_exc()
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
