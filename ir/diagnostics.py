"""What the compiler did and what it left, as data that tests and reports both read."""

import functools
import logging
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

log = logging.getLogger("jagfuse")

AS_WRITTEN = "jagfuse_as_written"
"""The key, in a node's `meta["custom"]`, that puts it in a `jagfuse.as_written()` region."""

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+)')
_JAGFUSE = str(Path(__file__).parent.parent) + "/"
_TORCH = str(Path(torch.__file__).parent) + "/"


def is_inside_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def is_users(file: str) -> bool:
    """FX's generated code makes only calls, and counts as torch's."""
    return not file.startswith((_TORCH, _JAGFUSE, "<eval_with_key>"))


class Location(NamedTuple):
    file: str = "<unknown>"
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @classmethod
    def of(cls, node: fx.Node) -> "Location":
        """The innermost line outside torch itself that produced `node`."""
        frames = [cls(m["file"], int(m["line"])) for m in _FRAME.finditer(node.stack_trace or "")]
        own = [frame for frame in frames if is_users(frame.file)]
        return (own or frames or [cls()])[-1]


@dataclass(frozen=True)
class Change:
    """The operator calls that a rewrite took out of the graph, and those that it put in."""

    before: int
    is_per_row: bool
    """Whether `before` counts one iteration of a loop."""
    after: int
    lines: frozenset[Location]
    """The lines that the new nodes carry."""
    tables: frozenset[str]
    """The names of the tables that the new nodes look up."""


@dataclass(frozen=True)
class Finding:
    """A piece of the user's code, with what it became or why it was left."""

    file: str
    line: int
    reason: str
    pass_name: str
    hint: str = ""
    change: Change | None = field(default=None, compare=False, repr=False)

    @property
    def where(self) -> Location:
        return Location(self.file, self.line)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}" + (f" ({self.hint})" if self.hint else "")


class Box(NamedTuple):
    """A node in the picture of a graph. A `row` call runs once for each row of a loop."""

    name: str
    label: str
    kind: Literal["value", "call", "row", "jagged"]
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Stage:
    """A graph, as Python source, after the named pass."""

    name: str
    code: str
    constants: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    """What `code` calls `constants`."""
    boxes: tuple[Box, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Kernel:
    name: str
    target: str
    source: str = field(repr=False)
    signature: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """For Triton, each parameter's name and type, so that the kernel can be compiled without a launch."""
    lines: tuple[Location, ...] = field(default=(), repr=False)
    """The source lines of the nodes that the kernel was made from."""
    on_cuda: tuple["Kernel", ...] = field(default=(), repr=False)
    """For C++, the Triton kernels that would take its place."""
    tables: frozenset[str] = field(default=frozenset(), repr=False)
    """The names of the tables whose lookup it serves."""
    options: tuple[tuple[str, Any], ...] = field(default=(), repr=False)
    """For Triton, the options of its compiler."""


@dataclass
class Journal:
    """The findings and stages of one compiled frame."""

    rewrites: list[Finding] = field(default_factory=list)
    declined: list[Finding] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)

    def rewrote(self, pass_name: str, where: Location, reason: str) -> None:
        self.rewrites.append(Finding(*where, reason, pass_name))

    def left(self, pass_name: str, where: Location, reason: str, hint: str = "") -> None:
        if all((known.file, known.line) != where for known in self.declined):
            self.declined.append(Finding(*where, reason, pass_name, hint))

    def unbatched_loops(self) -> list[Finding]:
        return [finding for finding in self.declined if finding.pass_name in ("capture", "reroll")]

    def raise_if_unbatched(self, strict: bool) -> None:
        if strict and (loops := [*map(str, self.unbatched_loops())]):
            raise UnbatchedLoopError("\n".join(["the option strict is on, and row loops were left unbatched:", *loops]))


class Declined(Exception):
    """A rewrite cannot be shown to match eager. The code stays as written, and the report says why."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint
        self.where: Location | None = None
        """The line that is the cause, if that is known."""


class UnbatchedLoopError(RuntimeError):
    """A row loop was left as written under `options={"strict": True}`, or in an export."""


class VerificationError(RuntimeError):
    """Under `options={"verify": True}`, compiled code differed from the original."""

    def __init__(self, message: str, pass_name: str = "", script: Path | None = None) -> None:
        super().__init__(message)
        self.pass_name, self.script = pass_name, script


@functools.cache
def warn_once(message: str) -> None:
    log.info("%s", message)
    warnings.warn(f"jagfuse: {message}", RuntimeWarning, stacklevel=2)
