"""What the compiler did and what it left, as data that tests and reports both read."""

import functools
import logging
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import fx

log = logging.getLogger("jagfuse")

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+)')
_TORCH = str(Path(torch.__file__).parent) + "/"


def is_inside_torch(file: str) -> bool:
    return file.startswith(_TORCH)


class Location(NamedTuple):
    file: str = "<unknown>"
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @classmethod
    def of(cls, node: fx.Node) -> "Location":
        """The innermost line outside torch itself that produced `node`."""
        frames = [cls(m["file"], int(m["line"])) for m in _FRAME.finditer(node.stack_trace or "")]
        own = [frame for frame in frames if not is_inside_torch(frame.file)]
        return (own or frames or [cls()])[-1]


@dataclass(frozen=True)
class Finding:
    """A piece of the user's code, with what it became or why it was left."""

    file: str
    line: int
    reason: str
    pass_name: str
    hint: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}" + (f" ({self.hint})" if self.hint else "")


@dataclass(frozen=True)
class Stage:
    """A graph, as Python source, after the named pass."""

    name: str
    code: str


@dataclass(frozen=True)
class Kernel:
    name: str
    target: str
    source: str = field(repr=False)
    signature: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """For Triton, each parameter's name and type, so that the kernel can be compiled without a launch."""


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

    def raise_if_unbatched(self, strict: bool) -> None:
        loops = [str(finding) for finding in self.declined if finding.pass_name in ("capture", "reroll")]
        if strict and loops:
            raise UnbatchedLoopError("\n".join(["the option strict is on, and row loops were left unbatched:", *loops]))

    def snapshot(self, name: str, module: fx.GraphModule) -> None:
        graphs = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
        graphs += [node.meta["body"] for part in graphs for node in part.graph.nodes if "body" in node.meta]
        self.stages.append(Stage(name, "\n".join(part.graph.python_code("self").src.strip() + "\n" for part in graphs)))


class Declined(Exception):
    """A rewrite cannot be shown to match eager. The code stays as written, and the report says why."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint
        self.where: Location | None = None
        """The line that is the cause, if that is known."""


class UnbatchedLoopError(RuntimeError):
    """A row loop was left as written under `options={"strict": True}`."""


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"jagfuse: {message}", RuntimeWarning, stacklevel=2)
