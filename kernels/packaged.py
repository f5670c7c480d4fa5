"""The operators through which an AOTInductor package calls C++ kernels, and the C++ that stands behind them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.kernels import cache, cpp, launches
from jagfuse.kernels.literals import literal

# The compiler's macro for each extension of x86 that vector code may use, and the processor's name for it.
_EXTENSIONS = {f"__{name.upper()}__": name for name in ("avx", "avx2", "fma", "fma4", "xop", "avx512f", "avx512bw")}
_EXTENSIONS |= {f"__AVX512{name.upper()}__": f"avx512{name}" for name in ("dq", "vl", "vbmi", "vnni", "bf16")}
_descriptions: dict[str, str] = {}
_library = torch.library.Library("jagfuse", "FRAGMENT")


def _define(name: str, signature: str, fake: Any) -> Any:
    _library.define(name + signature, tags=(torch.Tag.needs_fixed_stride_order,))
    torch.library.register_fake(f"jagfuse::{name}", fake, lib=_library)
    return getattr(torch.ops.jagfuse, name).default


def _allocate(key: str, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    return launches.launcher_for(_descriptions[key]).allocate(inputs, sizes)


_CALL = "(str kernel, Tensor[] inputs, SymInt[] sizes) -> Tensor[]"
CALL = _define("packaged_call", _CALL, _allocate)
CALL_AND_CHECK = torch.fx.node.has_side_effect(_define("packaged_check", _CALL, _allocate))
ACCEPT = torch.fx.node.has_side_effect(_define("packaged_accept", "(Tensor[] arguments) -> Tensor[]", lambda _: []))


def key_of(description: str) -> str:
    """Inductor writes a string argument into C++ with no escapes, so a call names its kernel by this."""
    _descriptions[key := cache.digest(description)] = description
    return key


def file_name(source: str) -> str:
    """torch takes a file that ends in `.so` for the model itself."""
    return f"{cache.digest(source)}.kernel"


def host_source(descriptions: Sequence[str], checks: Iterable[str]) -> str:
    """What follows `extern` in the package's source. `checks` are the statements that look at the arguments."""
    headers = "\n".join((cpp.INCLUDE / name).read_text() for name in ("launch.h", "package_host.h"))
    lines = [
        re.sub(r'(?m)^#(pragma once|include ".*")$', "", headers),
        "namespace jf { namespace {",
        "const char* missing_extension() {",
        *_extension_checks(),
        "return nullptr; }",
        "std::vector<Kernel> listed_kernels() { return {",
        *map(_record, descriptions),
        "}; }",
        "void check_arguments(Given& given) {",
        *checks,
        "} } }",
    ]
    return "\n".join(['"C++" {', *lines, "}"])


def _record(description: str) -> str:
    launcher = launches.launcher_for(description)
    names = map(literal, (key_of(description), file_name(launcher.record.source), launcher.record.name))
    return f"{{{', '.join(names)}, {launcher.result_count}, {{{', '.join(map(literal, launcher.messages))}}}}},"


def _extension_checks() -> Iterable[str]:
    """For those that our kernels were built with, and those that Inductor's are about to be."""
    ours = cpp.macros()
    for macro, name in _EXTENSIONS.items():
        yield f"#if defined({macro}) || {int(macro in ours)}"
        yield f'if (!__builtin_cpu_supports("{name}")) return "{name}";'
        yield "#endif"
