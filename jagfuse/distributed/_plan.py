"""A sharding plan: where each table lies, and what that costs each rank."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jagfuse.kernels.tables.shards import Spread

Kind = Literal["rows", "tables", "columns", "replicated"]


class Placement(NamedTuple):
    kind: Kind
    ranks: tuple[int, ...]
    """Those that hold some of the table, counted along the mesh's last dimension."""
    shape: tuple[int, int]

    @property
    def spread(self) -> Spread:
        return Spread({"rows": 0, "columns": 1}.get(self.kind), self.ranks)


class Load(NamedTuple):
    """What the tables cost one rank. All but `memory` are estimates for one training step."""

    memory: int
    """In bytes, without optimizer state."""
    lookups: int
    """The ids that it looks up, for all ranks."""
    sent: int
    """In bytes. Except for a replicated table, that includes what it sends to itself."""


@dataclass(frozen=True)
class ShardingPlan:
    """What `make_plan` gives, and `shard` takes. Printed, it is a table of the tables, and one of the ranks."""

    tables: Mapping[str, Placement]
    """By module name."""
    loads: Sequence[Load]
    """By rank."""

    def __str__(self) -> str:
        tables = [
            (name or "(the model)", f"{each.shape[0]:,} x {each.shape[1]}", each.kind, _listed(each.ranks))
            for name, each in self.tables.items()
        ]
        loads = [
            (_listed(ranks), in_units(load.memory), f"{load.lookups:,}", in_units(load.sent))
            for load, ranks in itertools.groupby(range(len(self.loads)), self.loads.__getitem__)
        ]
        headed = [("table", "shape", "kind", "ranks"), *tables], [("rank", "memory", "lookups", "sent"), *loads]
        return "\n\n".join(map(_aligned, headed))


def in_units(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


def _listed(ranks: Iterable[int]) -> str:
    """Such as `0-3, 7`."""
    runs = ([rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
