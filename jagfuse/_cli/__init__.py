"""`python -m jagfuse`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from jagfuse._cli.doctor import doctor
from jagfuse._cli.script import explain_script
from jagfuse._report.cuda import ARCHITECTURES, require_triton


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jagfuse", description="See what the jagfuse backend does.")
    commands = parser.add_subparsers(dest="command", required=True)
    explain = commands.add_parser("explain", help="run a script, and report on all that it compiled")
    explain.add_argument("--save", metavar="FOLDER", type=Path, help="write the stages, the kernels and a page here")
    explain.add_argument("--cuda", metavar="sm_90", choices=ARCHITECTURES, help="also compile the kernels for this GPU")
    explain.add_argument("script", type=Path)
    explain.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    commands.add_parser("doctor", help="say which of loop lifting, C++ and Triton work here")
    given = parser.parse_args(arguments)

    if given.command == "doctor":
        return doctor()
    if not given.script.is_file():
        explain.error(f"there is no script {given.script}")
    if given.save and given.save.exists() and not given.save.is_dir():
        explain.error(f"--save takes a folder, but {given.save} is a file")
    if given.cuda:
        try:
            require_triton()
        except RuntimeError as error:
            explain.error(str(error))
    return explain_script(given.script, given.args, given.save and given.save.resolve(), given.cuda)
