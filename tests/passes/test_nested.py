import operator

import pytest
import torch
from support import assert_compiles_for_gpus, assert_same, observe, ragged, without_inductor
from torch.nested import nested_tensor_from_jagged

import jagfuse
from jagfuse.kernels import watch

SIZES = [2, 0, 5, 1]


def by_rows(function, values, offsets, dense):
    return torch.cat([function(row, own) for row, own in zip(values.split(offsets.diff().tolist()), dense)])


def as_argument(compiled):
    return lambda values, offsets, dense: compiled(nested_tensor_from_jagged(values, offsets), dense).values()


@pytest.mark.parametrize(("trailing", "dense_shape"), [((4,), (1, 4)), ((4,), (1, 1)), ((), (1,))])
@pytest.mark.parametrize("op", [operator.add, torch.sub, torch.Tensor.mul, operator.truediv])
def test_arithmetic_in_both_orders(op, trailing, dense_shape):
    def function(rows, dense):
        return op(rows, dense) + op(dense, rows)

    _, _, offsets = ragged(SIZES)
    args = (torch.rand(sum(SIZES), *trailing) + 1, offsets, torch.rand(len(SIZES), *dense_shape) + 1)
    with without_inductor():
        compiled = torch.compile(function, backend="jagfuse")
        assert_same(observe(as_argument(compiled), args), observe(lambda *args: by_rows(function, *args), args))
        assert jagfuse.explain(compiled, nested_tensor_from_jagged(*args[:2]), args[2]).rewrites


def chain(rows, dense):
    return ((rows * dense).tanh() - dense) / 2


@pytest.mark.parametrize("returns_nested", [False, True])
def test_built_inside_is_one_kernel_each_way_and_pads_nothing(returns_nested, target, device):
    def function(values, offsets, dense):
        result = chain(nested_tensor_from_jagged(values, offsets), dense)
        return result if returns_nested else result.values()

    compiled = torch.compile(function, backend="jagfuse", options={"target": target})
    values, _, offsets = ragged(SIZES, device=device)
    args = (values, offsets.int(), torch.randn(len(SIZES), 1, 4, device=device))
    call = (lambda *args: compiled(*args).values()) if returns_nested else compiled
    assert_same(observe(call, args), observe(lambda *args: by_rows(chain, *args), args))
    with (
        watch.launches() as kernels,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        observe(call, args)
    assert [kernel.target for kernel in kernels] == [target] * 2
    assert not [event.name for event in profile.events() if "padded" in event.name]
    assert_compiles_for_gpus(kernels)


def test_result_combines_with_the_input():
    values, _, offsets = ragged(SIZES)
    nested, dense = nested_tensor_from_jagged(values, offsets), torch.randn(len(SIZES), 1, 4)
    result = torch.compile(chain, backend="jagfuse")(nested, dense)
    assert result.shape[1] == nested.shape[1]
    assert_same((result + nested).values(), by_rows(chain, values, offsets, dense) + values)


def test_tensor_ragged_in_another_dimension_is_left():
    values, _, offsets = ragged(SIZES)
    nested, dense = nested_tensor_from_jagged(values, offsets).transpose(1, 2), torch.randn(1, 1, 1)
    with without_inductor():
        report = jagfuse.explain(operator.mul, nested, dense)
    assert not report.rewrites
    assert "dimension 1" in report.declined[0].reason
