"""Turns a fused program into loop nests. Every choice of loop, order, tile and buffer is made here."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from jagfuse.lowering.loops import Nest
from jagfuse.lowering.program import Program
from jagfuse.lowering.scheduling import block_tiles, blocks, long_rows
from jagfuse.lowering.scheduling.block_tiles import BlockTiles
from jagfuse.lowering.scheduling.blocks import BlockScheduler
from jagfuse.lowering.scheduling.checking import check
from jagfuse.lowering.scheduling.thread_tiles import ThreadTiles
from jagfuse.lowering.scheduling.threads import ThreadScheduler
from jagfuse.lowering.scheduling.tiling import Tiling

# How many programs share a row: of a kernel with pairs or products, and of any kernel when some rows are long.
TILED_PARTS, LONG_ROW_PARTS = 2, 64
# Three programs of four warps then fit on a multiprocessor, and not two.
FEWER_REGISTERS = 168


@dataclass(frozen=True)
class Way:
    """One way to run a program: a nest, and those that must be launched after it."""

    nest: Nest
    phases: list[Nest] = field(default_factory=list)
    workspace: int = 0
    """The int64 words that they share."""
    least_parts: int = 0
    """On a GPU: how many programs at least take turns at the items of the same rows, or 0 if they cannot."""
    registers: int = 255
    """The most that a thread may have."""


def schedule(program: Program, target: str, reports: bool, tuned: bool = True) -> list[Way]:
    """The usual way first. If a GPU kernel is `tuned`, others follow, among which its launcher chooses by timing.

    On a GPU, a failure is written to a status word if the kernel `reports`, and is otherwise a device assert.
    """
    tiling = Tiling(program)
    if target == "cpp":
        ways = [Way((ThreadTiles(program, tiling) if tiling.is_needed else ThreadScheduler(program)).nest())]
    else:
        ways = list(itertools.islice(_ways_on_a_gpu(program, tiling, reports), None if tuned else 1))
    for way in ways:
        for nest in (way.nest, *way.phases):
            check(nest)
    return ways


def _ways_on_a_gpu(program: Program, tiling: Tiling, reports: bool) -> Iterator[Way]:
    blockings: Sequence[blocks.Blocking]
    if tiling.is_needed:
        blockings = block_tiles.WITH_PRODUCTS if block_tiles.dots_of(tiling) else block_tiles.WITHOUT_PRODUCTS
        blockings = block_tiles.WITH_STEPS if program.steps else blockings
        ways = (_way(BlockTiles(program, tiling, reports, each), TILED_PARTS) for each in blockings)
    else:
        blockings = blocks.BLOCKINGS if tiling.blocked else [blocks.WITHOUT_ITEMS]
        blockings = blocks.WITH_STEPS if program.steps else blockings
        ways = (_way(BlockScheduler(program, reports, each), 1) for each in blockings)
    yield (usual := next(ways))
    yield from ways
    if tiling.products:
        yield replace(usual, registers=FEWER_REGISTERS)
    if not tiling.is_needed and (split := long_rows.split(program, reports)):
        yield Way(*split)
    elif usual.least_parts:
        yield replace(usual, least_parts=LONG_ROW_PARTS)


def _way(scheduler: BlockScheduler, parts: int) -> Way:
    return Way(scheduler.nest(), least_parts=parts if scheduler.shares_rows else 0)
