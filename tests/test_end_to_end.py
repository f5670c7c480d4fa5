"""The acceptance cases, from `torch.compile` down to the generated kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import core, idioms
from support import assert_compiles_for_gpus, assert_same, observe, ragged, threads
from torch.utils._pytree import tree_map_only

import jagfuse
from jagfuse.capture import records
from jagfuse.kernels import watch

pytestmark = pytest.mark.slow

CASES = {name[5:]: case for module in (core, idioms) for name, case in vars(module).items() if name.startswith("case_")}
ROW_CASES = [name for name in CASES if "table" not in name and name != "trap_overlapping_windows"]


def on_plain_tensors(function):
    """Nested tensors are passed and returned as their values, so that they can be compared and differentiated."""

    def call(args, offsets):
        args = [
            each if cut is None else torch.nested.nested_tensor_from_jagged(each, cut)
            for each, cut in zip(args, offsets)
        ]
        return tree_map_only(torch.Tensor, lambda x: x.values() if x.is_nested else x, function(*args))

    return call


@pytest.mark.parametrize("name", ROW_CASES)
def test_case_runs_on_generated_kernels(name, target, device):
    function, args = CASES[name](7, 0)
    function = function.to(device) if isinstance(function, torch.nn.Module) else function
    args = tree_map_only(torch.Tensor, lambda x: x.to(device), args)
    offsets = [each.offsets() if getattr(each, "is_nested", False) else None for each in args]
    plain = [each if cut is None else each.values() for each, cut in zip(args, offsets)]
    compiled = torch.compile(function, backend="jagfuse", options={"target": target, "strict": True})
    grad = name not in ("trap_padding_overwritten_in_input", "rows_mask_in_place")  # eager cannot differentiate these
    with watch.launches() as kernels, records.compilations() as journals:
        actual = observe(on_plain_tensors(compiled), (plain, offsets), grad)
    assert_same(actual, observe(on_plain_tensors(function), (plain, offsets), grad))
    on_host = {"cpp"} if device == "cuda" else set()  # It checks lengths that are Python numbers.
    assert {kernel.target for kernel in kernels} - on_host == {target}
    assert any(journal.rewrites for journal in journals)
    assert_compiles_for_gpus(kernels)


def pool(table, ids, offsets):
    return torch.stack([F.embedding(ids[offsets[i] : offsets[i + 1]], table).amax(0) for i in range(len(offsets) - 1)])


def scale(values, lengths):
    return torch.cat([row / len(row) for row in values.split(lengths.tolist())])


@pytest.mark.parametrize(
    ("function", "spoil", "error", "message"),
    [
        (pool, lambda table, ids, offsets: ids[-7].fill_(10**12), IndexError, "index out of range"),
        (pool, lambda table, ids, offsets: ids[7].fill_(-1), IndexError, "index out of range"),
        (pool, lambda table, ids, offsets: offsets[3000].fill_(0), IndexError, "non-zero size"),
        (scale, lambda values, lengths: lengths[-1].add_(10**9), RuntimeError, "sum exactly"),
        (scale, lambda values, lengths: lengths[9].fill_(-4), RuntimeError, "non-negative"),
    ],
)
@pytest.mark.falls_back
def test_bad_input_raises_as_eager_does_on_two_threads(function, spoil, error, message):
    values, lengths, offsets = ragged([8] * 4096, 16)
    args = (values, torch.randint(len(values), (len(values),)), offsets) if function is pool else (values, lengths)
    compiled = torch.compile(function, backend="jagfuse")
    with threads(2):
        with watch.launches() as kernels:
            assert_same(compiled(*args), function(*args))
        assert kernels
        spoil(*args)
        for call in (function, compiled):
            with pytest.raises(error, match=message):
                call(*args)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_precisions_with_int32_offsets_and_strided_inputs(dtype, target, device):
    function, (table, ids, offsets, query) = core.case_rows_attention_pool(9, 0)
    args = tuple(x.to(device) for x in (table.T.contiguous().T.to(dtype), ids.int(), offsets.int(), query.to(dtype)))
    with watch.launches() as kernels:
        actual = observe(torch.compile(function, backend="jagfuse", options={"target": target}), args)
    assert_same(actual, observe(function, args), dtype)
    assert kernels


@pytest.mark.falls_back
def test_target_aten_batches_without_kernels():
    args = ragged([2, 1, 3])[:2]
    compiled = torch.compile(scale, backend="jagfuse", options={"target": "aten"})
    assert_same(observe(compiled, args), observe(scale, args))
    report = jagfuse.explain(compiled, *args)
    assert report.rewrites
    assert not report.kernels
    with pytest.raises(RuntimeError, match="sum exactly"):
        compiled(args[0], args[1] + 1)


@pytest.mark.parametrize(
    ("options", "message"), [({"lfit": False}, "valid options: target, lift"), ({"target": "gpu"}, "auto, cpp")]
)
def test_unknown_option_lists_the_valid_ones(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(scale, backend="jagfuse", options=options)(*ragged([2, 1])[:2])


def test_mode_reaches_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        jagfuse.lowering.inductor,
        "compile_fx",
        lambda module, inputs, config_patches, **_: seen.append(config_patches) or module,
    )
    torch.compile(scale, backend="jagfuse", mode="max-autotune")(*ragged([2, 1])[:2])
    assert seen[0]["max_autotune"]


def test_a_second_process_needs_no_compiler_run(tmp_path):
    script = (
        "import logging, torch; from cases import core;"
        "logging.basicConfig(); logging.getLogger('jagfuse').setLevel('INFO');"
        "f, args = core.case_rows_max_by_item(7, 0);"
        "assert torch.equal(torch.compile(f, backend='jagfuse')(*args), f(*args))"
    )
    environment = os.environ | {"JAGFUSE_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parent)}
    logs = [
        subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
        ).stderr
        for _ in range(2)
    ]
    assert ["compiling C++ kernel" in log for log in logs] == [True, False]
