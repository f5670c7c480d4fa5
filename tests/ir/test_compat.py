"""What jagfuse takes each private name of torch to do. Ranks test `distributed`, and kernels test handles."""

import ctypes

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from jagfuse.ir.compat import (
    autograd,
    dispatch,
    export,
    graphs,
    inductor,
    modules,
    operators,
    runtime,
    symbolic,
    targets,
    tensors,
)
from jagfuse.ir.jagged import ops, take


def test_operators():
    assert operators.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    assert (operators.operator_behind(take), operators.operator_behind(len)) == (ops.take.default, len)
    histograms = torch.vmap(lambda row: torch.histc(row, 2))
    with operators.without_vmap_fallback(), pytest.raises(RuntimeError, match="fallback"):
        histograms(torch.ones(2, 3))
    with pytest.warns(UserWarning, match="batching rule"):
        assert histograms(torch.ones(2, 3)).shape == (2, 2)


def test_dispatch():
    with dispatch.FakeTensorMode() as mode:
        assert dispatch.current_fake_mode() is mode
        assert dispatch.is_fake(torch.ones(1))
        with dispatch.without_modes():
            assert not dispatch.is_fake(torch.ones(1))
    base = torch.ones(2)
    for switch in (dispatch.without_view_tracking, dispatch.below_autograd):
        with switch():
            assert not tensors.has_base(base.view(2))
    with torch.autocast("cpu"), dispatch.without_autocast():
        assert (base[None] @ base[:, None]).dtype == torch.float32


def test_symbols():
    env = ShapeEnv()
    first, second = env.create_unbacked_symint(), env.create_unbacked_symint()
    assert symbolic.is_integer_from_data(first.node.expr)
    assert not symbolic.is_integer_from_data(env.create_unbacked_symfloat().node.expr)
    symbolic.rename_symbol(env, second.node.expr, first.node.expr)
    assert second.node.expr == first.node.expr


def test_targets_are_what_dynamo_puts_in_a_graph():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            y = x.data + 1
        with torch.inference_mode():
            return y * 2

    found = set()
    torch.compile(
        function, backend=lambda module, _: found.update(each.target for each in module.graph.nodes) or module
    )(torch.ones(2))
    switches = (
        targets.enter_autocast,
        targets.exit_autocast,
        targets.enter_inference_mode,
        targets.exit_inference_mode,
    )
    assert {targets.set_grad_enabled, targets.get_data, *switches} <= found


def test_tensors():
    base = torch.zeros(4)
    view = base[1:].add_(1)
    assert (tensors.version_of(base), tensors.has_base(view), tensors.has_base(base)) == (1, True, False)
    assert tensors.storage_id(view) == tensors.storage_id(base) != tensors.storage_id(base.clone())
    tensors.set_version(base, 7)
    assert tensors.version_of(view) == 7
    sparse = torch.sparse_coo_tensor([[2, 2]], [1.0, 3.0], check_invariants=True)
    assert [part.tolist() for part in tensors.sparse_parts(sparse)] == [[[2, 2]], [1.0, 3.0]]
    assert not tensors.has_storage(sparse)
    nested = torch.nested.nested_tensor_from_jagged(base, torch.tensor([0, 1, 4]))
    assert (tensors.nested_values(nested).shape, tensors.ragged_dim(nested)) == ((4,), 1)


def test_autograd():
    leaf, heir, first = (
        torch.ones(1, requires_grad=True),
        torch.ones(1, requires_grad=True),
        autograd.next_node_number(),
    )
    assert autograd.node_number((leaf * 2).grad_fn) == first
    assert not modules.has_gradient_hooks(leaf)
    leaf.register_hook(abs), leaf.register_post_accumulate_grad_hook(print)
    modules.copy_gradient_hooks(leaf, heir)
    assert (autograd.gradient_hooks(heir), autograd.accumulation_hooks(heir)) == ([abs], [print])
    with torch.autograd.graph.disable_saved_tensors_hooks("off"):
        assert not autograd.allows_saved_tensor_hooks()
    assert not autograd.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert autograd.has_saved_tensor_hooks()


def test_modules():
    module = nn.Linear(1, 1)
    module.register_buffer("scale", torch.ones(1), persistent=False)
    assert [set(each) & {"in_features", "bias", "scale"} for each in modules.registries(module)] == [
        *({"in_features"}, {"bias"}, {"scale"}, set())
    ]
    assert (modules.unsaved_buffers(module), modules.has_hooks(module)) == ({"scale"}, False)
    module.register_state_dict_pre_hook(print)
    compiled = torch.compile(module, backend="eager")
    assert (modules.has_hooks(module), modules.is_compiled(compiled), modules.is_compiled(module)) == (
        True,
        True,
        False,
    )
    assert modules.uncompiled(compiled) is module


def test_graphs():
    graph = fx.Graph()
    node = graph.call_function(abs, (1,))
    graphs.retarget(node, "call_function", round)
    assert [graph.find_nodes(op="call_function", target=each) for each in (abs, round)] == [[], [node]]
    graph.erase_node(node)
    assert graphs.is_erased(node)


def test_run_time():
    assert not runtime.is_watched()
    for watcher in (torch.profiler.profile(), dispatch.FakeTensorMode()):
        with watcher:
            assert runtime.is_watched()
    assert inductor.boxed(max)([1, 2]) == 2
    tensor = nn.Parameter(torch.ones(1))
    address = ctypes.c_int64.from_address(id(tensor) + runtime.implementation_offset())
    assert address.value == runtime.implementation_of(tensor)


def test_export():
    shape_env = ShapeEnv()
    with export.exporting(), export.with_sizes_from_zero(), dispatch.FakeTensorMode(shape_env=shape_env) as mode:
        assert torch.compiler.is_exporting()
        with dispatch.without_modes():
            size = mode.from_tensor(torch.ones(5), static_shapes=False).shape[0]
    with export.without_guards_on(lambda answer: answer.rel_op == "!="):
        assert bool(size != 1) and not size == 0 and bool(size < 9)  # noqa: SIM201
    assert [each.expr for each in shape_env.guards] == [size.node.expr < 9] and not torch.compiler.is_exporting()

    module = nn.Linear(2, 2)
    modules.sharing_state(module).bias = None
    assert module.bias is None
