"""The pass that groups lookups: each rewrite beside a near miss, and both equal to eager."""

import pytest
import torch
import torch.nn.functional as F
from pass_support import assert_as_eager, learning
from support import assert_same, observe, without_inductor
from table_support import QuickBackend, bags_of
from torch import nn

import jagfuse
from jagfuse.ir.diagnostics import Journal
from jagfuse.ir.tables import Plan, lookup_tables
from jagfuse.kernels import watch
from jagfuse.passes.pipeline import run_passes

pytestmark = pytest.mark.slow

ROWS, WIDTH = 30, 8


def compare(function, *calls, target="auto", **settings):
    """Each of `calls` is a tuple of arguments. Returns the backend, which has seen the graphs with gradients on."""
    for grad in (False, True):
        torch._dynamo.reset()
        backend = QuickBackend(target)
        compiled = torch.compile(function, backend=backend, fullgraph=True, **settings)
        weights = [p for p in function.parameters() if p.requires_grad] if isinstance(function, nn.Module) else ()
        for args in calls:
            assert_same(observe(compiled, args, grad, weights), observe(function, args, grad, weights))
    return backend


def two_tables(batch=5, size=3):
    ids = torch.randint(0, ROWS, (2, batch, size))
    return torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH), ids[0].clone(), ids[1].clone()


def bag(ids, table, **settings):
    return F.embedding_bag(ids, table, **{"mode": "sum"} | settings)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleDict(
            {
                "words": nn.EmbeddingBag(ROWS, 8, mode="mean", padding_idx=-1, include_last_offset=True),
                "shops": nn.EmbeddingBag(ROWS + 1, 3, mode="max", include_last_offset=True),
                "goods": nn.EmbeddingBag(ROWS + 2, 20, mode="sum", include_last_offset=True),
            }
        )
        self.user, self.top = nn.Embedding(ROWS, 4, padding_idx=0), nn.Linear(45, 2)

    def forward(self, dense, user, features, weights):
        words, shops, goods = self.bags.values()
        pooled = [words(*features[0]), shops(*features[1]), goods(*features[2], weights), words(*features[1])]
        return self.top(torch.cat([dense.relu(), *pooled, self.user(user % ROWS)], 1))

    @staticmethod
    def inputs(batch, device="cpu"):
        features = [bags_of(ROWS, batch, device=device) for _ in range(3)]
        dense, user = torch.randn(batch, 2, device=device), torch.randint(0, 999, (batch,), device=device)
        return dense, user, features, torch.randn(len(features[2][0]), device=device)


def test_a_model_with_mixed_tables_has_one_kernel_for_any_batch(target, device):
    model = Mixed().to(device)
    compiled = torch.compile(model, backend="jagfuse", options={"target": target}, dynamic=True)
    for batch in (6, 11):
        args, weights = Mixed.inputs(batch, device), list(model.parameters())
        assert_same(observe(compiled, args, True, weights), observe(model, args, True, weights))
    report = jagfuse.explain(compiled, *args)
    assert [kernel.name for kernel in report.kernels if "lookup" in kernel.name] == ["lookup_tables"]
    assert {finding.reason for finding in report.rewrites} == {"5 lookups in 4 tables became one kernel"}


@pytest.mark.parametrize("target", ["cpp", "aten"])
def test_sizes_may_change_between_calls(target):
    backend = compare(Mixed(), *(Mixed.inputs(batch) for batch in (4, 7, 1)), target=target)
    assert backend.groups[0] == backend.groups[-1] == [5]


def test_a_bad_index_names_the_parameter():
    model, args = Mixed(), Mixed.inputs(9)
    args[2][2][0][4] = ROWS + 2
    with pytest.raises(IndexError, match=r"table 'bags.goods.weight': index 32 at position 4"):
        torch.compile(model, backend=QuickBackend())(*args)


JOINS = {
    "cat": (lambda a, b: torch.cat([a, b], -1), [2]),
    "stack": (lambda a, b: torch.stack([a, b], dim=1), [2]),
    "unsqueezed": (lambda a, b: torch.cat([a[:, None], b.unsqueeze(1)], 1), [2]),
    "widened": (lambda a, b: torch.cat([a.double(), b], 1), [2]),
    "beside a dense block": (lambda a, b: torch.stack([torch.ones(a.shape), a, b], 1), [2]),
    "shape asked for": (lambda a, b: torch.cat([a, b], 1) + torch.ones_like(a).sum(), [2]),
    "written afterwards": (lambda a, b: torch.cat([a, b], 1).relu_(), [2]),
    "with a gap": (lambda a, b: torch.cat([a, torch.ones(5, 1), b], 1), [1, 1]),
    "along the batch": (lambda a, b: torch.cat([a, b]), [1, 1]),
    "interleaved": (lambda a, b: torch.stack([a, b], 2), [1, 1]),
    "narrowed": (lambda a, b: torch.cat([a.half().float(), b], 1), [1, 1]),
    "also returned": (lambda a, b: (torch.cat([a, b], 1), a), [1, 1]),
    "twice": (lambda a, b: torch.cat([a, b, a], 1), [1, 1]),
    "written before": (lambda a, b: (a.mul_(2), torch.cat([a, b], 1))[1], [1, 1]),
    "summed in place": (lambda a, b: a.add_(b), [1, 1]),
}


