"""Makes a sharding plan. It needs no ranks, and gives the same plan wherever it runs.

To split a table relieves its holders, but makes every rank send more. So the planner tries a series of falling limits
on what one table may cost one holder. Under each, a table takes its cheapest option, and the largest go first to the
ranks with the least load. The plan whose busiest rank has the least to do wins.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np
from torch import nn

from jagfuse.distributed._costs import Demand, Option, options_for
from jagfuse.distributed._plan import Kind, Load, Placement, ShardingPlan, in_units

Kinds = str | Mapping[str, str | None]

TABLE_TYPES = nn.Embedding, nn.EmbeddingBag
_KINDS = (*get_args(Kind), "auto")
_IDS_PER_BAG = 10.0
_LIMIT_FALLS_BY = 0.9
# A part may be this much larger than a rank's even share of the memory. A small one is never cut for memory's sake.
_UNEVEN_MEMORY, _SMALL_PART = 1.25, 1 << 28


def make_plan(
    model: nn.Module,
    ranks: int,
    kinds: Kinds = "auto",
    *,
    ids_per_bag: float | Mapping[str, float] = _IDS_PER_BAG,
    batch: int = 256,
    memory: float | None = None,
) -> ShardingPlan:
    """A plan for the bags and embeddings of `model`, which may be on the meta device, over `ranks` ranks.

    `kinds` is one kind for all tables, or a dict from module name to a kind, or to None to leave that module alone.
    The hints are the ids in a sample's bag, for all tables or by name; the samples in a rank's batch; and the bytes
    that a rank has for its tables.
    """
    tables = {name: module for name, module in model.named_modules() if isinstance(module, TABLE_TYPES)}
    kind_of = _by_name(kinds, tables, "auto", "the plan")
    ids_of = _by_name(ids_per_bag, tables, _IDS_PER_BAG, "ids_per_bag")
    for name, value in {"ranks": ranks, "batch": batch, "memory": 1 if memory is None else memory}.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, but is {value}")
    sharing = defaultdict(list)
    for name, kind in kind_of.items():
        if kind not in _KINDS and (kind is not None or not isinstance(kinds, Mapping)):
            raise ValueError(f"{kind!r} is no kind of sharding; the kinds are {', '.join(map(repr, _KINDS))}")
        if not 0 <= ids_of[name] < math.inf:
            raise ValueError(f"ids_per_bag must be finite and not negative, but is {ids_of[name]} for table {name!r}")
        if kind is not None:
            sharing[tables[name].weight].append(name)
    if not sharing:
        raise ValueError("the plan has no nn.EmbeddingBag or nn.Embedding to shard")

    demands = [_demand({name: tables[name] for name in names}, ids_of, batch) for names in sharing.values()]
    options = [
        sorted(options_for(each, _shared_kind(each.names, kind_of), ranks), key=lambda option: option.mean_work(ranks))
        for each in demands
    ]
    room = math.inf if memory is None else memory
    layouts = (_laid_out(choices, ranks, room) for choices in _choices(demands, options, ranks, room))
    best = min(layouts, key=lambda layout: (layout.excess, layout.busiest))
    if best.excess:
        raise ValueError(_misfit(demands, best, room))
    return _plan(demands, best, ranks)


def _by_name(given: object, tables: Mapping[str, nn.Module], default: object, what: str) -> dict:
    if not isinstance(given, Mapping):
        return dict.fromkeys(tables, given)
    if strays := [name for name in given if name not in tables]:
        known = ", ".join(map(repr, list(tables)[:5])) + ", ..." * (len(tables) > 5)
        raise ValueError(f"{what} names {strays[0]!r}, which is no table of the model; its tables are {known}")
    return {name: given.get(name, default) for name in tables}


def _shared_kind(names: Sequence[str], kind_of: Mapping[str, str]) -> str:
    chosen = {kind_of[name] for name in names} - {"auto"}
    if len(chosen) > 1:
        raise ValueError(f"the tables {list(names)} share one weight, but the plan has them as {sorted(chosen)}")
    return chosen.pop() if chosen else "auto"


def _demand(modules: Mapping[str, nn.Embedding | nn.EmbeddingBag], ids_of: Mapping[str, float], batch: int) -> Demand:
    weight = next(iter(modules.values())).weight
    bags = [name for name, module in modules.items() if isinstance(module, nn.EmbeddingBag)]
    if not weight.shape[1]:
        raise ValueError(f"table {next(iter(modules))!r} has no columns")
    embeddings = [name for name in modules if name not in bags]
    pooled, embedded = (batch * sum(ids_of[name] for name in names) for names in (bags, embeddings))
    rows, width = weight.shape
    return Demand(tuple(modules), rows, width, weight.element_size(), batch * len(bags), pooled, min(rows, embedded))


def _choices(
    demands: Sequence[Demand], options: Sequence[Sequence[Option]], ranks: int, room: float
) -> Iterator[list[list[Option]]]:
    """For each limit, each table's options from the most to the least wanted."""
    largest_part = min(room, max(_SMALL_PART, _UNEVEN_MEMORY * sum(each.memory for each in demands) / ranks))
    limit = max(own[0].work[0] for own in options)
    even_share, last = sum(own[0].work.sum() for own in options) / ranks, None
    while True:
        choices = [
            sorted(own, key=lambda each: (each.memory[0] > largest_part, max(each.work[0], limit))) for own in options
        ]
        if (firsts := [id(own[0]) for own in choices]) != last:
            yield choices
        if limit <= even_share:
            break
        limit, last = max(even_share, limit * _LIMIT_FALLS_BY), firsts
    if room < math.inf:  # The smallest parts pack best.
        yield [sorted(own, key=lambda each: each.memory[0]) for own in options]


