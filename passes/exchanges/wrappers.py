"""Drops the intermediate values that Dynamo 2.11 adds to the results of an `autograd.Function` around an exchange.

    before:  forward returns (arrived, sent, waited, copy_)      # `copy_` is `arrived` again
    after:   forward returns (arrived,)

A tensor that is returned twice gets its gradient only in the second place, which backward ignores.
"""

from typing import Any

from torch import fx

from jagfuse.passes.exchanges.recognize import collective, is_wrapper


def drop_spare_results(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if is_wrapper(node) and not node.kwargs.get("non_differentiable_idx"):
            forward, backward = (getattr(module, str(body.target)) for body in node.all_input_nodes[:2])
            is_exchange = any(collective(inner, "all_to_all_single") for inner in forward.graph.nodes)
            if is_exchange and [user.args[1:] for user in node.users] == [(0,)]:
                _keep_first_result(node, forward, backward)


def _keep_first_result(call: fx.Node, forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    output: Any = forward.graph.output_node()
    results, saved = output.args[0]
    spare = backward.graph.find_nodes(op="placeholder")[1 : len(results)]
    if not spare or any(gradient.users for gradient in spare):
        return
    output.args = ((results[:1], saved),)
    for gradient in spare:
        backward.graph.erase_node(gradient)
    call.meta["example_value"] = call.meta["example_value"][:1]
    forward.recompile()
    backward.recompile()