@pytest.mark.parametrize(("join", "results"), JOINS.values(), ids=JOINS)
def test_lookups_are_written_into_a_join_only_where_they_land_side_by_side(join, results):
    backend = compare(lambda u, v, i, j: join(bag(i, u), bag(j, v, mode="mean")), two_tables())
    assert backend.groups == [results]


def test_sequence_embeddings_are_joined_on_their_last_axis():
    def function(u, v, i, j):
        return torch.cat([F.embedding(i, u), F.embedding(j.T.contiguous().T, v)], -1), F.embedding(i[0, 0], v)

    assert compare(function, two_tables(), two_tables(7, 4)).groups == [[2, 1]] * 2


def changed_between_casts(rows, mask):
    wide = mask[..., None].expand(rows.shape).double()
    wide[..., 0] = 3
    return (rows * wide.float()).sum(1)


POOLINGS = {
    "sum": (lambda rows, mask: rows.float().sum(1), "none"),
    "mean": (lambda rows, mask: rows.mean(dim=-2, keepdim=True), "none"),
    "product": (lambda rows, mask: (mask[..., None] * rows).sum(1) / mask.sum(1, keepdim=True), "scale"),
    "expanded": (lambda rows, mask: (rows * mask.unsqueeze(-1).expand(rows.size())).sum(1), "scale"),
    "expanded and cast": (lambda rows, mask: (rows * mask.unsqueeze(-1).expand_as(rows).float()).sum(1), "scale"),
    "matmul": (lambda rows, mask: mask.float()[:, None] @ rows, "scale"),
    "einsum": (lambda rows, mask: torch.einsum("bl,bld->bd", mask.float(), rows), "scale"),
    "masked_fill": (lambda rows, mask: rows.masked_fill(~mask[..., None], 0).sum(1), "mask"),
    "where": (lambda rows, mask: torch.where(mask[..., None], rows, 0.0).sum(1), "mask"),
    "filled with ones": (lambda rows, mask: rows.masked_fill(~mask[..., None], 1).sum(1), None),
    "over the width": (lambda rows, mask: (rows * mask[..., None]).sum(2), None),
    "mask for each column": (lambda rows, mask: (rows * (mask[..., None] * torch.arange(WIDTH))).sum(1), None),
    "keywords": (lambda rows, mask: torch.sum(input=torch.mul(other=rows, input=mask[..., None]), axis=[-2]), "scale"),
    "where by keyword": (lambda rows, mask: rows.where(other=0, condition=mask[..., None]).sum(1), "mask"),
    "bytes": (lambda rows, mask: (rows * (mask.byte() * 200)[..., None]).sum(1), "scale"),
    "rows as the fill": (lambda rows, mask: torch.where(mask[..., None], 0, rows).sum(1), None),
    "summed in another type": (lambda rows, mask: rows.sum(1, dtype=torch.float64), None),
    "negated mask": (lambda rows, mask: (rows * (mask * 1j).conj().imag[..., None]).sum(1), None),
    "mask changed between casts": (changed_between_casts, None),
    "rows used again": (lambda rows, mask: (rows * mask[..., None]).sum(1) + rows[:, 0], None),
}


@pytest.mark.parametrize(("pool", "weighting"), POOLINGS.values(), ids=POOLINGS)
def test_pooling_after_an_embedding_joins_the_lookup(pool, weighting):
    u, v, i, j = two_tables()
    u[0], i[:3, 2] = torch.nan, 0  # Multiplying by the mask keeps this NaN, and selecting drops it.
    backend = compare(lambda u, v, i, j: (pool(F.embedding(i, u, padding_idx=1), i != 0), bag(j, v)), (u, v, i, j))
    (feature,) = (feature for feature in backend.plans[0].features if feature.reads_padding)
    assert feature.weighting == (weighting or "none")
    assert backend.plans[0].features.index(feature) == 0
    assert backend.shapes[0][0][0] == (15 if weighting is None else 5)


