"""`jagfuse.package`: our kernels in an AOTInductor package, which checks all that it is given."""

import platform
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from deploy_programs import PROGRAMS, assert_serves, pieces, request, rows, sums
from support import assert_same
from torch._guards import TracingContext, tracing
from torch._inductor import aoti_load_package
from torch._inductor.compile_fx import compile_fx

import jagfuse
from jagfuse._deploy.tracing import traced
from jagfuse.ir.compat.inductor import boxed, triton_kernel_call
from jagfuse.ir.errors import CheckFailed
from jagfuse.kernels import cpp, native
from jagfuse.lowering.package import FuseForPackage, prepare_for_package

pytestmark = pytest.mark.slow


RELOADING = """
import torch, torch._inductor
torch._inductor.config.cpp.vec_isa_ok = True

def serve():
    for _ in range(3):
        torch._inductor.aoti_load_package("model.pt2")(*torch.load("inputs.pt"))
serve()
"""


def kernels_in(path):
    with zipfile.ZipFile(path) as archive:
        return [archive.read(name) for name in archive.namelist() if name.endswith(".kernel")]


SELDOM = [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("4 bits", "large experts", "state")]


@pytest.mark.parametrize("name", ["padding", "keyed", "in place", *SELDOM])
def test_one_package_serves_any_batch(name, tmp_path):
    model, draw = PROGRAMS[name]()
    path = jagfuse.package(model, draw(7), tmp_path / "a model.pt2")
    assert [each.name for each in tmp_path.iterdir()] == ["a model.pt2"] and (kernels := kernels_in(path))
    assert any(b"lookup_tables" in each for each in kernels) == (name in ("4 bits", "keyed"))
    assert_serves(served := aoti_load_package(path), model, draw)
    if name == "in place":
        scores, lengths = torch.zeros(3, 8), torch.ones(3, dtype=torch.long)
        for args in ((torch.ones(9, 3).T, lengths), (scores, scores.view(torch.long)[1, :3])):
            with pytest.raises(RuntimeError, match=r"scores is changed in place|API call failed"):
                served(*args)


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
    source = Path(__file__).with_name("run_package.cpp")
    subprocess.run([*cpp.compiler(), *includes, source, *links, "-o", runner], check=True)
    return runner


def test_a_package_checks_its_arguments_can_be_unloaded_and_runs_with_no_python(tmp_path, capfd):
    model = PROGRAMS["ranker"]()[0]
    served = aoti_load_package(jagfuse.package(model, request(7), tmp_path / "model.pt2"))
    ids, offsets, query, tags = args = request(3000)  # So many that Inductor's own code has threads.
    for wrong, cause in (
        ((ids + 1, offsets, query, tags), "out of range|bad id"),
        ((ids - 1, offsets, query, tags), "out of range|bad id"),
        ((ids, offsets.flip(0), query, tags), "offset"),
        ((ids, offsets, query, tags + 1), "out of range"),
        ((ids, offsets, query, tags - 1), "out of range"),
        ((ids, offsets[:-1], query, tags), r"offsets.shape\[0\] is 3000"),
        ((ids, offsets, query[:, :7], tags), r"query.shape\[1\] == 8, but query.shape\[1\] is 7"),
        ((ids.int(), offsets, query, tags), "ids must be a dense 1-D tensor of int64"),
        ((ids, offsets, query, tags[:, 0]), "tags must be a dense 2-D tensor"),
        ((ids, offsets, query.to("meta"), tags), "query must be"),
    ):
        with pytest.raises(RuntimeError):
            served(*wrong)
        assert re.search(cause, capfd.readouterr().err), cause  # Not every torch puts it in the error.
    with torch.no_grad():
        expected = model(*args)
    assert_same(served(ids.repeat_interleave(2)[::2], offsets, query.T.contiguous().T, tags), expected)

    torch.save([*args], tmp_path / "inputs.pt")
    done = subprocess.run([sys.executable, "-c", RELOADING], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    done = subprocess.run([build_runner(tmp_path), tmp_path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert_same(torch.load(tmp_path / "results.pt", weights_only=False), [*expected.values()])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is checked")
def test_a_package_for_another_vector_unit_says_so(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(cpp, "macros", lambda: {"__XOP__"})  # No processor since 2016 has it.
    served = aoti_load_package(jagfuse.package(sums, rows(5), tmp_path / "model.pt2"))
    with pytest.raises(RuntimeError):
        served(*rows(5))
    assert "built for a vector unit with xop, which this processor lacks" in capfd.readouterr().err


def test_what_cannot_be_packaged_is_named_and_an_older_package_stays(tmp_path):
    def angles(values, lengths):
        states = []
        for row in pieces(values, lengths):
            state = torch.zeros(8)
            for item in row:
                state = torch.atan(state + item)
            states.append(state)
        return torch.stack(states)

    (path := tmp_path / "model.pt2").write_text("older")
    for arguments, error, cause in (
        ((sums, rows(3), tmp_path / "model.zip"), ValueError, "ends in .pt2"),
        ((sums, rows(3), tmp_path / "none" / "model.pt2"), FileNotFoundError, "no folder"),
        ((torch.mul, (torch.ones(3), 2.0), path), TypeError, r"would ignore args\[1\], a float"),
        ((angles, rows(3), path), jagfuse.UnbatchedLoopError, r"test_package.py:\d+: .*atan"),
    ):
        with pytest.raises(error, match=cause):
            jagfuse.package(*arguments)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("model.pt2", "older")]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the next test makes the package")
@pytest.mark.parametrize("name", ["experts", "pairs and scans", "state", "in place"])
def test_the_graph_that_calls_triton_runs_in_the_interpreter(name):
    (model, draw), graphs = PROGRAMS[name](), []
    options = jagfuse.Options(target="triton")
    program, args = traced(model, draw(3), None, options, prepare_for_package), draw(3)

    def keep(module, inputs, **_):
        graphs.append(module.graph)
        return boxed(module)

    module = program.module(check_guards=False)
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    with torch.no_grad(), tracing(TracingContext(fakes[0].fake_mode)):
        served = compile_fx(module, fakes, keep, {"joint_custom_pre_pass": FuseForPackage(options)})
    assert any(node.target is triton_kernel_call for node in graphs[0].nodes)
    assert_serves(served, model, lambda _: args, counts=(3,))
    if name == "state":
        with pytest.raises(CheckFailed):
            served(args[0], args[1] + 1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_package_for_cuda(name, tmp_path):
    with torch.device("cuda"):
        model, draw = PROGRAMS[name]()
        assert_serves(aoti_load_package(jagfuse.package(model, draw(7), tmp_path / "model.pt2")), model, draw)
