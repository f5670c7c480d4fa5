"""Assembles the source of a table kernel: the shared records, the settings of one variant, and the files here."""

import functools
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import triton_loader
from jagfuse.kernels.tables.records import CHOICES, RECORDS, Feature, Format

_VARIES = -2
_FOLDER = Path(__file__).parent
_CPP_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_TRITON_IMPORT = re.compile(r"^from jagfuse\.kernels\.tables\.triton\.(\w+) import (?:\([^)]*\)|.*)\n", re.MULTILINE)

# Left unsaid, fusion depends on the version of Triton, and 3.9 warns of that.
_TRITON_OPTIONS = triton_loader.NO_SPILLS | {"enable_fp_fusion": True}
_TRITON_TYPES = {"is_sound": "*i32", "saw_long_row": "*i32", "settings": "*fp64"}
_TRITON_TYPES |= dict.fromkeys(["blocks", "count", "carrying", "room"], "i32")


def cpp_source(file: str, before: str = "", after: str = "") -> str:
    """One self-contained text, so that the cache key covers the headers and a report can show all of it."""
    lines = ["#include <launch.h>"]
    lines += [f"struct {record.__name__} {{ int64_t {', '.join(record.__members__)}; }};" for record in RECORDS]
    lines += [
        f"enum {{ {', '.join(f'{choice.__name__}_{member.name} = {member.value}' for member in choice)} }};"
        for choice in CHOICES
    ]
    return "\n".join([*lines, before, _inlined(_CPP_INCLUDE, "cpp/{}", file, set()), after])


def triton_source(module: str, formats: Collection[int], **settings: object) -> str:
    """Code for the `formats` alone is compiled. Each of `settings` becomes a constant."""
    constants: dict[str, object] = {f"{r.__name__.upper()}_FIELDS": len(r) for r in RECORDS}
    constants |= {f"{e.__name__}_{m.name}".upper(): m.value for e in (*RECORDS, *CHOICES) for m in e}
    constants |= {f"HAS_{format.name.upper()}": format in formats for format in Format}
    constants["REAL"] = "tl.float64" if Format.float64 in formats else "tl.float32"
    lines = [f"{name} = tl.constexpr({value})" for name, value in (constants | settings).items()]
    return "\n".join([_inlined(_TRITON_IMPORT, "triton/{}.py", module, set()), *lines, ""])


def shared_fields(features: np.ndarray) -> dict[str, object]:
    """The settings that tell a Triton kernel which fields all `features` have in common."""
    is_shared = (features == features[0]).all(0)
    is_shared[[Feature.table, Feature.ids, Feature.offsets, Feature.factors]] = False
    return {"SHARED": tuple(np.where(is_shared, features[0], _VARIES).tolist()), "VARIES": _VARIES}


def _inlined(reference: re.Pattern[str], path: str, name: str, included: set[str]) -> str:
    if name in included:
        return ""
    included.add(name)
    text = (_FOLDER / path.format(name)).read_text()
    return reference.sub(lambda match: _inlined(reference, path, match[1], included), text)


def alignment_of(*sizes: np.ndarray) -> int:
    """For a Triton kernel's ALIGNMENT: 16 if each of these addresses, strides and row sizes is a multiple, or 0."""
    return 0 if any((each & 15).any() for each in sizes) else 16


@functools.lru_cache(maxsize=1024)
def triton_kernel(source: str, name: str, warps: int, tables: frozenset[str] = frozenset()) -> Kernel:
    """The kernels here give a parameter of one name the same type."""
    real = "*fp64" if "REAL = tl.constexpr(tl.float64)" in source else "*fp32"
    types = _TRITON_TYPES | {"scales": real, "carries": real}
    parameters = source.partition(f"def {name}(")[2].partition(")")[0].replace(",", " ").split()
    signature = tuple((each, types.get(each, "*i64")) for each in parameters)
    options = _TRITON_OPTIONS | {"num_warps": warps}
    return Kernel(name, "triton", source, signature, tables=tables, options=tuple(options.items()))
