"""Times each workload away from its usual input: few rows, other widths, lengths, ids and dtypes, and many rows.

python benchmarks/sweep.py [--only TEXT] [--seconds N]

With few rows, the limit is the speed of eager. Elsewhere it is a share of the speed of the fastest rival.
"""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import contest
import torch
from models import MODELS
from workloads import USUAL, WORKLOADS, Data

FEW_ROWS, WIDTHS = (8, 32, 128, 512), (3, 16, 50, 64, 384)
HEAD_WIDTHS = (16, 50, 64, 128)
LEAST_SPEED, LEAST_WITH_PRODUCTS = 0.8, 0.9
BOUND_BY_OVERHEAD = ("tables_300", "rebatch")
"""These have no limit against their peers, which are handed their inputs already packed."""
WITH_TABLES = ("attention_pool", "tables_26", "tables_300")


class Point(NamedTuple):
    workload: str
    change: str
    batch: int
    data: Data = USUAL
    against_eager: bool = False

    def __str__(self) -> str:
        return f"{self.workload}, {self.change}"


def points(workload: str) -> Iterator[Point]:
    batch = contest.usual_batch(workload)
    yield from (Point(workload, f"{rows} rows", rows, against_eager=True) for rows in FEW_ROWS if rows <= batch)
    if workload != "rebatch":  # it moves only ids
        yield from (Point(workload, f"width {width}", batch, Data(width=width)) for width in WIDTHS)
        yield Point(workload, "bfloat16", batch, Data(dtype=torch.bfloat16))
    if workload != "mask_loop":  # its rows are dense
        for spread in ("uniform", "long-tailed", "one row holds half"):
            yield Point(workload, f"lengths: {spread}", batch, Data(spread=spread))
    if workload in WITH_TABLES:
        yield Point(workload, "Zipf ids", batch, Data(zipf=True))
    yield Point(workload, "10x the batch", 10 * batch)


def points_with_products(workload: str) -> Iterator[Point]:
    batch = contest.usual_batch(workload)
    if workload not in ("pairwise_loss", "large_experts"):
        yield from (Point(workload, f"width {width}", batch, Data(width=width)) for width in HEAD_WIDTHS)
    yield Point(workload, "bfloat16", batch, Data(dtype=torch.bfloat16))
    if workload not in ("experts", "large_experts", "group_by"):  # their rows come of labels
        for spread in ("all short", "long-tailed", "one very long"):
            yield Point(workload, f"lengths: {spread}", batch, Data(spread=spread))


@torch.no_grad()
def measure(point: Point, seconds: float) -> str:
    contest.start_afresh()
    calls = contest.forward(contest.BUILDERS[point.workload](point.batch, data=point.data))
    if point.workload in BOUND_BY_OVERHEAD and calls.peers.pop(contest.STOCK, None) and not point.against_eager:
        calls.absent[contest.STOCK] = "not tried, since it compiles for minutes"
    result = contest.hold(dataclasses.replace(calls, peers={}) if point.against_eager else calls, seconds)
    rival = result.fastest_rival()
    speed, times = result.speed_over(rival), result.milliseconds
    least = LEAST_WITH_PRODUCTS if point.workload in MODELS else LEAST_SPEED
    limit = 1 if point.against_eager else None if point.workload in BOUND_BY_OVERHEAD else least
    verdict = "no limit" if limit is None else f"limit {limit:g}x, {'met' if speed >= limit else 'MISSED'}"
    line = f"{speed:6.2f}x  {verdict:18}  ms: jagfuse {times[contest.OURS]:.3f}, {rival} {times[rival]:.3f}"
    return line + "".join(f"\n    no time for {name}: {reason}" for name, reason in result.absent.items())


def main() -> int:
    """Exits with 1 if a point fails or differs from eager. A missed limit is only printed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="run the points whose name holds this text, such as 'width 3'")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each point's turns")
    options = parser.parse_args()
    every = itertools.chain(*map(points_with_products, MODELS), *map(points, WORKLOADS))
    chosen = [point for point in every if options.only in str(point)]
    if not chosen:
        parser.error(f"no point holds {options.only!r}; the workloads: {', '.join(contest.BUILDERS)}")
    print(contest.describe_machine())
    failed = False
    for point in chosen:
        try:
            line = measure(point, options.seconds)
        except Exception as error:
            line, failed = f"FAILED: {contest.summary(error)}", True
        print(f"{point!s:46}{line}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
