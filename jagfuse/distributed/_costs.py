"""The ways to spread one table, and what each would cost in a training step. It follows `kernels/distributed`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jagfuse.distributed._plan import Kind
from jagfuse.kernels.distributed.replicas import is_reduced_whole
from jagfuse.kernels.tables.shards import block_size

_CACHE_LINE = 64
# A step passes over a row about four times, in memory that is some 80 times as fast as the network.
_READ_BYTES_FOR_ONE_SENT = 20


class Demand(NamedTuple):
    """A table, and what one rank's batch asks of it."""

    names: tuple[str, ...]
    """Of the modules that have it as their weight."""
    rows: int
    width: int
    element_bytes: int
    bags: int
    pooled_ids: float
    embedded_ids: float

    @property
    def memory(self) -> int:
        return self.rows * self.width * self.element_bytes

    @property
    def ids(self) -> float:
        return self.pooled_ids + self.embedded_ids


class Option(NamedTuple):
    """One way to spread a table. The arrays have a value for each holder, and the largest first."""

    kind: Kind
    asking: float
    """The bytes that every rank sends."""
    memory: np.ndarray
    lookups: np.ndarray
    answering: np.ndarray
    """The bytes that a holder sends besides."""
    work: np.ndarray
    """What a holder sends and reads, as bytes sent."""

    def mean_work(self, ranks: int) -> float:
        return self.asking + self.work.sum() / ranks


def options_for(table: Demand, kind: str, ranks: int) -> Iterator[Option]:
    """Under "auto", a table may also be cut over only some of the ranks."""
    if kind in ("tables", "auto"):
        yield _by_columns(table, 1, ranks)._replace(kind="tables")
    if kind in ("replicated", "auto"):
        yield _replicated(table, ranks)
    if kind == "columns":
        yield _by_columns(table, block_size(table.width, block_size(table.width, ranks)), ranks)
    if kind == "rows":
        yield _by_rows(table, ranks, ranks)
    if kind == "auto":
        for count in sorted(_counts(table.width, ranks)):
            yield _by_columns(table, count, ranks)
        for count in sorted(_counts(table.rows, ranks)):
            yield _by_rows(table, count, ranks)


def _counts(size: int, ranks: int) -> set[int]:
    """Numbers of blocks that leave none empty: all the small ones, and then a few for each doubling."""
    tried = np.geomspace(1, ranks, 8 * ranks.bit_length()).round().astype(int).tolist()
    return {block_size(size, block_size(size, count)) for count in tried if size} - {1}


def _blocks(size: int, count: int) -> np.ndarray:
    return np.diff(np.minimum(size, block_size(size, count) * np.arange(count + 1)))


def _by_rows(table: Demand, count: int, ranks: int) -> Option:
    rows = _blocks(table.rows, count)
    shares, asked, row_bytes = rows / max(1, table.rows), np.count_nonzero(rows), table.width * _real_bytes(table)
    asking = _id_bytes(table, int(rows[0])) * (table.ids + asked * table.bags)
    asking += row_bytes * (asked * table.bags + table.embedded_ids)
    answering = ranks * row_bytes * (table.bags * (rows > 0) + table.embedded_ids * shares)
    return _option("rows", table, asking, rows, np.full(count, table.width), ranks * table.ids * shares, answering)


def _by_columns(table: Demand, count: int, ranks: int) -> Option:
    widths, column_bytes = _blocks(table.width, count), (table.bags + table.embedded_ids) * _real_bytes(table)
    asking = count * _id_bytes(table, table.rows) * (table.ids + table.bags) + table.width * column_bytes
    return _option(
        "columns", table, asking, table.rows, widths, np.full(count, ranks * table.ids), ranks * widths * column_bytes
    )


def _replicated(table: Demand, ranks: int) -> Option:
    row_bytes = table.width * _real_bytes(table)
    # An all-reduce sends its tensor about twice.
    is_whole = is_reduced_whole(table.rows, ranks)
    joining = 2 * table.rows * row_bytes if is_whole else ranks * min(table.rows, table.ids) * (row_bytes + 8)
    return _option(
        "replicated",
        table,
        joining,
        table.rows,
        np.full(ranks, table.width),
        np.full(ranks, table.ids),
        np.zeros(ranks),
    )


def _option(
    kind: Kind,
    table: Demand,
    asking: float,
    rows: np.ndarray | int,
    widths: np.ndarray,
    lookups: np.ndarray,
    answering: np.ndarray,
) -> Option:
    read = lookups * np.maximum(widths * table.element_bytes, _CACHE_LINE)
    memory = rows * widths * table.element_bytes
    return Option(kind, asking, memory, lookups, answering, answering + read / _READ_BYTES_FOR_ONE_SENT)


def _real_bytes(table: Demand) -> int:
    return max(4, table.element_bytes)


def _id_bytes(table: Demand, block_rows: int) -> int:
    return max(1, (max(block_rows - 1, round(table.ids)).bit_length() + 7) // 8)
