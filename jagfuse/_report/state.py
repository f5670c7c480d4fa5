"""Undoes what a call changes in the objects that it can reach, so that explaining leaves no trace."""

import contextlib
import functools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from jagfuse.ir.compat.tensors import set_version, version_of

# The objects of these packages are machinery, except for those with a `state_dict`.
_NOT_STATE = {"torch", "jagfuse", "logging", "threading", "builtins", "_pytest"}


@contextlib.contextmanager
def restored(*roots: Any) -> Iterator[None]:
    """Covers tensors, arrays, attributes, lists, dicts, sets, closures and named globals, and the random generators."""
    undo: list[Callable[[], Any]] = []
    seen: dict[int, Any] = {}
    pending = [*roots, random._inst]
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            pending += _remember(value, undo)
    undo.append(functools.partial(numpy.random.set_state, numpy.random.get_state()))
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for step in undo:
            step()


def _remember(value: Any, undo: list[Callable[[], Any]]) -> Iterable[Any]:
    """Adds the steps that put `value` back, and gives the objects that it refers to."""
    if isinstance(value, Tensor):
        undo.append(_lazy_restorer(value) if torch.nn.parameter.is_lazy(value) else _tensor_restorer(value))
        return [] if torch.nn.parameter.is_lazy(value) or not value.is_leaf else [value.grad]
    if isinstance(value, torch.Generator):
        undo.append(functools.partial(value.set_state, value.get_state()))
    elif isinstance(value, numpy.random.Generator):
        undo.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
    elif isinstance(value, numpy.random.RandomState):
        undo.append(functools.partial(value.set_state, value.get_state()))
    elif isinstance(value, numpy.ndarray):
        # A mapped file may be larger than memory, and what is written to a file stays.
        if value.flags.writeable and not isinstance(value, numpy.memmap):
            undo.append(functools.partial(numpy.copyto, value, value.copy()))
    elif type(value) is random.Random:
        undo.append(functools.partial(value.setstate, value.getstate()))
    elif isinstance(value, dict | list | set | deque):
        items = list(value.items() if isinstance(value, dict) else value)
        undo.append(functools.partial(_refill, value, items))
        return items
    elif isinstance(value, tuple | frozenset):
        return value
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # it is empty
            undo.append(functools.partial(setattr, value, "cell_contents", value.cell_contents))
            return [value.cell_contents]
    elif isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    elif isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    elif isinstance(value, types.FunctionType):
        return _remember_function(value, undo)
    elif _is_users(type(value).__module__) or hasattr(type(value), "state_dict"):
        return [] if isinstance(value, type | types.ModuleType) else _remember_object(value, undo)
    return []


def _remember_object(value: Any, undo: list[Callable[[], Any]]) -> list[Any]:
    kind = type(value)
    if isinstance(value, LazyModuleMixin):  # Its first call gives it another class.
        undo.append(functools.partial(setattr, value, "__class__", kind))
    parts = [getattr(value, "__dict__", None), *(getattr(kind, name, None) for name in ("forward", "__call__"))]
    for base in kind.__mro__:
        members = vars(base).values() if "__slots__" in vars(base) else ()
        for slot in (member for member in members if isinstance(member, types.MemberDescriptorType)):
            with contextlib.suppress(AttributeError):  # it is empty
                parts.append(slot.__get__(value))
                undo.append(functools.partial(slot.__set__, value, parts[-1]))
        if issubclass(base, torch.nn.Module) and _is_users(base.__module__):
            parts += _remember_class(base, undo)
    return parts


def _remember_class(kind: type, undo: list[Callable[[], Any]]) -> list[Any]:
    """A model may keep counters and caches on its class."""
    data = {name: value for name, value in vars(kind).items() if not (name.startswith("__") or callable(value))}

    def restore() -> None:
        for name, value in data.items():
            if vars(kind).get(name) is not value:
                setattr(kind, name, value)

    undo.append(restore)
    return list(data.values())


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _NOT_STATE


def _remember_function(function: types.FunctionType, undo: list[Callable[[], Any]]) -> list[Any]:
    wrapped, namespace = getattr(function, "__wrapped__", None), function.__globals__
    if not _is_users(namespace.get("__name__")):
        return [wrapped]
    named = {name: namespace[name] for name in _names(function.__code__) if name in namespace}
    undo.append(functools.partial(namespace.update, named))
    return [wrapped, function.__closure__, function.__defaults__, *named.values()]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _refill(container: Any, items: list[Any]) -> None:
    """One that has not changed is left alone, since Dynamo's guards watch for writes."""
    is_dict = isinstance(container, dict)
    now, then = (
        ([*container, *container.values()], [*dict(items), *dict(items).values()]) if is_dict else (container, items)
    )
    if list(map(id, now)) != list(map(id, then)):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(
            dict(items) if is_dict else items
        )


def _lazy_restorer(tensor: Tensor) -> Callable[[], None]:
    kind, nothing = type(tensor), torch.empty(0, dtype=tensor.dtype, device=tensor.device)

    def restore() -> None:
        tensor.grad, tensor.data, tensor.__class__ = None, nothing, kind

    return restore


def _tensor_restorer(tensor: Tensor) -> Callable[[], None]:
    if tensor.is_meta:
        return lambda: None
    contents, gradient = tensor.detach().clone(), tensor.grad if tensor.is_leaf else None
    version = None if tensor.is_inference() else version_of(tensor)
    is_plain = type(contents) is Tensor and contents.layout == torch.strided and not contents.is_nested
    place = tensor.data if is_plain else None

    def restore() -> None:
        if place is not None and _place(tensor) != _place(place):  # It was reshaped, or given other data.
            tensor.data = place
        # Batch norm writes its statistics without raising their version.
        if (version is not None and version_of(tensor) != version) or (is_plain and not _same_values(tensor, contents)):
            with torch.inference_mode(version is None), torch.no_grad():
                tensor.copy_(contents)
            if version is not None:
                set_version(tensor, version)
        if tensor.is_leaf and tensor.grad is not gradient:
            tensor.grad = gradient

    return restore


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _same_values(left: Tensor, right: Tensor) -> bool:
    return torch.equal(left, right) or bool(((left == right) | ((left != left) & (right != right))).all())
