"""Spells FBGEMM's `jagged_to_padded_dense`, which torchrec's `to_padded_dense` calls, as a batched loop would."""

import contextlib
from collections.abc import Iterator

import torch
from torch import fx

from jagfuse.ir.calls import Call, call_of
from jagfuse.ir.compat.graphs import is_erased
from jagfuse.ir.editor import replace
from jagfuse.ir.jagged import PLAIN_DTYPES, ops
from jagfuse.ir.symbols import fake
from jagfuse.passes.batching.loops import PADDING, Padding
from jagfuse.passes.shared.emit import Emitter, faking
from jagfuse.passes.shared.nodes import is_plain


@contextlib.contextmanager
def padding_spelled_out(graph: fx.Graph) -> Iterator[None]:
    """In the block, each such call is copied into a filled tensor. Those that the block has left are put back."""
    calls = [call for node in graph.nodes if "fbgemm" in str(node.target) and _pads(call := call_of(node))]
    writes = {call.node: _spell_out(call) for call in calls}
    yield
    for node, write in writes.items():
        if not is_erased(write):
            grid = call_of(write)["self"]
            graph.erase_node(write)
            replace(grid, node)


def _pads(call: Call) -> bool:
    if str(call.family) != "fbgemm.jagged_to_padded_dense" or len(call["offsets"]) != 1:
        return False
    values, offsets = fake(call["values"]), fake(call["offsets"][0])
    is_usual = is_plain(values) and values.dtype in PLAIN_DTYPES and values.device == offsets.device
    return is_usual and isinstance(call["padding_value"], int | float)


def _spell_out(call: Call) -> fx.Node:
    node, emitter = call.node, Emitter(call.node.graph)
    users, like = list(node.users), fake(node)
    with faking(node.graph), emitter.before(node.next):
        emitter.editor.move(emitter.editor.place, like=node)
        offsets = emitter.tensor(call["offsets"][0]).long()
        lengths = offsets.diff().clamp(max=like.shape[1])
        total = ops.total(lengths)
        places = ops.broadcast(offsets[:-1], lengths, total) + ops.positions(lengths, total)
        items = ops.take(emitter.tensor(call["values"]), [places])
        grid = torch.ops.aten.full(like.shape, call["padding_value"], dtype=like.dtype, device=like.device)
        filled = emitter.node(grid)
        write = emitter.node(grid.copy_(emitter.tensor(node)))
    emitter.note_who_learns()
    write.meta[PADDING] = Padding(emitter.node(items), emitter.node(lengths), 0)
    emitter.sweep(keep=[filled, write, *map(emitter.node, (items, lengths))])
    for user in users:
        user.replace_input_with(node, filled)
    return write
