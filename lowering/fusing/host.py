"""Answers questions about host data on the host, so that they need not wait for the GPU.

    before:  lengths = upload(on_host);  require(lengths > 0);  n = total(lengths)
    after:   lengths = upload(on_host);  require(on_host > 0);  n = total(on_host)

The work behind a question is repeated on the CPU if it is made from uploads and constants alone.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from jagfuse.ir.compat.operators import operator_behind
from jagfuse.ir.editor import Editor
from jagfuse.ir.errors import BadLookup
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake
from jagfuse.ir.transfers import upload

_CPU = torch.device("cpu")


def is_catchable(node: fx.Node) -> bool:
    """Whether `node` is a check whose failure must reach Python, and so may not be a device assert."""
    return node.target is ops.require.default and node.args[1] != BadLookup.__name__


def ask_on_host(graph: fx.Graph) -> None:
    uploads = graph.find_nodes(op="call_function", target=operator_behind(upload))
    on_host = {node: node.all_input_nodes[0] for node in uploads}
    if not on_host:
        return
    known = set(on_host)

    def copy(node: fx.Node) -> fx.Node:
        if not _is_on_device(node):
            return node
        if node not in on_host:
            args, kwargs = map_aggregate(fx.map_arg((node.args, node.kwargs), copy), _without_device)
            with fake(node).fake_mode:
                on_host[node] = Editor(node).add("call_function", node.target, args, kwargs, fake(node).to(_CPU))
        return on_host[node]

    for node in list(graph.nodes):
        if not known.issuperset(each for each in node.all_input_nodes if _is_on_device(each)):
            continue
        if is_catchable(node) or node.target in (ops.total.default, torch.ops.aten._local_scalar_dense.default):
            node.args = fx.map_arg(node.args, copy)
        elif _is_on_device(node) and _is_repeatable(node):
            known.add(node)


def _is_on_device(node: fx.Node) -> bool:
    return isinstance(fake(node), Tensor) and not fake(node).is_cpu


def _is_repeatable(node: fx.Node) -> bool:
    """Integers and flags come out the same on both devices."""
    is_operator = getattr(node.target, "namespace", None) in ("aten", "prims", "jagfuse")
    is_exact = not (fake(node).is_floating_point() or fake(node).is_complex())
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_operator and is_exact and not (is_random or node.is_impure() or node.meta.get("unbacked_bindings"))


def _without_device(argument: Any) -> Any:
    return _CPU if isinstance(argument, torch.device) else argument
