"""Random loops against eager: results, arguments, aliases, gradients, random state and exceptions.

The long mode is `JAGFUSE_PROGRAMS=5000 pytest tests/test_random_loops.py -m exhaustive -s`. `JAGFUSE_FIRST` is the
number of the first program, and one in `JAGFUSE_KERNEL_SHARE` runs on generated kernels.
"""

import collections
import os
import warnings

import pytest
import torch
from random_loops import Program
from support import only_our_kernels, without_inductor
from torch.utils._pytree import tree_leaves, tree_map_only

from jagfuse.capture import records
from jagfuse.ir.errors import BugWarning
from jagfuse.kernels import watch

FIRST, PROGRAMS = int(os.environ.get("JAGFUSE_FIRST", 1000)), int(os.environ.get("JAGFUSE_PROGRAMS", 60))
KERNEL_SHARE = int(os.environ.get("JAGFUSE_KERNEL_SHARE", 2))

pytestmark = [pytest.mark.slow, pytest.mark.falls_back]


def outcome(call, program, learns):
    """All that the caller can see of one call, or its exception."""
    args, leaves = program.arguments(learns)
    torch.manual_seed(0)
    try:
        with torch.set_grad_enabled(learns):
            result = call(*args)
        tensors = [each for each in tree_leaves((result, args)) if isinstance(each, torch.Tensor)]
        memory = [each.untyped_storage().data_ptr() if each.numel() else -at for at, each in enumerate(tensors)]
        seen = {
            "values": tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (result, args)),
            "shares memory with": [memory.index(each) for each in memory],
            "requires grad": [each.requires_grad for each in tensors],
            "next random number": torch.rand(1, device=program.device),
        }
        for bounds in (each for each in args[1:4] if each.is_cpu):
            bounds.numpy().fill(0)  # As a loader that refills its buffers does.
        return seen, gradients([each for each in tensors if each.requires_grad], leaves, len(tree_leaves(result)))
    except BugWarning:
        raise
    except Exception as error:
        return error


def gradients(outputs, leaves, results):
    """Of the results and of the arguments that were written."""
    outputs = [each for at, each in enumerate(outputs) if at < results or each._version]
    seeds = [torch.randn(x.shape, generator=torch.Generator().manual_seed(k)).to(x) for k, x in enumerate(outputs)]
    leaves = [each for each in leaves if each.requires_grad]
    return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if outputs else ()


def assert_same_gradients(actual, expected, may_skip_dead_work):
    """Where eager's is not finite, neither is ours, unless it skipped dropped rows or padding."""
    assert [each is None for each in actual] == [each is None for each in expected], "a gradient is absent in only one"
    for ours, eagers in (pair for pair in zip(actual, expected) if pair[0] is not None):
        is_finite = eagers.isfinite()
        torch.testing.assert_close(ours[is_finite], eagers[is_finite], rtol=1e-3, atol=1e-3)
        assert may_skip_dead_work or not ours[~is_finite].isfinite().any(), "a gradient is finite in ours alone"


def stocks_if_closer(actual, expected, program, learns):
    """Stock raises on a `uint8` mask, forgets that views made under `no_grad` require a gradient, and gives the losers
    of Python's `max` a gradient of zeros."""

    def summary(result):
        if isinstance(result, Exception):
            return type(result)
        return result[0]["requires grad"], [each is None for each in result[1]]

    if summary(actual) == summary(expected):
        return expected
    torch._dynamo.reset()
    stock = outcome(torch.compile(program.function(), backend="aot_eager"), program, learns)
    if summary(actual) != summary(stock):
        return expected
    if isinstance(stock, Exception) or isinstance(expected, Exception):
        return stock
    return expected[0] | {"requires grad": stock[0]["requires grad"]}, stock[1]


def compare(program, on_kernels, target="auto"):
    """Returns "on kernels", "batched", "left" or "raised"."""
    function, learns = program.function(), program.learns
    expected = outcome(function, program, learns)
    if learns and "modified by an inplace operation" in str(expected):  # Eager cannot differentiate its own writes.
        learns, expected = False, outcome(function, program, False)
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="jagfuse", options={"target": target})
    with (
        only_our_kernels() if on_kernels else without_inductor(),
        torch._inductor.config.patch(fallback_random=True),
        records.compilations() as journals,
        records.retries() as retries,
        watch.launches() as kernels,
    ):
        actual = outcome(compiled, program, learns)
    was_batched = any(journal.rewrites for journal in journals) and not any(journal.declined for journal in journals)
    if not any(finding.pass_name == "batch" for journal in journals for finding in journal.rewrites):
        expected = stocks_if_closer(actual, expected, program, learns)
    if isinstance(expected, Exception):
        assert isinstance(actual, type(expected) if was_batched else Exception), f"{expected!r}, but got {actual!r}"
        return "raised"
    if isinstance(actual, Exception):
        raise actual
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-3, atol=1e-3, equal_nan=True)
    skips = any(
        "gate" in journal.stages[-1].code or len(journal.rewrites) > 1 for journal in journals if journal.stages
    )
    assert_same_gradients(actual[1], expected[1], skips)
    return "left" if retries or not was_batched else "on kernels" if kernels else "batched"


def run(numbers, kernel_share, target="auto", device="cpu", **kind):
    """A long run goes on after a fault, to show every kind at once."""
    tally, faults = collections.Counter(), []
    for number in numbers:
        program = Program(number, device, **kind)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                tally[compare(program, number % kernel_share == 0, target)] += 1
        except Exception as error:
            tally["faulty"] += 1
            faults.append(error)
            print(f"\nprogram {number}, learns={program.learns}\n{program.source}\n{error!r:.600}", flush=True)
    print(dict(tally))
    if faults:
        raise faults[0]
    return tally


def test_a_few_random_loops_equal_eager():
    tally = run(range(16), 2)
    assert tally["on kernels"] >= 4
    assert tally["on kernels"] + tally["batched"] > tally["left"]


def test_a_few_random_loops_with_state_equal_eager():
    tally = run(range(20), 5, state=1)
    assert tally["on kernels"] + tally["batched"] > tally["left"]


@pytest.mark.exhaustive
def test_random_loops_equal_eager():
    tally = run(range(FIRST, FIRST + PROGRAMS), KERNEL_SHARE)
    assert tally["on kernels"] > PROGRAMS / KERNEL_SHARE / 3
    assert tally["on kernels"] + tally["batched"] > max(2 * tally["left"], PROGRAMS / 2)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["triton"])
@pytest.mark.parametrize("part", range(8 if torch.cuda.is_available() else 1))
def test_random_loops_on_triton(part, target, device):
    assert run(range(100 + 8 * part, 108 + 8 * part), 1, target, device)["on kernels"]
