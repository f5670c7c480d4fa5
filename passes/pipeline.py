"""The order of the passes."""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import fx

from jagfuse.ir.diagnostics import Journal
from jagfuse.ir.options import Options
from jagfuse.passes.batching import batch_loops
from jagfuse.passes.exchanges.merge import merge_exchanges
from jagfuse.passes.nested import broadcast_nested
from jagfuse.passes.padding import remove_padding
from jagfuse.passes.reroll import reroll
from jagfuse.passes.scalars import read_sizes_together
from jagfuse.passes.shared import regions
from jagfuse.passes.shared.stages import Census, stage_of
from jagfuse.passes.tables.group import group_lookups
from jagfuse.passes.unpad import read_padding_in_place

Pass = Callable[[fx.GraphModule, Journal], None]

PASSES: dict[str, Pass] = {
    "unpad": read_padding_in_place,
    "batch": batch_loops,
    "padding": remove_padding,
    "reroll": reroll,
    "scalars": read_sizes_together,
    "nested": broadcast_nested,
    "exchanges": merge_exchanges,
    "tables": group_lookups,  # Last: a lookup in a row loop is better fused with the rest of that loop.
}


def chosen_passes(options: Options) -> dict[str, Pass]:
    if unknown := [name for name in options.disable if name not in PASSES]:
        raise ValueError(f"the jagfuse option 'disable' names no pass {unknown[0]!r}; the passes: {', '.join(PASSES)}")
    passes = PASSES | ({"padding": functools.partial(remove_padding, zeros=True)} if options.padding == "zeros" else {})
    return {name: run for name, run in passes.items() if name not in options.disable}


def run_passes(module: fx.GraphModule, journal: Journal, options: Options | None = None) -> None:
    """Rewrites `module` in place. Its nodes must carry fake values, as Dynamo's and `torch.export`'s do."""
    stage, census = stage_of("captured", module), Census(module)
    journal.stages.append(stage)
    for name, run in chosen_passes(options or Options()).items():
        known = len(journal.rewrites)
        with regions.hidden(module.graph):
            run(module, journal)
        if census.is_out_of_date(module) or journal.rewrites[known:]:
            module.graph.lint()
            module.recompile()
            journal.rewrites[known:] = census.measured(journal.rewrites[known:], module)
            stage, census = stage_of(name, module), Census(module)
        journal.stages.append(replace(stage, name=name))