def test_attention_weights_get_their_gradient():
    def function(u, v, i, j):
        return (F.embedding(i, u) * F.embedding(j, v)[..., :1].softmax(1)).sum(1)

    assert compare(function, two_tables()).plans[-1].features[0].weighting == "scale"


def reshaped_under_no_grad(u, v, i, j):
    first, second = bag(i, u), bag(j, v)
    with torch.no_grad():
        first = first.view(5, WIDTH)
    return torch.cat([first, second], 1)


def joined_outside_inference_mode(u, v, i, j):
    with torch.inference_mode():
        first, second = bag(i, u), bag(j, v)
    return torch.cat([first, second], 1)


def pooled_under_no_grad(u, v, i, j):
    rows, other = F.embedding(i, u), bag(j, v)
    with torch.no_grad():
        pooled = rows.sum(1)
    return pooled * other


def joined_channels_last(u, v, i, j):
    rows = (F.embedding(ids[:, :2, None].expand(5, 2, 2), table) for ids, table in ((i, u), (j, v)))
    return torch.cat([each.contiguous(memory_format=torch.channels_last) for each in rows], 3)


SPELLINGS = {
    "table first": lambda u, v, i, j: torch.concatenate([torch.embedding(u, i), torch.embedding(v, j, 2)], axis=-1),
    "bag operator": lambda u, v, i, j: torch.embedding_bag(u, i[0], torch.arange(2), mode=1)[0],
    "its own mask": lambda u, v, i, j: ((rows := F.embedding(i, u[:, :1])) * rows).sum(1) + bag(j, v),
    "its own weights": lambda u, v, i, j: (rows := F.embedding(i[:, :1], u[:, :1])).bmm(rows)[:, 0] + bag(j, v),
    "no ids to average": lambda u, v, i, j: F.embedding(i[:, :0], u).mean(1),
    "pooled under no_grad": pooled_under_no_grad,
    "one result unused": lambda u, v, i, j: bag(i, u) * bag(j, v).detach(),
    "joined into a buffer": lambda u, v, i, j: torch.cat(
        [bag(i, u).detach(), bag(j, v).detach()], 1, out=torch.empty(0)
    ),
    **{each.__name__: each for each in (reshaped_under_no_grad, joined_outside_inference_mode, joined_channels_last)},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_grouped_lookup_has_eagers_layout_mode_and_gradients(name):
    def make():
        return learning(ROWS, WIDTH), learning(ROWS, WIDTH), *two_tables()[2:]

    with without_inductor():
        assert_as_eager(SPELLINGS[name], make, "tables", rewrites=True)


def chained(u, v, i, j):
    return bag(bag(i, u).argmax(1, keepdim=True), v)


def table_written_between(u, v, i, j):
    first = bag(i, u.detach())
    u.detach().mul_(2)
    return first + bag(j, u.detach())


def ids_written_between(u, v, i, j):
    first = bag(i, u.detach())
    i.add_(1).remainder_(ROWS)
    return first + bag(i, v)


def other_ids_written_between(u, v, i, j):
    total = bag(i, u)
    total += 1
    j[j > 9] = 0
    total += bag(j, v)
    return total


def frozen_ids_written_afterwards(u, v, i, j):
    total = bag(i, u.detach()) + bag(j, v)
    i.zero_()
    return total


def one_without_gradient(u, v, i, j):
    with torch.no_grad():
        frozen = bag(i, u) * 2 + 1
    return frozen * bag(j, v)


def under_autocast(u, v, i, j):
    with torch.autocast("cpu", torch.bfloat16):
        before = u @ v.T
        joined = torch.cat([bag(i, u), bag(j, v)], 1)
        after = joined @ joined.T
    return before.float().sum().sign(), after.dtype == torch.bfloat16, joined @ joined.T


def in_inference_mode(u, v, i, j):
    with torch.inference_mode():
        return torch.cat([bag(i + 0, u), bag(j * 1, v)], 1) * 2 + 1


@pytest.mark.parametrize(
    ("function", "groups"),
    [
        (chained, [[1], [1]]),
        (table_written_between, [[1], [1]]),
        (ids_written_between, [[1], [1]]),
        (other_ids_written_between, [[1, 1]]),
        (frozen_ids_written_afterwards, [[1, 1]]),
        (one_without_gradient, [[1], [1]]),
        (under_autocast, [[2]]),
        (in_inference_mode, [[2]]),
    ],
)
def test_lookups_do_not_move_across_what_they_depend_on(function, groups):
    assert compare(function, two_tables()).groups == groups


def test_random_ops_keep_their_order():
    def function(u, v, i, j):
        first = F.dropout(bag(i, u))
        return first + bag(j, v, per_sample_weights=torch.rand(j.shape))

    args, results, backend = two_tables(), [], QuickBackend()
    for call in (function, torch.compile(function, backend=backend)):
        torch.manual_seed(1)
        results.append(call(*args))
    assert_same(*results)
    assert backend.groups == [[1], [1]]


def test_max_norm_stays_between_its_neighbours():
    def function(u, v, i, j):
        return bag(i, u), bag(j, u, max_norm=0.5), bag(i, u)

    args, backend = two_tables(), QuickBackend()
    assert_same(observe(torch.compile(function, backend=backend), args, False), observe(function, args, False))
    assert backend.groups == [[1], [1]]
    assert "max_norm" in backend.journal.declined[0].reason


@pytest.mark.parametrize(
    ("lookup", "reason"),
    [
        (lambda u, i: F.embedding(i, u, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda u, i: bag(i % WIDTH, u.T), "not contiguous"),
        (lambda u, i: bag(i, u).unsqueeze_(0), "in place"),
        (lambda u, i: bag(i, u, per_sample_weights=(i * 1j).conj().imag), "negated"),
    ],
)
def test_what_cannot_be_grouped_is_left_with_a_reason(lookup, reason):
    backend = compare(lambda u, v, i, j: lookup(u, i), two_tables())
    assert not backend.plans
    assert reason in backend.journal.declined[0].reason


def test_sparse_frozen_and_unused_tables_get_the_gradients_that_eager_gives():
    def gradients(wrap):
        torch.manual_seed(0)
        bags = [nn.EmbeddingBag(ROWS, WIDTH, sparse=t == 0).requires_grad_(t != 2) for t in range(4)]
        results = wrap(lambda ids: [bag(ids) for bag in (*bags, bags[0])])(torch.randint(0, ROWS, (5, 3)))
        sum(results[k].square().sum() for k in (0, 1, 2, 4)).backward()
        layouts = [None if bag.weight.grad is None else bag.weight.grad.layout for bag in bags]
        return [x.requires_grad for x in results], layouts, [bag.weight.grad.to_dense() for bag in bags[:2]]

    backend = QuickBackend()
    actual, expected = gradients(lambda f: torch.compile(f, backend=backend)), gradients(lambda f: f)
    assert backend.groups == [[1] * 5]
    assert (
        actual[:2] == expected[:2] == ([True, True, False, True, True], [torch.sparse_coo, torch.strided, None, None])
    )
    assert_same(actual[2], expected[2])


def test_an_exported_graph_is_grouped():
    model, args = Mixed(), Mixed.inputs(6)
    module = torch.export.export(model, args).module()
    run_passes(module, Journal())
    (call,) = module.graph.find_nodes(op="call_function", target=lookup_tables)
    assert len(Plan.of(call.args[0]).features) == 5
    assert_same(module(*args), model(*args))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("pooled", [True, False], ids=["EmbeddingBagCollection", "EmbeddingCollection"])
def test_torchrec_collections_run_unmodified(pooled, fullgraph):
    torchrec = pytest.importorskip("torchrec")
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    tables = [config(ROWS, WIDTH, name, feature_names=list(name)) for name in ("a", "bc")]
    collection = (torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection)(tables)

    def model(features):
        found = collection(features)
        return found.values().tanh() * 2 if pooled else [found[key].values().tanh() * 2 for key in "abc"]

    compiled, weights = torch.compile(model, backend="jagfuse", fullgraph=fullgraph), list(collection.parameters())

    def run(call, ids, offsets):
        return observe(
            lambda: call(torchrec.KeyedJaggedTensor(list("abc"), ids, lengths=offsets.diff())), (), True, weights
        )

    for batch in (bags_of(ROWS, 3 * 6), bags_of(ROWS, 3 * 9)):
        assert_same(run(compiled, *batch), run(model, *batch))
        with watch.launches() as kernels, torch.profiler.profile() as profile:
            run(compiled, *batch)
        assert "lookup_tables" in [kernel.name for kernel in kernels]
        assert not [event.name for event in profile.events() if "aten::" in event.name and "embedding" in event.name]


@pytest.mark.parametrize("region", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_bad_id_inside_a_region_leaves_the_modes_as_they_were(region):
    tables = [nn.EmbeddingBag(5, 4) for _ in range(2)]

    def function(ids):
        with region():
            return torch.cat([table(ids) for table in tables], 1)

    with pytest.raises(IndexError, match="table") as caught:
        torch.compile(function, backend="jagfuse")(torch.tensor([[1, 5]]))
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    assert modes == (True, False, False), caught
