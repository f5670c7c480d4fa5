"""What the tests share: ragged data, and comparisons with eager."""

import contextlib
import functools
from unittest import mock

import torch
import torch.nn.functional as F
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._pytree import tree_leaves, tree_map

import jagfuse
from jagfuse.capture import records
from jagfuse.kernels import triton_loader
from jagfuse.lowering import inductor
from jagfuse.lowering.bypass import direct
from jagfuse.lowering.bypass.plain import as_plain_function

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
ARCHITECTURES = (80, 90, 100)


def ragged(lengths, width=4, dtype=torch.float32, device="cpu"):
    """Values, lengths and offsets."""
    lengths = torch.tensor(lengths, device=device)
    values = torch.randn(int(lengths.sum()), width, device=device).to(dtype)
    return values, lengths, F.pad(lengths.cumsum(0), (1, 0))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def observe(call, args, grad=True, weights=()):
    """All that a caller can see of one call on copies of `args`: results, changed arguments and gradients."""
    leaves = []

    def copy(value):
        if grad and _is_float(value):
            leaves.append(value.detach().requires_grad_())
            return leaves[-1].clone()
        return value.clone() if isinstance(value, torch.Tensor) else value

    args = tree_map(copy, args)
    with torch.set_grad_enabled(grad):
        result = call(*args)
    # Seeded by place: a constant among a batched list's items requires a gradient if the others do.
    written = [each for each in tree_leaves(args) if _is_float(each) and each._version]
    floats = enumerate(filter(_is_float, tree_leaves((result, written))))
    by_place = {place: value for place, value in floats if value.requires_grad}
    if not (grad and (outputs := list(by_place.values()))):
        return result, args, ()
    seeds = [torch.randn(x.shape, generator=torch.Generator().manual_seed(k)).to(x) for k, x in by_place.items()]
    return result, args, torch.autograd.grad(outputs, [*leaves, *weights], seeds, allow_unused=True)


def assert_same(actual, expected, dtype=torch.float32):
    torch.testing.assert_close(actual, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype], equal_nan=True)


def assert_compiles_for_gpus(kernels):
    """Each Triton row kernel among `kernels` that was only interpreted gives a cubin for every architecture."""
    for kernel in kernels:
        if kernel.target == "triton" and triton_loader.interpreting():
            _compile_for_gpus(kernel)


@functools.cache
def _compile_for_gpus(kernel):
    for architecture in ARCHITECTURES:
        compiled = triton_loader.compile_for(
            kernel.source, kernel.name, dict(kernel.signature), architecture, **dict(kernel.options)
        )
        assert compiled.asm["cubin"]
        assert f"sm_{architecture}" in compiled.asm["ptx"]


@contextlib.contextmanager
def without_inductor():
    """Runs the rewritten graph as it is, on the reference ops. That tests capture and the passes, and is quick."""
    with mock.patch.object(inductor, "compile_fx", lambda module, inputs, **settings: as_plain_function(module)):
        yield


@contextlib.contextmanager
def only_our_kernels():
    """Fuses, partitions and launches as usual, but runs what is left on plain operators. Inductor's own C++ is slow."""

    def as_it_is(module, inputs, **settings):
        return make_boxed_func(module.forward)

    with (
        mock.patch.object(direct, "compile_fx_inner", as_it_is),
        mock.patch.object(inductor, "compile_fx", functools.partial(inductor.compile_fx, inner_compile=as_it_is)),
        functorch_config.patch(enable_autograd_cache=False),
    ):
        yield


def assert_batched(function, *calls, weights=(), passes=("batch",), grad=True, **settings):
    """For each tuple of arguments: the named passes rewrote `function`, nothing was left, and it equals eager."""
    compiled = torch.compile(function, backend="jagfuse", **settings)
    for args in calls:
        assert_same(observe(compiled, args, grad, weights), observe(function, args, grad, weights))
        report = _report(compiled, args, grad)
        assert not report.declined, report
        assert set(passes) <= {finding.pass_name for finding in report.rewrites}, report
    return report


def _report(compiled, args, grad):
    reports = []
    observe(lambda *copies: reports.append(jagfuse.explain(compiled, *copies)), args, grad)
    return reports[0]


def assert_falls_back(function, args, cause, grad=True, **settings):
    """`function` is batched, gives up on these arguments at run time, and equals eager."""
    with records.retries() as retries:
        assert_same(
            observe(torch.compile(function, backend="jagfuse", **settings), args, grad), observe(function, args, grad)
        )
    assert any(cause in found for _, found in retries), retries


def assert_left(function, args, reason, grad=False, **settings):
    """`function` equals eager, and the report says why a part of it was left as written."""
    compiled = torch.compile(function, backend="jagfuse", **settings)
    assert_same(observe(compiled, args, grad), observe(function, args, grad))
    report = _report(compiled, args, grad)
    assert any(reason in finding.reason for finding in report.declined), report
    return report
