"""Which frames can be verified whole, and how their arguments are made ready for a trial."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from jagfuse.capture.client import Verifier
from jagfuse.capture.entry.lists import HIDDEN
from jagfuse.capture.tracing.packing import Packing


def is_repeatable(output: Any, packing: Packing) -> bool:
    """Whether the traced frame ran to its end and changed no Python object, so that it can run more than once."""
    effects, existing = output.side_effects, (AttributeMutationExisting, ValueMutationExisting)
    changes = any(isinstance(each.mutation_type, existing) for each in effects._get_modified_vars())
    # A list inside an object of the user's is not among what a trial copies.
    steps = [getter for each in packing.lists.values() for getter in each.path[1]]
    is_copied = all(isinstance(getter, operator.itemgetter) for getter in steps)
    is_whole = not output.compile_subgraph_reason.graph_break
    return is_whole and is_copied and not (changes or effects.tensor_hooks or output.random_calls)


def checker(verifier: Verifier, packing: Packing) -> Callable[..., None]:
    """A trial has copies of the lists, so it packs them again."""

    def check(original: Any, compiled: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not verifier.checks_frames:
            return None
        if HIDDEN not in kwargs:
            return verifier.check_frame(original, compiled, args, kwargs)
        signature = inspect.signature(original)
        visible = signature.replace(parameters=[each for each in signature.parameters.values() if each.name != HIDDEN])
        original.__kwdefaults__, original.__signature__ = {HIDDEN: None}, visible

        def repacked(*args: Any, **kwargs: Any) -> Any:
            return compiled(*args, **kwargs, **{HIDDEN: packing.pack(visible.bind(*args, **kwargs).arguments)})

        verifier.check_frame(original, repacked, args, {name: kwargs[name] for name in kwargs.keys() - {HIDDEN}})

    return check
