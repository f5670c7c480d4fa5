"""jagfuse beside the rest of PyTorch. Each test checks that the loop was batched, and that it equals eager."""

import copy
import importlib.util
import inspect
import linecache
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from inspection.programs import Pooler, batch, jag, pool
from support import assert_same, observe
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import jagfuse

pytestmark = pytest.mark.slow


def assert_batched(compiled, *arguments):
    report = jagfuse.explain(compiled, *arguments)
    assert report.rewrites, report
    assert report.kernels, report
    assert not report.declined, report
    return report


def check(compiled, eager, arguments, dtype=torch.float32, **settings):
    assert_same(observe(compiled, arguments, **settings), observe(eager, arguments, **settings), dtype)
    assert_batched(compiled, *arguments)


@pytest.mark.parametrize("setting", [{"fullgraph": True}, {"dynamic": True}, {"dynamic": False}], ids=str)
def test_settings_of_compile(setting):
    compiled = torch.compile(pool, backend="jagfuse", **setting)
    check(compiled, pool, batch(), grad=False)
    other = batch((2, 7, 0, 1, 1, 6))
    with torch.compiler.set_stance("fail_on_recompile" if setting.get("dynamic") else "default"), torch.no_grad():
        assert_same(compiled(*other), pool(*other))
        assert len(jagfuse.explain(compiled, *other).kernels) == 1


def test_module_compile_deepcopy_and_pickle():
    model, arguments = Pooler(), batch()
    eager = copy.deepcopy(model)
    model.compile(backend="jagfuse")
    check(model, eager, arguments)
    # torch drops the effect of `module.compile()` from a pickle.
    check(jag(pickle.loads(pickle.dumps(model))), eager, arguments)

    wrapped = jag(eager)
    wrapped(*arguments)
    for twin in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        with torch.no_grad():
            twin.layer.weight.neg_()
        check(twin, twin._orig_mod, arguments)
        assert not torch.allclose(twin(*arguments), wrapped(*arguments))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    model = Pooler()
    with mode():
        compiled, arguments = jag(model), batch()
        assert_same(result := compiled(*arguments), model(*arguments))
        assert_batched(compiled, *arguments)
    assert not result.requires_grad
    assert result.is_inference() == (mode is torch.inference_mode)


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast(is_inside):
    def project(values, offsets, weight):
        return torch.stack([(values[offsets[i] : offsets[i + 1]] @ weight).sum(0) for i in range(len(offsets) - 1)])

    def cast(*arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return project(*arguments)

    arguments = (*batch(), torch.randn(4, 4))
    with torch.autocast("cpu", torch.bfloat16, enabled=not is_inside):
        check(jag(cast if is_inside else project), cast, arguments, torch.bfloat16)


@pytest.mark.parametrize("place", ["around the compiled call", "around the loop", "before the loop"])
def test_activation_checkpointing(place):
    model, arguments = Pooler(), batch()
    inner = jag(model) if place == "around the compiled call" else model

    def program(values, offsets):
        if place == "before the loop":
            return pool(checkpoint(model.layer, values, use_reentrant=False), offsets)
        return checkpoint(inner, values, offsets, use_reentrant=False)

    compiled, weights = jag(program) if inner is model else program, list(model.parameters())
    assert_same(observe(compiled, arguments, weights=weights), observe(model, arguments, weights=weights))
    assert_batched(compiled, *arguments)


@pytest.mark.falls_back
def test_batch_norm_is_updated_once_when_a_call_falls_back():
    def program(norm, rows, places):
        out = norm(rows).detach().clone()
        for i in range(len(places)):
            out[places[i]] = rows[i] * 2
        return out

    own, eager, arguments = (
        torch.nn.BatchNorm1d(4),
        torch.nn.BatchNorm1d(4),
        (torch.randn(5, 4), torch.tensor([1, 1, 3])),
    )
    with torch.no_grad():
        compiled = jag(program)
        assert "ran as written" in jagfuse.explain(compiled, own, *arguments).declined[0].reason
        assert_same(compiled(own, *arguments), program(eager, *arguments))
    assert_same(own.state_dict(), eager.state_dict())


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.falls_back
def test_a_check_whose_result_nothing_reads_still_raises(grad):
    def guarded(rows, lengths):
        for i in range(len(rows)):
            assert lengths[i] > 0, "an empty row"
        return rows * 2

    compiled, rows = jag(guarded), torch.randn(3, 2, requires_grad=grad)
    assert_same(compiled(rows, torch.tensor([1, 2, 3])), rows * 2)
    assert_batched(compiled, rows, torch.tensor([1, 2, 3]))
    with pytest.raises(AssertionError, match="an empty row"):
        compiled(rows, torch.tensor([1, 0, 3]))


def test_forward_hooks_run_once_for_each_call():
    model, seen, arguments = Pooler(), [], batch()
    model.layer.register_forward_hook(lambda module, inputs, output: output * 2)
    model.register_forward_pre_hook(lambda module, inputs: seen.append(len(inputs)))
    check(jag(model), model, arguments, grad=False)
    assert seen == [2, 2]


def test_a_hook_with_a_side_effect_inside_a_loop_still_sees_each_row():
    layer, seen, rows = torch.nn.Linear(3, 2), [], torch.randn(4, 3)
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    compiled = jag(lambda rows: torch.stack([layer(row) for row in rows]))
    result = compiled(rows)
    assert_same(seen, list(result))
    assert_same(result, layer(rows))


def test_threads_compile_and_call_at_once():
    compiled, start = torch.compile(pool, backend="jagfuse", dynamic=True), threading.Barrier(4)
    batches = [batch((k + 2, 0, 5, 3000 * k, 2, 1)) for k in range(4)]

    def work(arguments):
        start.wait()
        with torch.no_grad():
            return [compiled(*arguments) for _ in range(20)]

    # On torch 2.11, threads race to restore what `dynamic=True` sets, and may leave it set for the whole process.
    # It also takes another thread's compile for an FX trace of this one's call.
    races = torch._dynamo.config.patch(assume_static_by_default=True, error_on_nested_fx_trace=False)
    with races, ThreadPoolExecutor(4) as threads:
        for arguments, results in zip(batches, threads.map(work, batches), strict=True):
            torch.testing.assert_close(results, [pool(*arguments)] * 20, rtol=1e-4, atol=1e-3)
    with torch.no_grad():
        assert_batched(compiled, *batches[0])


def test_a_forked_data_loader_calls_what_its_parent_ran_on_threads():
    compiled, arguments = jag(pool), batch((9000, 0, 9000, 2))
    assert_batched(compiled, *arguments)
    loader = DataLoader(
        range(2), collate_fn=lambda _: compiled(*arguments), num_workers=1, multiprocessing_context="fork", timeout=200
    )
    torch.testing.assert_close(list(loader), [pool(*arguments)] * 2, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("in_notebook", [False, True])
def test_functions_with_no_file(in_notebook, monkeypatch):
    source, name, namespace = inspect.getsource(pool), "<cell-1>" if in_notebook else "<string>", {"torch": torch}
    if in_notebook:
        monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
    exec(compile(source, name, "exec"), namespace)
    compiled, arguments = jag(namespace["pool"]), batch()
    check(compiled, pool, arguments, grad=False)
    assert ("for i in range" in str(assert_batched(compiled, *arguments))) == in_notebook


def test_a_file_edited_after_import(tmp_path):
    (path := tmp_path / "edited.py").write_text("import torch\n" + inspect.getsource(pool))
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(path.read_text().replace("tanh", "cosh"))
    check(jag(module.pool), pool, batch(), grad=False)
