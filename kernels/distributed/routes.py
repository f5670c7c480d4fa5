"""Who asks whom for what in a group of sharded lookups. None of it depends on the batch.

A request is one bag feature, or all the embeddings of one table, whose distinct ids are asked for together.
Its ids are sorted into a parcel for each block of rows. A leg takes a parcel to a rank, which answers with its columns:
a table sharded by rows has one leg for each parcel, and one sharded by columns has several for its only parcel.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jagfuse.ir.tables import Feature, Plan
from jagfuse.kernels.tables.bucket import Blocks
from jagfuse.kernels.tables.shards import Spread, block_size


class Request(NamedTuple):
    feature: Feature
    members: tuple[int, ...]
    """The features of the plan that it answers."""
    shape: tuple[int, ...]
    spread: Spread
    blocks: Blocks
    first_parcel: int

    @property
    def pools(self) -> bool:
        return not self.feature.reads_padding

    @property
    def is_weighted(self) -> bool:
        return self.feature.weighting == "scale"

    @property
    def is_contested(self) -> bool:
        """Whether several ranks offer a maximum for one element. Each id then travels with its place in its bag."""
        return self.feature.mode == "max" and self.blocks.number > 1

    @property
    def shares_rows(self) -> bool:
        """Whether a row may win a maximum in another rank's columns alone, and so be touched with no gradient here."""
        return self.feature.mode == "max" and self.spread.splits_columns

    @property
    def returns_winners(self) -> bool:
        return self.is_contested or self.shares_rows

    def leg_to(self, number: int, place: int) -> "Leg":
        rows, columns = self.spread.part(self.shape, place)
        parcel = self.first_parcel + (place if self.spread.axis == 0 else 0)
        return Leg(number, self.spread.holders[place], parcel, rows, columns, columns.stop - columns.start)


class Leg(NamedTuple):
    request: int
    rank: int
    parcel: int
    rows: slice
    columns: slice
    width: int


class Routes:
    """The legs that leave `rank`, and those that arrive there."""

    def __init__(
        self, plan: Plan, shapes: Sequence[tuple[int, ...]], spreads: Sequence[Spread], rank: int, ranks: int
    ) -> None:
        self.requests = _requests(plan, shapes, spreads)
        self.outgoing: list[list[Leg]] = [[] for _ in range(ranks)]
        self.incoming: list[list[Leg]] = [[] for _ in range(ranks)]
        for number, request in enumerate(self.requests):
            spread = request.spread
            asked = range(request.blocks.number if spread.axis == 0 else len(spread.holders))
            for place in [rank] if spread.is_replicated else asked:
                leg = request.leg_to(number, place)
                self.outgoing[leg.rank].append(leg)
                if leg.rank == rank:
                    for sender in [rank] if spread.is_replicated else range(ranks):
                        self.incoming[sender].append(leg)

    def by_request(self) -> list[list[Leg]]:
        """The outgoing legs of each request, in the order of its table's blocks."""
        found: list[list[Leg]] = [[] for _ in self.requests]
        for legs in self.outgoing:
            for leg in legs:
                found[leg.request].append(leg)
        return found


def _requests(plan: Plan, shapes: Sequence[tuple[int, ...]], spreads: Sequence[Spread]) -> list[Request]:
    """Those that pool come first."""
    bags, embeddings = [], defaultdict(list)
    for k, feature in enumerate(plan.features):
        if feature.reads_padding:
            embeddings[feature].append(k)
        else:
            bags.append((feature, [k]))
    requests, parcels = [], 0
    for feature, members in (*bags, *embeddings.items()):
        shape, spread = shapes[feature.table], spreads[feature.table]
        rows = max(1, shape[0])
        block = block_size(rows, len(spread.holders)) if spread.axis == 0 else rows
        blocks = Blocks(block, block_size(rows, block))
        requests.append(Request(feature, tuple(members), shape, spread, blocks, parcels))
        parcels += blocks.number
    return requests
