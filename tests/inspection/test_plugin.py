"""The passes without the backend, and rules for a user's operators."""

import pytest
import torch
from inspection.programs import Tables, batch, jag
from support import assert_same, observe
from torch import nn

import jagfuse
from jagfuse.passes.batching.rules.table import RULES


class ThroughModules(torch.fx.Tracer):
    def is_leaf_module(self, *_):
        return False


class Rowwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3))

    def forward(self, rows):
        return torch.stack([rows[i].softmax(0) @ self.weight for i in range(5)])


@pytest.mark.parametrize("route", ["export", "core_aten", "program", "symbolic_trace", "make_fx"])
@pytest.mark.parametrize("kind", [Rowwise, Tables])
def test_the_passes_run_on_any_graph_module(kind, route):
    model, given = kind(), torch.randn(5, 3) if kind is Rowwise else torch.randint(10, (5, 2))
    inputs, examples = (given,), ()
    if route == "export":
        module = torch.export.export(model, inputs).module()
    elif route == "core_aten":
        module = torch.export.export(model, inputs).run_decompositions().module()
    elif route == "program":
        module, inputs = torch.export.export(model, inputs).graph_module, (*model.parameters(), given)
    elif route == "make_fx":
        module, examples = torch.fx.experimental.proxy_tensor.make_fx(model, pre_dispatch=True)(given), inputs
    else:
        module, examples = torch.fx.GraphModule(model, ThroughModules().trace(model)), inputs
    report = jagfuse.rewrite(module, examples)
    assert [finding.pass_name for finding in report.rewrites] == ["reroll" if kind is Rowwise else "tables"]
    result = module(*inputs)
    assert_same(result[0] if route == "program" else result, model(given))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.bags = nn.ModuleList(nn.EmbeddingBag(4, 3, padding_idx=padding) for padding in (None, -1, 0))

    def forward(self, rows, ids):
        each = torch.stack([self.layer(row).softmax(0) for row in rows])
        pairs = torch.stack([rows[2 * i : 2 * i + 2].exp().sum(0) for i in range(3)])
        return each, pairs, torch.cat([bag(ids) for bag in self.bags], 1)


@pytest.mark.parametrize("decomposed", [False, True])
def test_exported_slices_and_padding_rows(decomposed):
    model, inputs = Mixed(), (torch.randn(6, 3), torch.tensor([[0, 3], [3, 1], [2, 0]]))
    program = torch.export.export(model, inputs)
    module = (program.run_decompositions() if decomposed else program).module()
    assert [finding.pass_name for finding in jagfuse.rewrite(module).rewrites] == ["reroll", "reroll", "tables"]
    assert_same(
        observe(module, inputs, weights=[module.get_parameter(name) for name, _ in model.named_parameters()]),
        observe(model, inputs, weights=list(model.parameters())),
    )


def test_a_rewritten_graph_has_gradients_and_compiles():
    model, rows = Rowwise(), torch.randn(5, 3)
    module = torch.export.export(model, (rows,)).module()
    assert not jagfuse.rewrite(module, disable=["reroll"]).rewrites
    assert jagfuse.rewrite(module).rewrites
    assert_same(observe(module, (rows,)), observe(model, (rows,)))
    assert_same(jag(module)(rows), model(rows))


def test_rewrite_says_what_it_needs():
    with pytest.raises(TypeError, match="GraphModule"):
        jagfuse.rewrite(Rowwise())
    with pytest.raises(ValueError, match="example_inputs"):
        jagfuse.rewrite(torch.fx.symbolic_trace(Rowwise()))


@torch.library.custom_op("jagfuse_tests::affine", mutates_args=())
def affine(row: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, count: int) -> list[torch.Tensor]:
    return [row * scale + shift, row.sum(0) * count]


affine.register_fake(lambda row, scale, shift, count: [torch.empty_like(row), row.new_empty(row.shape[1:])])


def affine_rule(row, scale, shift, count):
    spread = jagfuse.ops.segment_broadcast(scale.values, row.lengths, row.values.shape[0])
    sums = jagfuse.ops.segment_sum(row.values, row.lengths) * count.values[:, None]
    return jagfuse.Rows(row.values * spread + shift, row.lengths), jagfuse.Rows(sums)


def uses_affine(values, offsets, scales, shift):
    items, sums = [], []
    for i in range(len(offsets) - 1):
        item, total = affine(values[offsets[i] : offsets[i + 1]], scales[i], shift, i)
        items.append(item)
        sums.append(total)
    return torch.cat(items), torch.stack(sums)


@pytest.fixture
def explained(monkeypatch, passes_only):
    def explained(rule):
        monkeypatch.setitem(RULES, affine._opoverload, None)
        if rule:
            jagfuse.batching_rule(affine)(rule)
        arguments, compiled = (*batch(), torch.randn(4, 4), torch.randn(4)), jag(uses_affine)
        assert_same(compiled(*arguments), uses_affine(*arguments))
        return jagfuse.explain(compiled, *arguments)

    return explained


def test_a_rule_gets_ragged_per_row_shared_and_scalar_arguments(explained):
    report = explained(affine_rule)
    assert report.rewrites
    assert not report.declined


def test_with_no_rule_the_operator_runs_row_by_row(explained):
    report = explained(None)
    assert "affine.default, which runs row by row" in report.rewrites[0].reason
    assert not report.declined


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (lambda *_: NotImplemented, "does not cover"),
        (lambda row, *_: (row.values, row.values), "must return Rows"),
        (lambda row, *_: (row, row), "a 2-d torch.float32 tensor, but the operator a 1-d"),
        (lambda row, *_: (jagfuse.Rows(row.values[:, :2], row.lengths), row), "a size of 2, but the operator 4"),
        (lambda row, *_: row, "each of its 2 results"),
        (lambda row, *_: row.valeus, f"raised AttributeError at {__file__}:"),
    ],
)
def test_without_a_usable_rule_the_loop_stays(explained, rule, reason):
    report = explained(rule)
    assert not report.rewrites
    assert reason in report.declined[0].reason


def test_a_rule_is_refused_for_what_cannot_have_one():
    with pytest.raises(TypeError, match="custom_op"):
        jagfuse.batching_rule(torch.tanh)
    with pytest.raises(ValueError, match="changes an argument"):
        jagfuse.batching_rule(torch.ops.aten.add_)
