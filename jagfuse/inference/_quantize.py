"""Replaces the tables of a model by quantized ones."""

import copy
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.nn import quantized as torch_quantized

from jagfuse.inference._modules import QuantizedEmbedding, QuantizedEmbeddingBag
from jagfuse.ir.diagnostics import warn_once
from jagfuse.ir.table_rows import row_bytes, torch_rows
from jagfuse.ir.table_shards import is_sharded
from jagfuse.kernels.memory import prefer_huge_pages

Model = TypeVar("Model", bound=nn.Module)

_ELEMENTS_AT_ONCE = 1 << 22


def quantize(model: Model, bits: int = 8) -> Model:
    """A copy of `model`, in eval mode, with row-wise 8-bit or 4-bit tables. `model` itself is not changed.

    The float tables are not copied. Tables that torch has quantized keep their bits.
    """
    if bits not in (4, 8):
        raise ValueError(f"bits must be 8 or 4, not {bits!r}")
    model = getattr(model, "_orig_mod", model)
    packed: dict[tuple[int, Any], Tensor] = {}
    # deepcopy takes each of these in place of the module with that id, however often the model refers to it.
    replacements: dict[int, Any] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch_quantized.Embedding):
            replacements[id(module)] = _from_torch(module)
        elif is_sharded(getattr(module, "weight", module)):
            raise ValueError(
                f"table {name!r} is sharded; load its checkpoint into the unsharded model, and quantize that"
            )
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and _is_replaceable(name, module):
            if (key := (id(module.weight), module.max_norm and (module.max_norm, module.norm_type))) not in packed:
                packed[key] = _pack(name, module, bits)
            replacements[id(module)] = _like(module, packed[key], bits)
        if id(module) in replacements:
            replacements[id(module)].table_name = f"{name}.weight".lstrip(".")
    if not replacements:
        warn_once("quantize found no nn.Embedding or nn.EmbeddingBag in the model")
    return copy.deepcopy(model, replacements).eval()


def _is_replaceable(name: str, module: nn.Module) -> bool:
    stock = type(module).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward)
    if stock and not module._forward_hooks and not module._forward_pre_hooks:
        return True
    warn_once(f"table {name!r} has its own forward or a hook, so it is left unquantized")
    return False


def _like(module: nn.Embedding | nn.EmbeddingBag, rows: Tensor, bits: int) -> nn.Module:
    width, dtype = module.weight.shape[1], module.weight.dtype
    if isinstance(module, nn.Embedding):
        return QuantizedEmbedding(rows, width, bits, dtype)
    return QuantizedEmbeddingBag(rows, width, bits, module.mode, module.include_last_offset, module.padding_idx, dtype)


def _pack(name: str, module: nn.Embedding | nn.EmbeddingBag, bits: int) -> Tensor:
    """With torch's own packer, a few rows at a time, so that no float copy of the table is made."""
    weight = module.weight.detach()
    rows = weight.new_empty((len(weight), row_bytes(weight.shape[1], bits)), dtype=torch.uint8)
    if weight.is_meta or not weight.numel():
        return rows
    prefer_huge_pages(rows)
    step = max(1, _ELEMENTS_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), step):
        part = weight[start : start + step].to("cpu", torch.float32)
        if module.max_norm is not None:
            part = part.renorm(module.norm_type, 0, module.max_norm)
        largest = torch.finfo(torch.float16).max if bits == 4 else torch.finfo(torch.float32).max / 2
        if len(bad := (~(part.abs() <= largest)).any(1).nonzero()):
            raise ValueError(f"row {start + int(bad[0])} of table {name!r} is not finite, or too large for {bits} bits")
        if bits == 8:
            rows[start : start + step] = torch.ops.quantized.embedding_bag_byte_prepack(part.contiguous())
        else:  # An odd width repeats its last column, which leaves the row's range as it is.
            even = F.pad(part, (0, part.shape[1] % 2), mode="replicate")
            rows[start : start + step] = torch.ops.quantized.embedding_bag_4bit_prepack(even.contiguous())
    return rows


def _from_torch(module: torch_quantized.Embedding) -> nn.Module:
    rows, bits = torch_rows(module)
    if isinstance(module, torch_quantized.EmbeddingBag):  # These sum, whatever their `mode` says.
        return QuantizedEmbeddingBag(rows, module.embedding_dim, bits, "sum", module.include_last_offset)
    return QuantizedEmbedding(rows, module.embedding_dim, bits)
