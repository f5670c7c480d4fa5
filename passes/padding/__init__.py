"""Does no work on padding, whether the graph makes it or is given it with a mask."""

from torch import fx

from jagfuse.ir.diagnostics import Journal
from jagfuse.passes.padding.made import leave_unmade
from jagfuse.passes.padding.made.libraries import padding_spelled_out
from jagfuse.passes.padding.masked import skip_dead_positions


def remove_padding(module: fx.GraphModule, journal: Journal, zeros: bool = False) -> None:
    """With `zeros`, the caller does not need the padded positions of the graph's results."""
    with padding_spelled_out(module.graph):
        leave_unmade(module, journal)  # First, since it knows what the padding holds and so needs no mask.
    skip_dead_positions(module, journal, zeros)
