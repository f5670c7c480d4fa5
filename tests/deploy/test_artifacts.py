"""torch's cache artifacts carry our kernels to a process with empty caches."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# A probe of the vector units would take longer than all the rest.
SETTINGS = {"TORCHINDUCTOR_VEC_ISA_OK": "1", "TRITON_INTERPRET": "0"}
ON_THE_CPU = """
import logging, sys, torch
from pathlib import Path

if Path("artifacts").exists():
    assert "jagfuse" not in sys.modules and torch.compiler.load_cache_artifacts(Path("artifacts").read_bytes())
logging.basicConfig()
logging.getLogger("jagfuse").setLevel("INFO")

def model(table, ids, lengths):
    sums = torch.stack([table[own].sum(0) for own in ids.split(lengths.tolist())])
    return sums, torch.embedding_bag(table, ids, ids[:1] * 0)[0]

args = torch.randn(9, 4), torch.randint(9, (6,)), torch.tensor([1, 5])
torch.testing.assert_close(torch.compile(model, backend="jagfuse")(*args), model(*args))
Path("artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
"""
FOR_A_GPU = """
import torch, triton
from pathlib import Path
from triton.runtime import driver
from jagfuse.kernels import triton_loader, triton_worker

@triton.jit
def one(place):
    triton.language.store(place, 1)

if Path("artifacts").exists():
    torch.compiler.load_cache_artifacts(Path("artifacts").read_bytes())
triton.knobs.compilation.listener = lambda cache_hit, **_: print("cached" if cache_hit else "compiled")
driver.set_active(triton_worker.AbsentGpu(90))
triton_loader.restore_compiled("one")
triton_loader.record_compiled("one", one.warmup(triton_worker.Pointer("i32", 0), grid=(1,)))
Path("artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


def outputs_of_two_processes(script, folder):
    (folder / "script.py").write_text(script)
    for name in ("first", "second"):
        caches = {each: str(folder / name / each) for each in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        environment = {**os.environ, **SETTINGS, **caches, "JAGFUSE_CACHE_DIR": ""}
        done = subprocess.run(
            [sys.executable, "script.py"], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        yield done.stdout + done.stderr


def test_cpp_kernels_are_not_compiled_again(tmp_path):
    first, second = outputs_of_two_processes(ON_THE_CPU, tmp_path)
    assert first.count("compiling C++") >= 2 and "compiling C++" not in second and "rewritten" in second


def test_triton_kernels_are_not_compiled_again(tmp_path):
    first, second = outputs_of_two_processes(FOR_A_GPU, tmp_path)
    assert "compiled" in first and "cached" in second and "compiled" not in second
