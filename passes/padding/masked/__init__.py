"""Computes only those positions of a padded batch that can reach a result.

    before:  h = layers(x, mask);  out = (h * mask[..., None]).sum(1)
    after:   tokens = <where mask holds>;  h = layers(x[tokens]);  out = reduce(h, lengths, "sum")

Work on each position runs on the live ones, as a batch of one row. Attention runs on each row's own, as tiles. Which
are live is read from the masks at run time, so they may have holes, and a row may be empty.
"""

from torch import Tensor, fx

from jagfuse.ir.diagnostics import Declined, Journal, Location
from jagfuse.ir.effects import name_of, why_not_divisible
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import fake
from jagfuse.passes.batching.loops import declining
from jagfuse.passes.padding.masked.liveness import Liveness, Plan
from jagfuse.passes.padding.masked.mirror import Mirror
from jagfuse.passes.padding.masked.swap import swap_in
from jagfuse.passes.padding.masked.values import Value, returned
from jagfuse.passes.padding.masked.wiring import weights_in
from jagfuse.passes.shared.forms import reads_by_address


def skip_dead_positions(module: fx.GraphModule, journal: Journal, zeros: bool) -> None:
    graph = module.graph
    if not _may_have_a_mask(graph) or why_not_divisible(graph.nodes) or any(map(reads_by_address, graph.nodes)):
        return
    mirror = Mirror(graph)
    try:
        plan = Liveness(mirror.values, zeros).plan
    except Declined:
        return
    for culprit in dict.fromkeys(plan.culprits.values()):
        journal.left("padding", *_why_needed(culprit))
    if plan.pays:
        where, summary = _summary(plan)
        try:
            with declining():
                swap_in(graph, mirror, plan)
        except Declined as declined:
            journal.left("padding", where, f"the padding is computed, since {declined.reason}", declined.hint)
        else:
            journal.rewrote("padding", where, summary)


def _may_have_a_mask(graph: fx.Graph) -> bool:
    """Quick to answer. A mask has rows and places, and needs no gradient. It hides something with lanes."""
    tensors: list[Tensor] = tensors_in([*map(fake, graph.nodes)])
    has_a_mask = any(each.dim() > 1 and not each.requires_grad for each in tensors)
    return has_a_mask and any(each.dim() > 2 and each.is_floating_point() for each in tensors)


def _summary(plan: Plan) -> tuple[Location, str]:
    counts = {"product": sum(map(bool, map(weights_in, plan.packed))), "attention": len(plan.attentions)}
    names = [f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]
    work = f"{' and '.join(names)} {'skips' if sum(counts.values()) == 1 else 'skip'} the padding"
    return Location.of(_node_of(next(iter(plan.readers)))), f"only some positions are read, so {work}"


def _node_of(value: Value) -> fx.Node:
    """A result of the graph has no line of its own."""
    return (value["self"].holder or value["self"].node) if value.op is returned else value.node


def _why_needed(culprit: Value) -> tuple[Location, str, str]:
    if culprit.op is returned:
        cause = f"it can be seen in result {culprit['position']} of the graph, `{_node_of(culprit).name}`"
        hint = 'mask or pool that inside the compiled code, or pass options={"padding": "zeros"}'
    else:
        cause = f"`{name_of(culprit.node) or culprit.node.target}` needs every position"
        hint = "mask what it is given, if the padding is not meant to count"
    return Location.of(_node_of(culprit)), f"the padding is computed, since {cause}", hint
