"""Turns a fused program into loop nests. Every choice of loop, order, tile and buffer is made here."""

from dataclasses import dataclass, field

from jagfuse.lowering.loops import Nest
from jagfuse.lowering.program import Program
from jagfuse.lowering.scheduling import blocks, long_rows
from jagfuse.lowering.scheduling.block_tiles import PARTS, BlockTiles
from jagfuse.lowering.scheduling.checking import check
from jagfuse.lowering.scheduling.even_items import EvenItems, can_share_evenly
from jagfuse.lowering.scheduling.thread_tiles import ThreadTiles
from jagfuse.lowering.scheduling.threads import ThreadScheduler
from jagfuse.lowering.scheduling.tiling import Tiling

OTHER_BLOCK_ITEMS = (2, 64)


@dataclass(frozen=True)
class Way:
    """One way to run a program: a nest, and those that must be launched after it."""

    nest: Nest
    phases: list[Nest] = field(default_factory=list)
    workspace: int = 0
    """The int64 words that they share."""


def schedule(program: Program, target: str, reports: bool, tuned: bool = True) -> list[Way]:
    """The usual way first. If a GPU kernel is `tuned`, others follow, among which its launcher chooses by timing.

    On a GPU, a failure is written to a status word if the kernel `reports`, and is otherwise a device assert.
    """
    tiling = Tiling(program)
    if target == "cpp":
        ways = [Way((ThreadTiles(program, tiling) if tiling.is_needed else ThreadScheduler(program)).nest())]
    elif tiling.is_needed:
        ways = [Way(BlockTiles(program, tiling, reports, parts).nest()) for parts in PARTS[: None if tuned else 1]]
    else:
        depths = (blocks.BLOCK_ITEMS, *(OTHER_BLOCK_ITEMS if tuned else ()))
        ways = [Way(blocks.BlockScheduler(program, reports, items).nest()) for items in depths]
        if tuned and can_share_evenly(program):
            ways.append(Way(EvenItems(program, reports).nest()))
        if tuned and (split := long_rows.split(program, reports)):
            ways.append(Way(*split))
    for way in ways:
        for nest in (way.nest, *way.phases):
            check(nest)
    return ways
