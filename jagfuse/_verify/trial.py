"""Runs a function on copies of its arguments, and lists all that a caller could see of the call."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jagfuse._verify.draws import PinnedDraws
from jagfuse.ir.compat.autograd import allows_saved_tensor_hooks
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.compat.trees import keystr, tree_flatten_with_path, tree_leaves, tree_map_only
from jagfuse.ir.symbols import memory

Facts = dict[str, Any]
"""Each under a phrase that names it in a message."""
Nudge = Callable[[Tensor], Tensor]

UNSET = "whether memory was left unset"
_APPROXIMATED = ("exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "softmax", "log_softmax", "logsumexp")


class Copies:
    """Stand-ins for tensors, with their strides, that share memory as they do. Gradients stop at `leaves`."""

    def __init__(self, tensors: dict[str, Tensor], writable: Collection[str], nudge: Nudge | None) -> None:
        self.leaves: dict[str, Tensor] = {}
        self._nudge, self._copies, self._bases = nudge, dict[int, Tensor](), dict[Any, Tensor]()
        distinct = {id(tensor): (name, tensor) for name, tensor in reversed(tensors.items())}
        sharers = Counter(memory(tensor) for _, tensor in distinct.values())
        written = {memory(tensors[name]) for name in writable}
        for name, tensor in reversed(distinct.values()):
            is_written = memory(tensor) in written
            is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and memory(tensor) is not None
            has_gaps = is_plain and torch.empty_like(tensor, device="meta").stride() != tensor.stride()
            if is_plain and (is_written or nudge) and (has_gaps or sharers[memory(tensor)] > 1):
                self._copies[id(tensor)] = self._view(name, tensor)
            else:
                leaf = self._leaf(name, tensor)
                self._copies[id(tensor)] = leaf.clone() if is_written else leaf

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self._copies.get(id(tensor), tensor)

    def _leaf(self, name: str, tensor: Tensor, requires_grad: bool = False) -> Tensor:
        leaf = tensor.detach()
        if self._nudge and _can_nudge(leaf):
            leaf = self._nudge(leaf)
        if (requires_grad or tensor.requires_grad) and torch.is_grad_enabled():
            self.leaves[name] = leaf.requires_grad_()
        return leaf

    def _view(self, name: str, tensor: Tensor) -> Tensor:
        if (key := (memory(tensor), tensor.dtype)) not in self._bases:
            whole = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
            self._bases[key] = self._leaf(f"the memory of {name}", whole, tensor.requires_grad).clone()
        view = self._bases[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view if tensor.requires_grad else view.detach()


class _MarkUnset(TorchFunctionMode):
    """Puts NaN in what `empty` gives, so that elements that nothing writes can be told from the rest."""

    was_used = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if "empty" in getattr(function, "__name__", "") and isinstance(result, Tensor) and result.is_floating_point():
            self.was_used = True
            result.detach().fill_(torch.nan)
        return result


class _Nudging(TorchFunctionMode):
    """Nudges what is no argument: weights, through stand-ins that pass gradients on, and approximated results."""

    def __init__(self, weights: Iterable[Tensor], nudge: Nudge) -> None:
        self._nudge = nudge
        self._moved = {
            id(weight): weight + (nudge(weight.detach()) - weight.detach()).nan_to_num(0, 0, 0)
            for weight in weights
            if _can_nudge(weight)
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda each: self._moved.get(id(each), each), (args, kwargs or {}))
        result = function(*args, **kwargs)
        if getattr(function, "__name__", "") in _APPROXIMATED and isinstance(result, Tensor) and _can_nudge(result):
            result.data.copy_(self._nudge(result.data))  # In place, since backward may have saved it.
        return result


def _can_nudge(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and memory(tensor) is not None


@contextlib.contextmanager
def _leaving_no_trace(tensors: Sequence[Tensor]) -> Iterator[None]:
    gpus = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
    with torch.random.fork_rng(sorted(gpus)), torch.set_grad_enabled(torch.is_grad_enabled()), _keeping_own_tensors():
        yield


def _keeping_own_tensors() -> contextlib.AbstractContextManager[None]:
    """Hooks around the call, such as checkpointing's, must not be handed what a trial saves for backward."""
    if not allows_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def observe(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    written: Collection[str] | None,
    *,
    is_eager: bool,
    weights: dict[str, Tensor] | None = None,
    changed: set[str] | None = None,
    nudge: Nudge | None = None,
    pins_draws: bool = False,
) -> Facts:
    """Calls `function(copied arguments)`. It may write those in `written`, or if that is None, all but parameters.

    `weights` are the tensors that the function finds for itself. It may add to them as it runs.
    With `changed`, gradients come back only through the arguments in it, since one sent through an untouched
    argument would drown a small one. Compiled code runs first, and adds those that it writes.
    """
    weights = {} if weights is None else weights
    inputs = {name: value for name, value in _named(arguments, "") if isinstance(value, Tensor)}
    if written is None:
        written = inputs = {name: each for name, each in inputs.items() if not isinstance(each, torch.nn.Parameter)}
    copies, marks = Copies(inputs, written, nudge), _MarkUnset()
    arguments = tree_map_only(Tensor, copies.__getitem__, arguments)
    after = {name: copies[inputs[name]] for name in written}
    versions = {name: version_of(each) for name, each in after.items() if not each.is_inference()}
    with (
        _leaving_no_trace(list(inputs.values())),
        _Nudging(weights.values(), nudge) if nudge else contextlib.nullcontext(),
        PinnedDraws() if pins_draws else contextlib.nullcontext(),
        marks if is_eager else contextlib.nullcontext(),
    ):
        result = function(arguments)
    if changed is not None:
        if not is_eager:
            changed.update(name for name, version in versions.items() if version_of(after[name]) != version)
        after = {name: each if name in changed else each.detach() for name, each in after.items()}
    results = dict(_named({"result": result}, "", into_objects=True))
    facts: Facts = {"the parts of the result": list(results)}
    facts |= results | {f"{name} after the call": each for name, each in after.items()}
    learners = {name: weight for name, weight in weights.items() if weight.requires_grad and torch.is_grad_enabled()}
    facts |= _gradients(facts, copies.leaves | learners, nudge)
    for name, value in results.items():
        if isinstance(value, Tensor) and memory(value) is not None and value.numel():
            shared = [source for source, tensor in inputs.items() if memory(copies[tensor]) == memory(value)]
            facts[f"the arguments that share memory with {name}"] = shared
    return tree_map_only(Tensor, _dense, facts) | {UNSET: marks.was_used}


