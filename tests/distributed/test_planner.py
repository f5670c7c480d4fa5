"""Plans are made, and their traffic is counted, with no other rank."""

import random
import runpy
from pathlib import Path

import pytest
import torch
from table_support import one_rank
from torch import nn

from jagfuse.distributed import ShardedEmbedding, make_plan, shard

GB = 10**9


def bags(*shapes):
    return nn.ModuleList(nn.EmbeddingBag(*shape, device="meta") for shape in shapes)


def kinds(plan):
    return [each.kind for each in plan.tables.values()]


def test_a_plan_prints_its_tables_and_each_ranks_load():
    plan = make_plan(bags((1000, 8), (4000, 8), (10, 2)), 3, {"0": "tables", "1": "columns"}, batch=100, ids_per_bag=2)
    assert str(plan).splitlines() == [
        "table  shape      kind        ranks",
        "0      1,000 x 8  tables      2",
        "1      4,000 x 8  columns     0-2",
        "2      10 x 2     replicated  0-2",
        "",
        "rank  memory   lookups  sent",
        "0-1   48.1 kB  800      12.6 kB",
        "2     64.1 kB  1,400    21.0 kB",
    ]


def test_auto_keeps_tables_whole_splits_the_huge_and_the_hot_and_replicates_the_tiny():
    model = bags(*[(100_000, 64)] * 16, (50_000_000, 64), (100_000, 64), (10, 8))
    plan = make_plan(model, 8, ids_per_bag={"17": 1000})
    assert kinds(plan) == ["tables"] * 16 + ["columns", "rows", "replicated"]
    memory, lookups, _ = zip(*plan.loads, strict=True)
    assert max(memory) < 1.3 * sum(memory) / 8
    assert max(lookups) < 2 * sum(lookups) / 8


@pytest.mark.parametrize("seed", range(10))
def test_auto_fits_whatever_would_fit_by_rows_and_places_every_element(seed):
    draw = random.Random(seed)
    model = bags(*((int(10 ** draw.uniform(0, 7)), draw.choice([1, 7, 64])) for _ in range(draw.randint(1, 30))))
    ranks = draw.randint(1, 40)
    room = max(load.memory for load in make_plan(model, ranks, "rows").loads)
    plan, held = make_plan(model, ranks, memory=room), [0] * ranks
    for each in plan.tables.values():
        parts = [
            torch.empty(each.shape, device="meta")[each.spread.part(each.shape, k)] for k in range(len(each.ranks))
        ]
        assert sum(part.numel() for part in parts) == each.shape[0] * each.shape[1] * (
            ranks if each.kind == "replicated" else 1
        )
        for rank, part in zip(each.ranks, parts, strict=True):
            held[rank] += part.nbytes
    assert held == [load.memory for load in plan.loads]
    assert max(held) <= room


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (
            "tables",
            r"table '1' \(8.0 GB, as 'tables'\) does not fit: .* 6.5 GB \(6,500,000,000 bytes\) more than its 1.5 GB",
        ),
        ("auto", r"table '1' \(8.0 GB, .* does not fit: .* 500.0 MB"),
    ],
)
def test_a_plan_that_cannot_fit_says_which_table_and_by_how_much(kind, message):
    with pytest.raises(ValueError, match=message):
        make_plan(bags((10, 4), (500_000_000, 4)), 4, kind, memory=1.5 * GB)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("table", "'table' is no kind of sharding; the kinds are 'rows', 'tables'"),
        ({"0.weight": "rows"}, "names '0.weight', which is no table of the model; its tables are '0', '1', '2'"),
        ({"0": "rows", "1": "columns"}, "share one weight"),
        ({"1": None}, "table '0' shares its weight with '1.weight'"),
        (dict.fromkeys("012"), "has no nn.EmbeddingBag or nn.Embedding to shard"),
        (make_plan(bags((5, 4), (5, 4)), 2), "made for 2 ranks"),
        (make_plan(bags((6, 4), (6, 4)), 1), r"made for a table '0' of \(6, 4\), but this one is \(5, 4\)"),
        (make_plan(bags(*[(5, 4)] * 4), 1), "names '3'"),
    ],
)
def test_a_bad_plan_is_refused_and_changes_nothing(plan, message):
    model = nn.ModuleList([nn.EmbeddingBag(5, 4), nn.Embedding(5, 4), nn.Embedding(5, 4)])
    model[1].weight = model[0].weight
    with one_rank(), pytest.raises(ValueError, match=message):
        shard(model, plan=plan)
    assert [type(each) for each in model] == [nn.EmbeddingBag, nn.Embedding, nn.Embedding]


@pytest.mark.parametrize(
    "hints", [{"batch": 0}, {"memory": -1}, {"ids_per_bag": float("nan")}, {"ids_per_bag": {"9": 1}}]
)
def test_a_bad_hint_is_refused_by_name(hints):
    with pytest.raises(ValueError, match=next(iter(hints))):
        make_plan(bags((5, 4)), 2, **hints)


def test_only_a_plan_shards_embeddings_and_it_can_leave_one_alone():
    def types(**plan):
        model = nn.ModuleList([nn.EmbeddingBag(5, 4), nn.Embedding(5, 4), nn.Embedding(5, 4, max_norm=1.0)])
        return [type(each) for each in shard(model, **plan)[1:]]

    with one_rank():
        assert types() == [nn.Embedding, nn.Embedding]
        assert types(plan={"2": None}) == [ShardedEmbedding, nn.Embedding]
        with pytest.raises(ValueError, match=r"table '2' has max_norm.* give it None in the plan"):
            types(plan="rows")


@pytest.fixture
def traffic():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "sharded_traffic.py"))


@pytest.mark.slow
def test_under_auto_the_busiest_rank_sends_less_than_twice_as_much_on_512_ranks_as_on_8(traffic):
    few, many = (traffic["measure"]("auto", ranks) for ranks in (8, 512))
    assert many["busiest"] < 2 * few["busiest"]
    for each in (few, many):
        assert each["busiest"] == pytest.approx(each["planned"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rows", "tables"])
def test_an_embedding_sends_each_distinct_id_once_however_often_it_is_called(traffic, monkeypatch, kind):
    sent = []
    for repeats in (1, 50):
        wire, ids = traffic["Wire"](), torch.arange(5).repeat(repeats)
        with one_rank():
            table = shard(nn.Embedding(1000, 16), plan=kind)
            monkeypatch.setattr(torch.distributed, "all_to_all_single", wire.all_to_all_single)
            sum(
                map(torch.sum, torch.compile(lambda t, ids: (t(ids), t(ids + 1)), backend="jagfuse")(table, ids))
            ).backward()
        sent.append(wire.sent)
    headers, six_ids, six_rows = 16 + 24 + 16, 6 * 2, 6 * 16 * 4
    assert sent == [headers + six_ids + 2 * six_rows] * 2