class _Layout(NamedTuple):
    places: dict[int, tuple[Option, np.ndarray]]
    """For each table, in the order of placing: its option and holders."""
    memory: np.ndarray
    excess: float
    """The bytes that the fullest rank lacks."""
    busiest: float


def _laid_out(choices: Sequence[Sequence[Option]], ranks: int, room: float) -> _Layout:
    memory, work, asking, places = np.zeros(ranks), np.zeros(ranks), 0.0, {}
    all_memory, all_work = (max(1, sum(getattr(own[0], each).sum() for own in choices)) for each in ("memory", "work"))

    def urgency(table: int) -> tuple[bool, float]:
        first = choices[table][0]
        return len(first.work) == ranks, max(first.memory[0] / all_memory, first.work[0] / all_work)

    for table in sorted(range(len(choices)), key=urgency, reverse=True):
        load, tried = memory / all_memory + work / all_work, []
        for option in choices[table]:
            overflow = np.maximum(0, memory + option.memory[0] - room)
            holders = np.sort(np.lexsort((load, overflow))[: len(option.work)])
            tried.append((max(0, (memory[holders] + option.memory).max() - room), option, holders))
            if not tried[-1][0]:
                break
        _, option, holders = min(tried, key=lambda each: each[0])
        memory[holders] += option.memory
        work[holders] += option.work
        asking, places[table] = asking + option.asking, (option, holders)
    return _Layout(places, memory, max(0, memory.max() - room), asking + work.max())


def _misfit(demands: Sequence[Demand], layout: _Layout, room: float) -> str:
    """Names the table that first takes the fullest rank past its memory."""
    rank, held = int(layout.memory.argmax()), 0
    for table, (option, holders) in layout.places.items():  # noqa: B007
        if (held := held + option.memory[holders == rank].sum()) > room:
            break
    culprit, excess = demands[table], math.ceil(layout.excess)
    return (
        f"table {culprit.names[0]!r} ({in_units(culprit.memory)}, as {option.kind!r}) does not fit: rank {rank} would "
        f"hold {in_units(layout.memory[rank])} of tables, which is {in_units(excess)} ({excess:,} bytes) more than its "
        f"{in_units(room)}"
    )


def _plan(demands: Sequence[Demand], layout: _Layout, ranks: int) -> ShardingPlan:
    tables, lookups, sent = dict[str, Placement](), np.zeros(ranks), np.zeros(ranks)
    sent += ranks * (16 + 4 * len(demands))  # Every rank gets a header, and hears which tables the loss used.
    for table, demand in enumerate(demands):
        option, holders = layout.places[table]
        tables |= dict.fromkeys(
            demand.names, Placement(option.kind, tuple(holders.tolist()), (demand.rows, demand.width))
        )
        lookups[holders] += option.lookups
        sent[holders] += option.answering
        sent += option.asking
    loads = np.stack([layout.memory, lookups, sent], 1).round().astype(np.int64).tolist()
    return ShardingPlan(tables, tuple(map(Load._make, loads)))
