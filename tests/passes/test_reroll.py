import pytest
import torch
from pass_support import assert_as_eager, learning
from support import assert_batched, assert_left, assert_same, observe, ragged, without_inductor

import jagfuse
from jagfuse.ir.diagnostics import Journal
from jagfuse.passes.reroll import reroll

UNLIFTED = {"options": {"lift": False}, "fullgraph": True}


@pytest.fixture(autouse=True)
def reference_ops():
    with without_inductor():
        yield


def sourceless(*lines):
    namespace = {"torch": torch}
    exec("def f(values, lengths, offsets, x):\n " + "\n ".join(lines), namespace)
    return namespace["f"]


def arguments():
    return *ragged([2, 1, 5, 3, 4]), torch.randn(5, 4)


@pytest.mark.parametrize(
    "lines",
    [
        ["return torch.stack([row.softmax(0) @ values.T for row in x], 1)"],
        ["return torch.stack([values[offsets[i] : offsets[i + 1]].sum(0) for i in range(len(x))])"],
        ["edges = offsets.tolist()", "return torch.cat([values[a:b] * w for a, b, w in zip(edges, edges[1:], x)])"],
        ["return torch.cat([row * x[i] for i, row in enumerate(values.split(lengths.tolist()))])"],
        ["return torch.stack([row.mean(0) for row in values.split([2, 1, 5, 3, 4])])"],
        ["return torch.stack([values[3 * i : 3 * i + 3].exp() for i in range(5)])"],
        ["return torch.stack([(x[i : i + 1] * values).sum(0) + x[i : i + 1].squeeze() for i in range(5)])"],
        [
            "out = torch.empty_like(x)",
            "for i in range(len(x)): out[i] = values[offsets[i].item() : offsets[i + 1].item()].sum(0)",
            "return out",
        ],
        ["for i, _ in enumerate(x): x[i] -= (lengths[i] > 2) * 10.0", "return x.sum(1)"],
    ],
)
def test_unrolled_loop_without_source_is_batched(lines):
    assert_batched(sourceless(*lines), arguments(), passes=["reroll"], **UNLIFTED)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (
            ["h, out = x[0] * 2, []", "for row in x: h = (h + row).tanh(); out.append(h)", "return torch.stack(out)"],
            "carried",
        ),
        (["return torch.stack([row * (0.5 if i == 2 else 2.0) for i, row in enumerate(x)])"], "same operations"),
        (["for i, j in enumerate([0, 1, 1, 4, 2]): x[j] = values[i].exp()", "return x * 1"], "same place"),
        (["return torch.stack([(values[i : i + n] * x).sum(0) for i, n in enumerate([5, 1, 5, 1])])"], "sizes of two"),
        (
            [
                "out = []",
                "for row in x: out.append(row * values[0]); values.mul_(len(out) / 2)",
                "return torch.stack(out)",
            ],
            "same operations",
        ),
    ],
)
def test_near_miss_is_left(lines, reason):
    assert not assert_left(sourceless(*lines), arguments(), reason, **UNLIFTED).rewrites


def test_a_loop_over_weights_is_not_reported():
    weights = [torch.randn(4, 4) for _ in range(3)]
    function = torch.compile(
        lambda x: torch.stack([x[i] @ w for i, w in enumerate(weights)]), backend="jagfuse", **UNLIFTED
    )
    x = torch.randn(3, 4)
    assert_same(function(x), torch.stack([row @ w for row, w in zip(x, weights)]))
    report = jagfuse.explain(function, x)
    assert not report.rewrites
    assert not report.declined


def test_exported_graph():
    class Rows(torch.nn.Module):
        def forward(self, x):
            return torch.stack([(x[i] - x[i].mean()).relu() for i in range(len(x))])

    args, journal = (torch.randn(6, 4),), Journal()
    module = torch.export.export(Rows(), args).module()
    before = len(module.graph.nodes)
    reroll(module, journal)
    module.recompile()
    assert len(journal.rewrites) == 1
    assert len(module.graph.nodes) < before
    assert_same(observe(module, args), observe(Rows(), args))


def images():
    return (learning(6, 3, 2, 2).detach().contiguous(memory_format=torch.channels_last).requires_grad_(),)


def thrice(work, join=torch.stack):
    return lambda x: join([work(x, 0), work(x, 1), work(x, 2)])


