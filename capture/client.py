"""What capture needs from the layers above it."""

from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, Protocol

from torch import Tensor, fx

from jagfuse.ir.diagnostics import Journal
from jagfuse.ir.options import Options


class Verifier(Protocol):
    """Compares one compiled graph, and the frame around it, with the original."""

    @property
    def checks_frames(self) -> bool: ...

    def around(self, graph: Callable[..., Any]) -> Callable[..., Any]: ...

    def check_frame(
        self, original: Callable[..., Any], compiled: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> None: ...


@dataclass(frozen=True)
class Client:
    options: Options
    rewrite: Callable[[fx.GraphModule, Journal], None]
    """Runs the passes."""
    verifier_for: Callable[[fx.GraphModule, Journal], Verifier | None]
    """Is given each graph before the passes change it."""
    wants_sparse_gradient: Callable[[Tensor], bool]
    export_frame: Callable[[CodeType], None] | None = None
    """Is given the compiled code of a frame that must run with no code as written behind it."""

    @property
    def exports(self) -> bool:
        return self.export_frame is not None
