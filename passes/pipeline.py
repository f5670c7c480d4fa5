"""The order of the passes."""

from collections.abc import Callable

from torch import fx

from jagfuse.ir.diagnostics import Journal

Pass = Callable[[fx.GraphModule, Journal], None]

PASSES: dict[str, Pass] = {}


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
