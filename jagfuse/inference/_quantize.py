"""Replaces the tables of a model by quantized ones."""

import copy
import warnings
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.nn import quantized as torch_quantized
from torch.nn.utils.parametrize import is_parametrized

from jagfuse.inference._modules import QuantizedEmbedding, QuantizedEmbeddingBag
from jagfuse.ir.compat.modules import (
    copy_gradient_hooks,
    has_gradient_hooks,
    has_hooks,
    registries,
    uncompiled,
    unsaved_buffers,
)
from jagfuse.ir.table_rows import row_bytes, torch_rows
from jagfuse.kernels.memory import prefer_huge_pages
from jagfuse.kernels.tables.shards import is_sharded

Model = TypeVar("Model", bound=nn.Module)

_ELEMENTS_AT_ONCE = 1 << 22
_FLOAT_TABLES = nn.Embedding, nn.EmbeddingBag
_STOCK = (*_FLOAT_TABLES, torch_quantized.Embedding, torch_quantized.EmbeddingBag)
_OWN_NAMES = "bits", "dequantize", "format", "packed", "result_type", "table_name"
_ROWS = "weight", "_packed_params"  # Where float tables, and torch's quantized ones, keep them.


def quantize(model: Model, bits: int = 8) -> Model:
    """A copy of `model`, in eval mode, with row-wise 8-bit or 4-bit tables. `model` itself is not changed.

    The float tables are not copied. Tables that torch has quantized keep their bits.
    """
    if bits not in (4, 8):
        raise ValueError(f"bits must be 8 or 4, not {bits!r}")
    model = uncompiled(model)
    tables = _replaceable_tables(model)
    packed: dict[tuple[int, Any], Tensor] = {}
    # deepcopy takes each of these in place of the module with that id, however often the model refers to it.
    copies: dict[int, Any] = {}
    for name, module in tables.items():
        if isinstance(module, torch_quantized.Embedding):
            copies[id(module)] = _from_torch(module)
        else:
            if (key := (id(module.weight), module.max_norm and (module.max_norm, module.norm_type))) not in packed:
                packed[key] = _pack(name, module, bits)
            copies[id(module)] = _like(module, packed[key], bits)
        copies[id(module)].table_name = f"{name}.weight".lstrip(".")
    served = copy.deepcopy(model, copies)
    for module in tables.values():
        _carry_over(module, copies[id(module)], copies)
    for table in (module for module in model.modules() if isinstance(module, _FLOAT_TABLES)):
        for parameter in table.parameters():
            if id(parameter) in copies and not has_gradient_hooks(copies[id(parameter)]):
                copy_gradient_hooks(parameter, copies[id(parameter)])  # deepcopy drops them.
    return served.eval()


def _replaceable_tables(model: nn.Module) -> dict[str, Any]:
    tables = {}
    for name, module in model.named_modules():
        if is_sharded(dict(module.named_parameters(recurse=False)).get("weight")):
            raise ValueError(
                f"table {name!r} is sharded; load its checkpoint into the unsharded model, and quantize that"
            )
        if not isinstance(module, _STOCK):
            continue
        if obstacle := _obstacle(module):
            _warn(f"table {name!r} has {obstacle}, so it is left unquantized")
        else:
            tables[name] = module
    if not any(isinstance(module, _STOCK) for module in model.modules()):
        _warn("quantize found no nn.Embedding or nn.EmbeddingBag in the model")
    return tables


def _warn(message: str) -> None:
    warnings.warn(f"jagfuse: {message}", RuntimeWarning, stacklevel=4)


def _obstacle(module: nn.Module) -> str:
    """What a table has that a quantized one could not keep."""
    if is_parametrized(module):
        return "a parametrization"
    subclasses = [kind for kind in type(module).__mro__ if not any(issubclass(stock, kind) for stock in _STOCK)]
    overrides = {name for kind in subclasses for name in vars(kind) if not _is_only_for_building(name)}
    if overrides := overrides | {name for name in vars(module) if callable(getattr(type(module), name, None))}:
        return f"its own {', '.join(sorted(overrides))}"
    if has_hooks(module) or any(map(has_gradient_hooks, module.parameters(recurse=False))):
        return "a hook"
    if taken := sorted(name for name in _OWN_NAMES if hasattr(module, name)):
        return f"an attribute {taken[0]!r}, a name that a quantized table needs"
    return ""


def _is_only_for_building(name: str) -> bool:
    """Whether a subclass can lose this member: it only makes or describes the table, or Python put it there."""
    is_bookkeeping = name.startswith("__") and not name.startswith(("__call", "__get", "__set", "__len"))
    return is_bookkeeping or name in ("reset_parameters", "extra_repr")


def _carry_over(module: nn.Module, table: nn.Module, copies: dict[int, Any]) -> None:
    """Gives `table` copies of the attributes, parameters, buffers and submodules that `module` has beside its rows."""
    for own, heirs in zip(registries(module), registries(table), strict=True):
        heirs.update({name: copy.deepcopy(own[name], copies) for name in own if name not in (*heirs, *_ROWS)})
    unsaved_buffers(table).update(unsaved_buffers(module))


def _like(module: nn.Embedding | nn.EmbeddingBag, rows: Tensor, bits: int) -> nn.Module:
    width, dtype = module.weight.shape[1], module.weight.dtype
    if isinstance(module, nn.Embedding):
        return QuantizedEmbedding(rows, width, bits, dtype)
    return QuantizedEmbeddingBag(rows, width, bits, module.mode, module.include_last_offset, module.padding_idx, dtype)


def _pack(name: str, module: nn.Embedding | nn.EmbeddingBag, bits: int) -> Tensor:
    """Packs a table with torch's own packer, a few rows at a time, so that no float copy of it is made."""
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
