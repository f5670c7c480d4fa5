"""`jagfuse.export`: ATen alone, for any number of rows, and an error wherever that cannot be."""

import io

import pytest
import torch
from deploy_programs import PROGRAMS, Ranker, assert_serves, pieces, request, rows, sums
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import jagfuse
from jagfuse.capture import records

pytestmark = pytest.mark.slow


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_program_of_aten_serves_any_batch(name):
    model, draw = PROGRAMS[name]()
    with records.compilations() as journals:
        program = jagfuse.export(model, draw(7))
    assert name == "keyed" or {"batch", "padding"} & {each.pass_name for each in journals[-1].rewrites}
    graphs = [each.graph for each in program.graph_module.modules()]
    namespaces = {getattr(node.target, "namespace", "aten") for graph in graphs for node in graph.nodes}
    assert namespaces == ({"aten", "higher_order"} if name == "state" else {"aten"})
    assert_serves(reloaded(program), model, draw)


def test_the_weights_keep_their_names_and_the_model_is_left_as_it_was():
    model, args = Ranker().eval(), request(1)
    before = [each.clone() for each in args]
    program = jagfuse.export(torch.compile(model, backend="jagfuse"), args)
    torch.testing.assert_close(dict(program.state_dict), dict(model.state_dict()))
    torch.testing.assert_close([*args], before)
    assert all(type(each) is torch.nn.Parameter for each in model.parameters()) and not any(map(vars, args))
    assert any("deploy_programs.py" in (node.stack_trace or "") for node in program.graph.nodes)
    assert_serves(program.module(), model, request)


def test_a_first_size_of_one_that_is_broadcast_stays_one():
    def scaled(values, lengths, scale):
        return torch.stack([(row * scale).sum(0) for row in pieces(values, lengths)])

    def draw(count):
        return *rows(count), torch.randn(1, 8)

    assert_serves(jagfuse.export(scaled, draw(5)).module(), scaled, draw)


def test_modes_and_checkpoints_leave_plain_operators_and_keep_the_checks():
    weight = torch.randn(8, 8)

    @torch.inference_mode()
    def model(values, lengths):
        with torch.autocast("cpu"):
            return checkpoint(sums, values, lengths, use_reentrant=False) @ weight

    program = jagfuse.export(model, rows(5))
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    for values, lengths in (rows(1), rows(9)):
        torch.testing.assert_close(program.module()(values, lengths), model(values, lengths))
    with pytest.raises(RuntimeError, match="sizes"):
        program.module()(values, lengths + 1)


def test_bad_data_raises():
    served, (values, lengths) = jagfuse.export(sums, rows(5)).module(), rows(3)
    for wrong in (lengths + 1, lengths - 9, lengths + torch.tensor([-20, 20, 0])):
        with pytest.raises(RuntimeError, match=r"lengths|sizes"):
            served(values, wrong)
    served, (ids, *others) = jagfuse.export(Ranker().eval(), request(5)).module(), request(3)
    for wrong in (ids + 50, ids - 50):
        with pytest.raises(RuntimeError, match="out of range"):
            served(wrong, *others)


def test_rows_with_no_items_and_other_strides():
    served, (values, lengths) = jagfuse.export(sums, rows(5)).module(), rows(4)
    for args in ((values[:0], lengths * 0), (values.T.contiguous().T, lengths.repeat_interleave(2)[::2])):
        torch.testing.assert_close(served(*args), sums(*args))


BY_SIZE = {
    "one row": (lambda values, lengths: sums(values, lengths) * (2 if len(lengths) == 1 else 3), 1),
    "many rows": (lambda values, lengths: sums(values, lengths) * (2 if len(lengths) > 10 else 3), 12),
    "squeeze": (lambda values, lengths: sums(values, lengths).squeeze(), 1),
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_a_size_that_would_take_another_branch_raises(name):
    function, count = BY_SIZE[name]
    assert_serves(served := reloaded(jagfuse.export(function, rows(5))), function, rows, counts=(2, 9))
    with pytest.raises((AssertionError, RuntimeError), match=r"Guard failed|Runtime assertion"):
        served(*rows(count))


def test_dynamic_shapes_are_as_in_torch():
    shapes = {"values": {0: Dim("items")}, "lengths": {0: Dim("rows", max=10)}}
    assert_serves(served := jagfuse.export(sums, rows(5), dynamic_shapes=shapes).module(), sums, rows, counts=(1, 10))
    with pytest.raises(AssertionError, match="<= 10"):
        served(*rows(11))
    (shapes := torch.export.ShapesCollection())[(args := rows(5))[0]] = {0: Dim.DYNAMIC}
    assert_serves(served := jagfuse.export(sums, args, dynamic_shapes=shapes).module(), sums, rows, counts=(5, 5))
    with pytest.raises(AssertionError, match="== 5"):
        served(*rows(4))


def test_of_equal_items_the_first_is_the_largest():
    def best(values, lengths):
        return torch.stack([row[:, 0].topk(1).indices for row in pieces(values, lengths)])

    served = jagfuse.export(best, rows(5)).module()
    assert served(torch.tensor([1.0, 2, 2, 5, 5])[:, None].repeat(1, 8), torch.tensor([3, 2])).tolist() == [[1], [0]]


def growing(values, lengths):
    joined = values[:0]
    for row in pieces(values, lengths):
        joined = torch.cat([joined * 2, row])
    return joined


def singular_values(values, lengths):
    return torch.stack([torch.linalg.svdvals(row)[0] for row in pieces(values, lengths)])


def test_a_loop_that_is_not_batched_fails_with_the_reason_of_the_report():
    (finding,) = jagfuse.explain(growing, *(args := rows(5))).declined
    with pytest.raises(jagfuse.UnbatchedLoopError) as caught:
        jagfuse.export(growing, args)
    assert str(finding) in str(caught.value)
    with pytest.raises(jagfuse.UnbatchedLoopError, match=r"test_export.py:\d+: .*svd.* has no batching rule"):
        jagfuse.export(singular_values, args)


def test_what_cannot_be_exported_is_named():
    values, lengths = args = rows(3)
    for model, given, cause in (
        (sums, [*args], "a tuple"),
        (3, args, "a module or a function"),
        (torch.sin, (torch.nested.nested_tensor([values, values[1:]], layout=torch.jagged),), "dense tensors"),
        (lambda *args: [row * 2 for row in pieces(*args)], (values, lengths), "an item for each row"),
    ):
        with pytest.raises(TypeError, match=cause):
            jagfuse.export(model, given)
