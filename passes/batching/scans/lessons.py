"""What one attempt to batch a body teaches the next."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import fx

from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.replay import tensors_in
from jagfuse.passes.batching.carries import Dataflow
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.widening import can_widen

CONFLICT = "rows of the loop read or write a part of a tensor that other rows write"
CONFLICT_HINT = "write into a new tensor, at a place that depends on the row"

Memory = int | None


class Again(Exception):
    """The lessons have changed."""


@dataclass
class Lessons:
    widened: dict[fx.Node, Any] = field(default_factory=dict)
    """With more of these, the tape is recorded anew."""
    spans: dict[tuple[Memory, Step], Step] = field(default_factory=dict)
    """For a tensor, and a loop whose steps read what earlier ones wrote there: the outermost such loop."""
    guesses: set[Memory] = field(default_factory=set)
    """The tensors among those whose places may never meet. A check at run time could take the place of their scan."""
    may_guess: bool = True

    def widen(self, start: Step, end: Any) -> NoReturn:
        """The variable of the `carried` marker `start` has another type or shape at the `end` of a step."""
        is_dense = not any(row_loop.is_data_dependent(each.numel()) for each in tensors_in(end))
        if start.node is None or start.node in self.widened or not (is_dense and can_widen(start.result, end)):
            reason = f"`{start.args[2]}` changes its type or shape from one step to the next"
            raise Declined(reason, "start it with those that it will have")
        self.widened[start.node] = end
        self.spans.clear()
        self.guesses.clear()
        raise Again

    def carry(self, dataflow: Dataflow, memory: Memory, loop: Step, is_a_guess: bool = False) -> NoReturn:
        """The steps of `loop` are to pass the places of a tensor on to each other."""
        inner = [key for key in self.spans if key[0] == memory and loop in dataflow.enclosing[key[1]]]
        if (spans := dict.fromkeys(inner or [(memory, loop)], loop)).items() <= self.spans.items():
            raise Declined(CONFLICT, CONFLICT_HINT)
        self.spans |= spans
        self.guesses |= {memory} if is_a_guess else set()
        raise Again

    def stop_guessing(self) -> bool:
        """Whether there is anything to try after a refusal."""
        had_guesses, self.may_guess = bool(self.guesses), False
        self.spans = {key: outer for key, outer in self.spans.items() if key[0] not in self.guesses}
        self.guesses = set()
        return had_guesses