def joined_under_no_grad(x):
    rows = [x[0].exp(), x[1].exp(), x[2].exp()]
    with torch.no_grad():
        joined = torch.stack(rows)
    return joined * x[0]


def cut_under_no_grad(x):
    with torch.no_grad():
        rows = x.unbind()
    return torch.stack([row.exp() for row in rows]) * x


def run_under_no_grad(x):
    rows = x.unbind()
    with torch.no_grad():
        joined = torch.stack([row.exp() for row in rows])
    return joined * x


def computed_under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        rows = [x[i] @ x[i] for i in range(3)]
    return torch.cat([row @ row for row in map(torch.Tensor.float, rows)])


def joined_into_a_buffer(x):
    buffer = torch.zeros(3, 3, 2, 2)
    torch.stack([x[i].detach().exp() for i in range(3)], out=buffer)
    return buffer


def written_by_the_iteration_before(x):
    rows, out = [x[i].detach() * 2 for i in range(4)], []
    for i in range(3):
        rows[i + 1].add_(1)
        out.append(rows[i] * rows[i + 1])
    return torch.stack(out)


def one_total_collected_thrice(x):
    total = x[0].detach().clone()
    return torch.stack([total.add_(x[i].detach()) for i in range(3)])


REROLLED = {
    "channels last": thrice(lambda x, i: x[2 * i : 2 * i + 2] * 2, torch.cat),
    "keywords": thrice(
        lambda x, i: torch.select(input=x, index=i, dim=-4).exp(), lambda rows: torch.stack(tensors=rows)
    ),
    "narrowed": thrice(lambda x, i: torch.narrow(x, start=i, length=2, dim=0).logsumexp(axis=0)),
    "open start": lambda x: torch.cat([x[:2].exp(), x[2:4].exp(), x[4:6].exp()], -1),
    "under no_grad": run_under_no_grad,
    "one total collected thrice": one_total_collected_thrice,
}
UNROLLED = {
    "read by address": thrice(lambda x, i: torch.as_strided_copy(x[i], (2, 2), (1, 2), 0)),
    "equal numbers of other types": thrice(lambda x, i: x[i].long() * ((x > 0).long() * [1, 1.0, 1][i]).sum()),
    "zeros of either sign": thrice(lambda x, i: x[i] + 1 / (x.detach().abs() * [0.0, -0.0, 0.0][i]).amax(0)),
    **{
        function.__name__: function
        for function in (
            *(joined_under_no_grad, cut_under_no_grad, computed_under_autocast, joined_into_a_buffer),
            written_by_the_iteration_before,
        )
    },
}


@pytest.mark.parametrize("name", [*REROLLED, *UNROLLED])
def test_a_loop_is_rerolled_only_where_that_is_proved(name):
    assert_as_eager((REROLLED | UNROLLED)[name], images, "reroll", rewrites=name in REROLLED, **UNLIFTED)


@pytest.mark.parametrize("checked", [[0], [2], [0, 1, 2]])
@pytest.mark.falls_back
def test_the_users_check_in_any_iteration_is_kept(checked):
    def function(values, ends):
        rows = []
        for i in range(3):
            end = ends[i].item()
            if i in checked:
                torch._check(end <= 5)
            rows.append(values[:end].sum(0))
        return torch.stack(rows)

    assert_as_eager(function, lambda: (learning(9, 2), torch.tensor([2, 5, 4])), "reroll", rewrites=True, **UNLIFTED)
    with pytest.raises(RuntimeError, match="Expected cond to be True"):
        torch.compile(function, backend="jagfuse", **UNLIFTED)(learning(9, 2), torch.tensor([7, 5, 7]))


def test_a_check_on_constant_bounds_is_made_once_while_compiling():
    report = assert_batched(REROLLED["channels last"], images(), passes=["reroll"], **UNLIFTED)
    assert "require" not in report.stages[-1].code


@torch.library.custom_op("reroll::no_vmap_rule", mutates_args=())
def no_vmap_rule(row: torch.Tensor) -> torch.Tensor:
    return row.flip(0)


no_vmap_rule.register_fake(torch.empty_like)


def test_a_loop_that_batching_leaves_is_not_rerolled_again():
    function, x = thrice(lambda x, i: no_vmap_rule(x[i])), torch.randn(3, 4)
    compiled = torch.compile(function, backend="jagfuse", **UNLIFTED)
    assert_same(compiled(x), function(x))
    assert len(jagfuse.explain(compiled, x).rewrites) <= 1
