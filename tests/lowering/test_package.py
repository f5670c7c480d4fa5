"""Kernels run from an AOTInductor package, in a process that has no Python."""

import subprocess
from pathlib import Path

import pytest
import torch
from support import assert_same
from torch import nn

import jagfuse
from jagfuse.kernels import cpp, native
from jagfuse.lowering.package import write_package

pytestmark = pytest.mark.slow


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([nn.EmbeddingBag(9, 4), nn.EmbeddingBag(7, 8, mode="max")])

    def forward(self, values, lengths, ids):
        looked_up = torch.cat([table(ids) for table in self.tables], 1)
        return looked_up.tanh(), jagfuse.ops.segment_sum(values.exp(), lengths)


def build_runner(folder):
    libraries, runner = native.TORCH_LIBRARIES, folder / "run_package"
    includes = [f"-I{libraries.with_name('include')}", "-std=c++20"]
    links = [
        f"-L{libraries}",
        f"-Wl,-rpath,{libraries}",
        "-Wl,--no-as-needed",
        "-ltorch",
        "-ltorch_cpu",
        "-lc10",
        "-ldl",
    ]
    subprocess.run(
        [*cpp.compiler(), *includes, Path(__file__).with_name("run_package.cpp"), *links, "-o", runner], check=True
    )
    return runner


def test_a_row_kernel_and_a_grouped_lookup_run_with_no_python(tmp_path):
    def run(*inputs):
        torch.save(list(inputs), tmp_path / "inputs.pt")
        return subprocess.run([runner, tmp_path], capture_output=True, text=True, timeout=120)

    model, values, ids = Model().requires_grad_(False), torch.randn(6, 5), torch.randint(7, (3, 2))
    module = torch.export.export(model, examples := (values, torch.tensor([2, 0, 4]), ids)).module()
    assert [finding.pass_name for finding in jagfuse.rewrite(module).rewrites][:1] == ["tables"]
    write_package(module, examples, tmp_path)
    runner = build_runner(tmp_path)

    inputs = torch.randn(6, 5), torch.tensor([1, 4, 1]), torch.randint(7, (3, 2))
    done = run(*inputs)
    assert done.returncode == 0, done.stderr
    assert_same(tuple(torch.load(tmp_path / "results.pt", weights_only=False)), model(*inputs))
    assert "bad id or offset" in run(values, inputs[1], ids + 7).stderr
    assert "do not fit" in run(values, torch.tensor([1, 1, 1]), ids).stderr
