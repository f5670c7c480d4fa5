"""`python -m jagfuse doctor`. Each check tries the real thing."""

import builtins
import importlib.metadata
import importlib.util
import platform
import shlex
import types
from collections.abc import Callable

import torch

from jagfuse import capture
from jagfuse._explain import explain
from jagfuse._report.report import Report
from jagfuse.kernels import cache, cpp, triton_loader

_TRITON_PROBE = """
import triton
import triton.language as tl

@triton.jit
def probe(out):
    tl.store(out, 1.0)
"""


def doctor() -> int:
    """Gives 1 if loop lifting or C++ does not work. Triton counts only where there is a GPU."""
    jagfuse = importlib.metadata.version("jagfuse")
    print(f"jagfuse {jagfuse}, torch {torch.__version__}, Python {platform.python_version()}")
    lifts = _report("loop lifting", _lifting, "install a torch from 2.11 to 2.16; until then, loops are unrolled")
    has_cpp = _report("C++", _cpp, "install g++, or set CXX to a C++17 compiler with OpenMP")
    has_triton = _report("Triton", _triton, "pip install triton, in the version that your torch asks for")
    print(f"{'cache':13} {cache.folder()}")
    return int(not (lifts and has_cpp and (has_triton or not torch.cuda.is_available())))


def _report(name: str, check: Callable[[], str], remedy: str) -> bool:
    try:
        print(f"{name:13} works: {check()}", flush=True)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        print(f"{name:13} does not work: {cause}\n{'':13} to mend it: {remedy}", flush=True)
        return False
    return True


def _row_sums(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch.stack([values[offsets[i] : offsets[i + 1]].sum(0) for i in range(len(offsets) - 1)])


def _try_loop(device: str, target: str) -> Report:
    arguments = torch.arange(12.0, device=device).view(6, 2), torch.tensor([0, 2, 2, 6], device=device)
    # jagfuse lifts no loop of its own, so this one is given the globals of a user's module.
    users = types.FunctionType(_row_sums.__code__, {"__name__": "doctor", "__builtins__": builtins, "torch": torch})
    compiled = torch.compile(users, backend="jagfuse", options={"target": target, "strict": True})
    if not torch.equal(compiled(*arguments), _row_sums(*arguments)):
        raise RuntimeError("a compiled loop gave a wrong result")
    return explain(compiled, *arguments)


def _lifting() -> str:
    importlib.import_module("jagfuse._backend")
    if problem := capture.lifting_problem():
        raise RuntimeError(problem)
    if not any(finding.pass_name == "batch" for finding in _try_loop("cpu", "auto").rewrites):
        raise RuntimeError("a loop over rows was left as written")
    return "a loop over ragged rows was batched, and equals eager"


def _cpp() -> str:
    if (compiler := cpp.compiler()) is None:
        raise RuntimeError("no working C++ compiler was found")
    if cpp.load('extern "C" int probe() { return 7; }').probe() != 7:
        raise RuntimeError("a compiled function gave a wrong result")
    return f"a kernel was built with {shlex.join(compiler)}, and ran"


def _triton() -> str:
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("it is not installed, and only CUDA needs it")
    if not torch.cuda.is_available():
        triton_loader.compile_for(_TRITON_PROBE, "probe", {"out": "*fp32"}, 90)
        return "a kernel was compiled for sm_90, but there is no GPU here to run it"
    if not _try_loop("cuda", "triton").kernels:
        raise RuntimeError("no kernel was launched")
    return f"a kernel ran on {torch.cuda.get_device_name()}, and equals eager"
