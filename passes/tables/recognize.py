"""Reads a graph node as a table lookup, whichever of torch's spellings it has."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jagfuse.ir.calls import Call, Forms, call_of, match, part
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.exchange import Sharding, sharded_bag, sharded_feature
from jagfuse.ir.symbols import fake
from jagfuse.ir.tables import Feature, Mode, Table
from jagfuse.passes.shared.nodes import is_plain, written_name

aten = torch.ops.aten

_MODES: tuple[Mode, ...] = ("sum", "mean", "max")
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


@dataclass
class Lookup:
    node: fx.Node
    """Stands for the pooled result."""
    table: Table
    feature: Feature
    weight: fx.Node
    ids: fx.Node
    offsets: fx.Node | None = None
    factors: fx.Node | None = None
    sharding: Sharding | None = None
    pools: bool = True
    """False for an embedding, whose result has a row for each id, in the shape of the ids."""
    inverted: bool = False
    """The mask in `factors` is true for the ids that do not count."""
    replaces: list[fx.Node] = field(default_factory=list)
    """The nodes before `node` that it makes needless."""


def recognize(node: fx.Node) -> Lookup | None:
    """Raises `Declined` for a lookup that cannot join a group."""
    call = call_of(node)
    if call.family not in _READERS:
        return None
    if not match(node, _FORMS):
        raise Declined("the lookup has a setting that a grouped lookup does not have")
    return _READERS[call.family][0](call)


def _embedding(call: Call) -> Lookup:
    node, given = call.node, _settings(call)
    is_python = call.op is F.embedding  # Below that function, -1 is no row and not the last.
    padding = given["padding_idx"] if is_python or fake(given["padding_idx"]) >= 0 else None
    table = _table(given["weight"], given["sparse"])
    feature = Feature(0, padding=_padding(padding, given["weight"]), reads_padding=True)
    ids = given["input" if is_python else "indices"]
    return _checked(Lookup(node, table, feature, given["weight"], ids, pools=False))


def _bag(call: Call) -> Lookup:
    given = _settings(call)
    return _checked(_pooling(call.node, _table(given["weight"], given["sparse"]), given))


def _exported_bag(call: Call) -> Lookup:
    """The operator returns four tensors, of which `F.embedding_bag` keeps the first."""
    node, given = call.node, _settings(call)
    used = [user for user in node.users if user.users]
    if len(used) != 1 or call_of(used[0]).op is not part or call_of(used[0])["place"] != 0:
        raise Declined("more than the pooled result of embedding_bag is used")
    padding = given.get("padding_idx")
    if padding == -1 and call.family is not aten.embedding_bag:  # Below that operator, -1 is no row and not the last.
        padding = None
    given |= {"input": given["indices"], "mode": _MODES[given["mode"]], "padding_idx": padding}
    lookup = _checked(_pooling(used[0], _table(given["weight"], given["sparse"]), given))
    lookup.replaces = [node, *(user for user in node.users if not user.users)]
    return lookup


def _quantized_bag(call: Call) -> Lookup:
    node, given = call.node, dict(call.arguments)
    table = Table(written_name(given["weight"]), int(fake(given["width"])), torch.float32, given["bits"])
    return _checked(_pooling(node, table, given))


def _quantized_embedding(call: Call) -> Lookup:
    node, given = call.node, dict(call.arguments)
    table = Table(written_name(given["weight"]), int(fake(given["width"])), torch.float32, given["bits"])
    return _checked(Lookup(node, table, Feature(0, reads_padding=True), given["weight"], given["input"], pools=False))


def _torch_quantized_bag(bits: int) -> Callable[[Call], Lookup]:
    def read(call: Call) -> Lookup:
        node, given = call.node, dict(call.arguments)
        if given["pruned_weights"]:
            raise Declined("pruned quantized tables are not grouped")
        # These operators sum whatever `mode` says.
        given |= {"input": given["indices"], "mode": "sum", "padding_idx": None}
        table = Table(written_name(given["weight"]), int(fake(node).shape[1]), torch.float32, bits)
        return _checked(_pooling(node, table, given))

    return read


def _sharded_bag(call: Call) -> Lookup:
    node, given, weight = call.node, dict(call.arguments), fake(call["weight"])
    lookup = _pooling(node, Table(given["name"], int(weight.shape[1]), weight.dtype), given)
    pooling = given["mode"], given["include_last_offset"], lookup.feature.padding
    lookup.feature = sharded_feature(fake(lookup.ids), lookup.offsets, lookup.factors, *pooling)
    lookup.sharding = Sharding(given["group"], given["average_gradients"])
    return lookup


def _settings(call: Call) -> dict[str, Any]:
    given = dict(call.arguments)
    if given.get("max_norm") is not None:
        raise Declined("a lookup with max_norm writes to its table", "renormalise the rows after the optimizer's step")
    if given["scale_grad_by_freq"] and fake(given["weight"]).requires_grad:
        raise Declined("scale_grad_by_freq is not supported in a grouped lookup")
    return given


def _pooling(node: fx.Node, table: Table, given: dict[str, Any]) -> Lookup:
    weight, offsets, factors = given["weight"], given["offsets"], given["per_sample_weights"]
    padding = _padding(given["padding_idx"], weight)
    feature = Feature.of_bag(given["mode"], offsets, given["include_last_offset"], factors, padding)
    return Lookup(node, table, feature, weight, given["input"], offsets, factors)


def _table(weight: fx.Node, sparse: bool) -> Table:
    value = fake(weight)
    if value.dim() != 2 or value.dtype not in _FLOATS:
        raise Declined(f"the table is {value.dim()}-D {value.dtype}, not a matrix of floats")
    return Table(written_name(weight), int(value.shape[1]), value.dtype, sparse=bool(sparse))


def _padding(index: Any, weight: fx.Node) -> int:
    if index is None:
        return -1
    index, rows = int(fake(index)), fake(weight).shape[0]
    if not -rows <= index < rows:
        raise Declined("padding_idx lies outside the table")
    return index if index >= 0 else index + int(rows)


def _checked(lookup: Lookup) -> Lookup:
    tensors = [fake(n) for n in (lookup.weight, lookup.ids, lookup.offsets, lookup.factors) if n is not None]
    weight, ids = tensors[:2]
    if not all(is_plain(tensor) and tensor.device == weight.device for tensor in tensors):
        raise Declined("a lookup on nested, negated or other special tensors, or across devices, is not grouped")
    if weight.device.type not in ("cpu", "cuda"):
        raise Declined(f"there is no table kernel for {weight.device.type} tensors")
    if not lookup.table.width or not (lookup.table.width == 1 or statically_known_true(weight.stride(1) == 1)):
        raise Declined("the rows of the table are not contiguous", "store it as [rows, width]")
    if ids.dtype not in (torch.int32, torch.int64) or (lookup.pools and ids.dim() != 1 + (lookup.offsets is None)):
        raise Declined(f"the ids are {ids.dim()}-D {ids.dtype}")
    if lookup.factors is not None and lookup.feature.mode != "sum":
        raise Declined("sample weights need mode='sum'")
    if lookup.factors is not None and not lookup.table.bits and tensors[-1].dtype != lookup.table.dtype:
        raise Declined("the sample weights and the table have different types")
    if lookup.factors is not None and tensors[-1].dim() != ids.dim():
        raise Declined("the sample weights and the ids have different shapes")
    return lookup


_ROWS = "weight input indices padding_idx scale_grad_by_freq sparse max_norm norm_type"
_BAGS = f"{_ROWS} offsets mode per_sample_weights include_last_offset"
_TORCH_QUANTIZED = f"{_BAGS} pruned_weights compressed_indices_mapping"

_READERS: dict[Any, tuple[Callable[[Call], Lookup], str]] = {
    F.embedding: (_embedding, _ROWS),
    aten.embedding: (_embedding, _ROWS),
    F.embedding_bag: (_bag, _BAGS),
    aten.embedding_bag: (_exported_bag, _BAGS),
    aten._embedding_bag: (_exported_bag, _BAGS),
    aten._embedding_bag_forward_only: (_exported_bag, _BAGS),
    torch.ops.jagfuse.quantized_bag: (_quantized_bag, f"{_BAGS} bits width"),
    torch.ops.jagfuse.quantized_embedding: (_quantized_embedding, f"{_ROWS} bits width"),
    torch.ops.quantized.embedding_bag_byte_rowwise_offsets: (_torch_quantized_bag(8), _TORCH_QUANTIZED),
    torch.ops.quantized.embedding_bag_4bit_rowwise_offsets: (_torch_quantized_bag(4), _TORCH_QUANTIZED),
    sharded_bag: (_sharded_bag, f"{_BAGS} name group average_gradients"),
}
"""For each kind of lookup: what reads it, and the arguments that that understands."""
_FORMS: Forms = {op: understood for op, (_, understood) in _READERS.items()}
