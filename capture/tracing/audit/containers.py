"""The dicts and lists that are items of rows. Each use makes one anew, so a change to it would be lost."""

from collections.abc import Iterable
from typing import Any

from torch._dynamo.variables import ConstDictVariable, ListVariable

from jagfuse.capture.tracing.sites import Site


class Containers:
    def __init__(self) -> None:
        self._made: list[tuple[Any, frozenset[Site], list[Any]]] = []

    def note(self, item: Any, sites: Iterable[Site]) -> None:
        self._made.append((item, frozenset(sites), _contents(item)))

    def changed(self) -> frozenset[Site] | None:
        """Where the rows came from, if one of their items has been changed."""
        return next((sites for item, sites, before in self._made if not _holds(item, before)), None)


def _contents(item: Any) -> list[Any]:
    if isinstance(item, ConstDictVariable):
        return [part for pair in item.items.items() for part in pair]
    return list(item.items) if isinstance(item, ListVariable) else [None] * item.additions


def _holds(item: Any, before: list[Any]) -> bool:
    return list(map(id, _contents(item))) == list(map(id, before))
