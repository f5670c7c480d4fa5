"""FX's own bookkeeping."""

from typing import Any

from torch import fx


def is_erased(node: fx.Node) -> bool:
    return node._erased


def retarget(node: fx.Node, op: str, target: Any) -> None:
    """Changes what `node` calls, and keeps `find_nodes` right."""
    index = node.graph._find_nodes_lookup_table
    index.remove(node)
    node.op, node.target = op, target
    index.insert(node)


def inherit_sources(part: fx.GraphModule, whole: fx.GraphModule, inputs: dict[fx.Node, fx.Node]) -> None:
    """Tells AOTAutograd where the inputs of a part came from. `inputs` has each placeholder's node in `whole`."""
    for placeholder, node in inputs.items():
        placeholder._dynamo_source = getattr(node, "_dynamo_source", None)
    if hasattr(whole, "_param_name_to_source"):
        part._param_name_to_source = whole._param_name_to_source
