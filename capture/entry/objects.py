"""The classes whose instances can be items of rows: named tuples, and objects that are only their attributes."""

from collections.abc import Sequence
from typing import Any

import torch


def is_named_tuple(cls: type) -> bool:
    """A subclass may build its instances in another way."""
    return cls.__bases__ == (tuple,) and (hasattr(cls, "_fields") or cls.__module__ == "torch.return_types")


def is_plain_class(cls: type) -> bool:
    has_hidden_state = cls.__new__ is not object.__new__ or hasattr(cls, "__del__")
    return not (has_hidden_state or cls is object or issubclass(cls, torch.nn.Module))


def build(cls: Any, names: Sequence[Any], fields: Sequence[Any]) -> Any:
    """An instance with these attributes. Its `__init__` has run already, for the instance that it stands for."""
    if issubclass(cls, tuple):
        return cls(*fields) if hasattr(cls, "_fields") else cls(fields)
    instance = object.__new__(cls)
    for name, value in zip(names, fields, strict=True):
        object.__setattr__(instance, name, value)
    return instance


class _Holder:
    pass


def holder(name: str, value: Any) -> Any:
    """An object whose attribute `name` is `value`."""
    return build(_Holder, [name], [value])
