"""Reads a graph node as a table lookup, whichever of torch's spellings it has."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.effects import arguments, name_of
from jagfuse.ir.exchange import Sharding, sharded_bag
from jagfuse.ir.symbols import fake
from jagfuse.ir.tables import Feature, Mode, Table
from jagfuse.passes.nodes import written_name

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
    reader = _READERS.get(getattr(node.target, "_overloadpacket", node.target)) if node.op == "call_function" else None
    return reader(node) if reader else None


def _embedding(node: fx.Node) -> Lookup:
    given = _settings(node)
    padding = given["padding_idx"] if node.target is F.embedding or given["padding_idx"] >= 0 else None
    table = _table(given["weight"], given["sparse"])
    ids = given["input" if node.target is F.embedding else "indices"]
    feature = Feature(0, padding=_padding(padding, given["weight"]), reads_padding=True)
    return _checked(Lookup(node, table, feature, given["weight"], ids, pools=False))


def _bag(node: fx.Node) -> Lookup:
    given = _settings(node)
    table = _table(given["weight"], given["sparse"])
    if given["per_sample_weights"] is not None and fake(given["per_sample_weights"]).dtype != table.dtype:
        raise Declined("the sample weights and the table have different types")
    return _checked(_pooling(node, table, given))


def _exported_bag(node: fx.Node) -> Lookup:
    """The operator returns four tensors, of which `F.embedding_bag` keeps the first."""
    given = _settings(node)
    used = [user for user in node.users if user.users]
    if len(used) != 1 or used[0].args != (node, 0):
        raise Declined("more than the pooled result of embedding_bag is used")
    padding = given.get("padding_idx")
    if padding == -1 and name_of(node) != "embedding_bag":  # Below that operator, -1 is no row and not the last.
        padding = None
    given |= {"input": given["indices"], "mode": _MODES[given["mode"]], "padding_idx": padding}
    lookup = _checked(_pooling(used[0], _table(given["weight"], given["sparse"]), given))
    lookup.replaces = [node, *(user for user in node.users if not user.users)]
    return lookup


def _quantized_bag(node: fx.Node) -> Lookup:
    given = arguments(node)
    table = Table(written_name(given["weight"]), int(fake(given["width"])), torch.float32, given["bits"])
    return _checked(_pooling(node, table, given))


def _quantized_embedding(node: fx.Node) -> Lookup:
    given = arguments(node)
    table = Table(written_name(given["weight"]), int(fake(given["width"])), torch.float32, given["bits"])
    return _checked(Lookup(node, table, Feature(0, reads_padding=True), given["weight"], given["input"], pools=False))


def _torch_quantized_bag(bits: int) -> Callable[[fx.Node], Lookup]:
    def read(node: fx.Node) -> Lookup:
        given = arguments(node)
        if given["pruned_weights"]:
            raise Declined("pruned quantized tables are not grouped")
        # These operators sum whatever `mode` says.
        given |= {"input": given["indices"], "mode": "sum", "padding_idx": None}
        table = Table(written_name(given["weight"]), int(fake(node).shape[1]), torch.float32, bits)
        return _checked(_pooling(node, table, given))

    return read


def _sharded_bag(node: fx.Node) -> Lookup:
    given, weight = arguments(node), fake(node.args[0])
    lookup = _pooling(node, Table(given["name"], int(weight.shape[1]), weight.dtype), given)
    lookup.sharding = Sharding(given["group"], given["average_gradients"])
    return lookup


def _settings(node: fx.Node) -> dict[str, Any]:
    given = arguments(node)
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
    if not all(_is_plain(tensor) and tensor.device == weight.device for tensor in tensors):
        raise Declined("a lookup on nested, distributed or other special tensors, or across devices, is not grouped")
    if weight.device.type not in ("cpu", "cuda"):
        raise Declined(f"there is no table kernel for {weight.device.type} tensors")
    if not lookup.table.width or not (lookup.table.width == 1 or statically_known_true(weight.stride(1) == 1)):
        raise Declined("the rows of the table are not contiguous", "store it as [rows, width]")
    if ids.dtype not in (torch.int32, torch.int64) or (lookup.pools and ids.dim() != 1 + (lookup.offsets is None)):
        raise Declined(f"the ids are {ids.dim()}-D {ids.dtype}")
    if lookup.factors is not None and lookup.feature.mode != "sum":
        raise Declined("sample weights need mode='sum'")
    if lookup.factors is not None and tensors[-1].dim() != ids.dim():
        raise Declined("the sample weights and the ids have different shapes")
    return lookup


def _is_plain(value: Any) -> bool:
    return isinstance(value, FakeTensor) and value.layout == torch.strided and not value.is_nested


_READERS: dict[Any, Callable[[fx.Node], Lookup]] = {
    F.embedding: _embedding,
    torch.ops.aten.embedding: _embedding,
    F.embedding_bag: _bag,
    torch.ops.aten.embedding_bag: _exported_bag,
    torch.ops.aten._embedding_bag: _exported_bag,
    torch.ops.aten._embedding_bag_forward_only: _exported_bag,
    torch.ops.jagfuse.quantized_bag: _quantized_bag,
    torch.ops.jagfuse.quantized_embedding: _quantized_embedding,
    torch.ops.quantized.embedding_bag_byte_rowwise_offsets: _torch_quantized_bag(8),
    torch.ops.quantized.embedding_bag_4bit_rowwise_offsets: _torch_quantized_bag(4),
    sharded_bag: _sharded_bag,
}
