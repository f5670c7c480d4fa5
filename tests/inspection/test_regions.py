"""`as_written` and the option `disable`."""

import pytest
import torch
from inspection.programs import Tables, batch, jag, loop_line, pool, recur
from support import assert_same

import jagfuse

pytestmark = pytest.mark.usefixtures("passes_only")


def double(rows):
    return torch.stack([row * 2 for row in rows])


def rewritten_lines(function, *arguments, fullgraph=False):
    compiled = torch.compile(function, backend="jagfuse", fullgraph=fullgraph, options={"strict": True})
    assert_same(compiled(*arguments), function(*arguments))
    report = jagfuse.explain(compiled, *arguments)
    assert not report.declined
    return [finding.line for finding in report.rewrites]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_region_is_neither_rewritten_nor_held_to_strict(fullgraph):
    def program(values, offsets):
        pooled = pool(values, offsets)
        with jagfuse.as_written():
            return recur(double(pooled))

    assert rewritten_lines(program, *batch(), fullgraph=fullgraph) == [loop_line(pool)]


def test_the_decorator_covers_one_function():
    kept = jagfuse.as_written()(double)
    assert rewritten_lines(kept, torch.randn(4, 3)) == []
    assert rewritten_lines(lambda *rows: kept(pool(*rows)), *batch()) == [loop_line(pool)]


def test_a_region_outlasts_a_graph_break_and_no_more():
    def program(values, offsets):
        with jagfuse.as_written():
            torch._dynamo.graph_break()
            values = double(values)
        return pool(values, offsets)

    assert rewritten_lines(program, *batch()) == [loop_line(pool)]


def test_a_loop_with_bounds_from_data_runs_as_written():
    assert rewritten_lines(jagfuse.as_written()(pool), *batch()) == []
    assert rewritten_lines(jagfuse.as_written(pool), *batch()) == []


def test_a_region_in_a_loop_keeps_that_loop():
    def program(rows):
        out = []
        for row in rows:
            with jagfuse.as_written():
                row = row.tanh()
            out.append(row + 1)
        return torch.stack(out)

    assert rewritten_lines(program, torch.randn(4, 3)) == []


def test_lookups_in_a_region_are_not_grouped():
    tables, ids = Tables(), torch.randint(10, (5, 2))
    assert rewritten_lines(lambda ids: tables(ids), ids)
    assert rewritten_lines(jagfuse.as_written()(tables.forward), ids) == []


def test_it_does_nothing_in_eager_or_to_other_backends():
    kept, rows = jagfuse.as_written()(double), torch.randn(4, 3)
    assert_same(kept(rows), rows * 2)
    assert_same(torch.compile(kept, backend="eager", fullgraph=True)(rows), rows * 2)
    with pytest.raises(KeyError), jagfuse.as_written():
        raise KeyError
    assert rewritten_lines(double, rows)


@pytest.mark.parametrize(
    ("disable", "expected"),
    [((), ["batch", "tables"]), (["tables"], ["batch"]), ("batch", ["reroll", "tables"]), ("batch,reroll", ["tables"])],
)
def test_passes_are_turned_off_by_name(disable, expected):
    def program(rows, ids):
        return double(rows), tables(ids)

    tables, arguments = Tables(), (torch.randn(4, 3), torch.randint(10, (5, 2)))
    compiled = jag(program, disable=disable)
    assert [finding.pass_name for finding in jagfuse.explain(compiled, *arguments).rewrites] == expected
    assert_same(compiled(*arguments), program(*arguments))


def test_a_wrong_name_lists_the_passes():
    with pytest.raises(Exception, match=r"no pass 'tabels'.*tables"):
        jag(double, disable=["tabels"])(torch.ones(3, 2))
    with pytest.raises(TypeError, match="list of pass names"):
        jagfuse.Options(disable=True)
