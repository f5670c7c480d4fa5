"""A short cut for the sparse gradients of many tables on the CPU. It gives the same gradients as the long way.

To make each one in Python, pass it through autograd and take it apart for the step costs more than all the kernels.
"""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import log
from jagfuse.kernels import cpp
from jagfuse.kernels.native import TORCH_LIBRARIES, packed_call
from jagfuse.kernels.tables.operands import address
from jagfuse.kernels.tables.records import Operand, Touched
from jagfuse.kernels.tables.sources import cpp_source

# The library takes over 10 s to compile, once, and saves about 7 us a table in each step.
MANY_TABLES = 64


@functools.cache
def _library() -> ctypes.CDLL | None:
    """None if it cannot be built, as for a version of torch whose headers have changed."""
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    headers = f"-I{TORCH_LIBRARIES.parent / 'include'}"
    linked = f"-L{TORCH_LIBRARIES}", "-Wl,--no-as-needed", "-ltorch_cpu", "-lc10"
    source = cpp_source("leaves.cpp", f"// For torch {torch.__version__}, {torch.version.git_version}")
    try:
        return cpp.load(source, ("-std=c++20", "-O1", abi, headers, *linked))
    except (cpp.CompileError, OSError) as error:
        log.info("sparse gradients are passed one by one: %s", error)
        return None


def _succeeds(name: str, tensors: Sequence[Tensor], *words: int) -> bool:
    if len(tensors) < MANY_TABLES or not tensors[0].is_cpu or not (library := _library()):
        return False
    call = packed_call(tensors, words)
    return not getattr(library, name)(ctypes.c_void_p(call.buffer_info()[0]))


def store_gradients(tables: Sequence[Tensor], memory: Tensor, gradients: np.ndarray) -> np.ndarray:
    """In a backward, makes each `Touched` a `.grad`, if that is all that autograd would do. Returns the rest."""
    if len(gradients) >= MANY_TABLES:
        _succeeds("store_gradients", [memory, *tables], address(gradients), len(gradients))
    return gradients[gradients[:, Touched.count] >= 0]


def describe_gradients(gradients: Sequence[Tensor]) -> np.ndarray | None:
    """An `Operand` for each one's values, and then for each one's row numbers; or None, for the long way."""
    operands = np.empty((2 * len(gradients), len(Operand)), np.int64)
    return operands if _succeeds("describe_gradients", gradients, address(operands)) else None
