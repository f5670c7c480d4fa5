"""The dicts, lists and objects that are items of rows. Each use makes one anew, so a change to it would be lost."""

from collections.abc import Iterable
from typing import Any

from torch._dynamo.variables import ConstDictVariable, ListVariable, UserDefinedObjectVariable

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.sites import Site
from jagfuse.ir.diagnostics import Declined


class Containers:
    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, frozenset[Site], list[Any]]] = {}
        self._attributes: dict[int, dict[str, Any]] = {}
        """Dynamo forgets those of an object that has died."""
        self._collected: dict[int, Any] = {}

    def note(self, item: Any, sites: Iterable[Site]) -> None:
        if isinstance(item, UserDefinedObjectVariable):
            self._attributes[id(item)] = values.attributes(item)
        self._made[id(item)] = item, frozenset(sites), self._contents(item)

    def note_collected(self, item: Any) -> None:
        """Two items of rows that were one container would be rebuilt as two."""
        if id(item) in self._collected:
            raise Declined("the loop collects one list, dict or object twice")
        self._collected[id(item)] = item

    def sites(self, item: Any) -> frozenset[Site] | None:
        """Where the rows came from, if `item` is one of their containers."""
        return self._made[id(item)][1] if id(item) in self._made else None

    def changed(self) -> frozenset[Site] | None:
        """Where the rows came from, if one of their items has been changed."""
        for item, sites, before in self._made.values():
            if list(map(id, self._contents(item))) != list(map(id, before)):
                return sites
        return None

    def _contents(self, item: Any) -> list[Any]:
        if isinstance(item, ConstDictVariable):
            return [part for pair in item.items.items() for part in pair]
        if isinstance(item, UserDefinedObjectVariable):
            return [*(values.attributes(item) or self._attributes[id(item)]).values()]
        return list(item.items) if isinstance(item, ListVariable) else [None] * item.additions
