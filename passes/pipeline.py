"""The order of the passes."""

from collections.abc import Callable

from torch import fx

from jagfuse.ir.diagnostics import Journal
from jagfuse.passes.batching import batch_loops
from jagfuse.passes.exchanges.merge import merge_exchanges
from jagfuse.passes.nested import broadcast_nested
from jagfuse.passes.padding import remove_padding
from jagfuse.passes.reroll import reroll
from jagfuse.passes.tables.group import group_lookups
from jagfuse.passes.unpad import read_padding_in_place

Pass = Callable[[fx.GraphModule, Journal], None]

PASSES: dict[str, Pass] = {
    "unpad": read_padding_in_place,
    "batch": batch_loops,
    "padding": remove_padding,
    "reroll": reroll,
    "nested": broadcast_nested,
    "exchanges": merge_exchanges,
    "tables": group_lookups,  # Last: a lookup in a row loop is better fused with the rest of that loop.
}


def run_passes(module: fx.GraphModule, journal: Journal) -> None:
    """Rewrites `module` in place. Its nodes must carry fake values, as Dynamo's and `torch.export`'s do."""
    journal.snapshot("captured", module)
    for name, run in PASSES.items():
        before = len(journal.rewrites)
        run(module, journal)
        if len(journal.rewrites) > before:
            module.graph.lint()
            module.recompile()
        journal.snapshot(name, module)
