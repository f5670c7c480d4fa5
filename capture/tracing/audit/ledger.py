"""The stand-ins that one trace has made."""

from dataclasses import dataclass, field

from torch import Tensor

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.audit.containers import Containers
from jagfuse.capture.tracing.audit.copies import Copies
from jagfuse.capture.tracing.audit.doubts import Doubts
from jagfuse.capture.tracing.audit.modes import Modes
from jagfuse.capture.tracing.audit.numpy_scalars import NumpyScalars
from jagfuse.capture.tracing.audit.reach import Reach


@dataclass
class Ledger:
    copies: Copies = field(default_factory=Copies)
    containers: Containers = field(default_factory=Containers)
    doubts: Doubts = field(default_factory=Doubts)
    modes: Modes = field(default_factory=Modes)
    numpy_scalars: NumpyScalars = field(default_factory=NumpyScalars)
    reach: Reach = field(default_factory=Reach)

    def note_alias(self, result: values.Value, *sources: values.Value) -> None:
        """In eager, `result` is one of `sources`, or a list of them."""
        tensors = [each for each in map(values.example, sources) if isinstance(each, Tensor)]
        if isinstance(tensor := values.example(result), Tensor) and tensors:
            self.copies.note_alias(tensor, tensors)
            self.modes.note_move(tensor, tensors)


def ledger() -> Ledger:
    """The ledger of the trace that is under way."""
    output = values.translator().output
    if not hasattr(output, "jagfuse_ledger"):
        output.jagfuse_ledger = Ledger()
    return output.jagfuse_ledger