def _named(tree: dict[str, Any], prefix: str, into_objects: bool = False) -> Iterator[tuple[str, Any]]:
    for (first, *rest), value in tree_flatten_with_path(tree)[0]:
        name = prefix + first.key + keystr(tuple(rest))  # type: ignore[attr-defined]
        if isinstance(value, Tensor | bool | int | float | str | None):
            yield name, value
        elif into_objects and not isinstance(value, torch.nn.Module):
            fields = getattr(value, "__dict__", {})
            yield from _named({key: each for key, each in fields.items() if tree_leaves(each)}, f"{name}.")


def _gradients(facts: Facts, leaves: dict[str, Tensor], nudge: Nudge | None) -> Facts:
    outputs, seeds = [], []
    for place, value in enumerate(facts.values()):
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            outputs.append(value := value.values() if value.is_nested else value)
            seed = torch.randn(value.shape, generator=torch.Generator().manual_seed(place)).to(value)
            seeds.append(nudge(seed) if nudge and _can_nudge(seed) else seed)
    if not leaves:
        return {}
    found = torch.autograd.grad(outputs, [*leaves.values()], seeds, allow_unused=True) if outputs else None
    return {
        f"the gradient of {name}": torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), found or [None] * len(leaves), strict=True)
    }


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.values() if tensor.is_nested else tensor.to_dense()
