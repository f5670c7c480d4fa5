import operator

import pytest
import torch
from pass_support import assert_as_eager, assert_close, compiled_outcome, learning, outcome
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
    compiled = torch.compile(chain, backend="jagfuse")
    result = compiled(nested, dense)
    assert [finding.pass_name for finding in jagfuse.explain(compiled, nested, dense).rewrites] == ["nested"]
    assert result.shape[1] == nested.shape[1]
    assert_same((result + nested).values(), by_rows(chain, values, offsets, dense) + values)


def test_tensor_ragged_in_another_dimension_is_left():
    values, _, offsets = ragged(SIZES)
    nested, dense = nested_tensor_from_jagged(values, offsets).transpose(1, 2), torch.randn(1, 1, 1)
    with without_inductor():
        report = jagfuse.explain(operator.mul, nested, dense)
    assert not report.rewrites
    assert "dimension 1" in report.declined[0].reason


def nested_arguments(offsets=(0, 2, 2, 7), total=7):
    return lambda: (learning(total, 4), torch.tensor(offsets), learning(3, 1, 4))


def inside(work):
    return lambda values, offsets, dense: work(nested_tensor_from_jagged(values, offsets), dense)


def values_taken_under_no_grad(rows, dense):
    scaled = rows * dense
    with torch.no_grad():
        frozen = scaled.values()
    return scaled.values() * frozen


def made_under_no_grad(values, offsets, dense):
    with torch.no_grad():
        rows = nested_tensor_from_jagged(values.exp(), offsets)
    return rows * dense


def scaled_under_no_grad(rows, dense):
    with torch.no_grad():
        frozen = rows * dense
    return (frozen + dense) * rows


def changed_in_place(rows, dense):
    scaled = rows.detach() * dense.detach()
    scaled.values().add_(1)
    return scaled


ON_VALUES = {
    "keywords": inside(lambda rows, dense: torch.sub(other=rows, input=dense, alpha=2)),
    "one tensor in two slots": inside(lambda rows, dense: (scaled := rows * dense) * scaled),
    "cast": inside(lambda rows, dense: (rows * dense).double().float() / 3),
    "comparison": inside(lambda rows, dense: rows > dense),
    "narrow integers": inside(lambda rows, dense: (rows * 50).to(torch.int8) * (dense * 50).to(torch.int8)),
    "one row for all": inside(lambda rows, dense: rows * dense[:1]),
    "values taken under no_grad": inside(values_taken_under_no_grad),
    "scaled under no_grad": inside(scaled_under_no_grad),
    "made under no_grad": made_under_no_grad,
}
LEFT = {
    "changed in place": inside(changed_in_place),
    "complex": inside(lambda rows, dense: rows.detach() * torch.complex(dense, dense).detach().conj()),
}


@pytest.mark.parametrize("name", [*ON_VALUES, *LEFT])
def test_work_moves_to_the_values_only_where_that_is_proved(name):
    with without_inductor():
        assert_as_eager((ON_VALUES | LEFT)[name], nested_arguments(), "nested", rewrites=name in ON_VALUES)


@pytest.mark.falls_back
def test_offsets_that_do_not_cover_the_values_are_valid():
    offsets = (1, 2, 2, 7)

    def function(values, offsets, dense):
        scaled = nested_tensor_from_jagged(values.detach(), offsets) * dense.detach()
        return scaled.values()[offsets[0] : offsets[-1]]

    with without_inductor():
        found, passes, retries = compiled_outcome(function, nested_arguments(offsets))
        assert_close(found, outcome(function, nested_arguments(offsets)))
        assert "nested" in passes
        assert "do not cover" in retries[0][1]
        with pytest.raises(jagfuse.UnbatchedLoopError, match="do not cover"):
            compiled_outcome(function, nested_arguments(offsets), options={"strict": True})
