"""The loop IR: how a program is scheduled and printed, and what its check refuses."""

import pytest
import torch

from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, Declare, Let, Loop, Nest, Parallel, Parameter, Update, Var, op
from jagfuse.lowering.program import Buffer, Output, Program, Store, const, make
from jagfuse.lowering.rendering import render
from jagfuse.lowering.scheduling import schedule
from jagfuse.lowering.scheduling.checking import MalformedNest, check


def row_products():
    """`out[row] = prod(values[row, :lengths[row]])`"""
    row = make("row", const(4))
    lengths, values = (
        Buffer("lengths", torch.int64, (const(4),), 0),
        Buffer("values", torch.float32, (const(4),) * 2, 1),
    )
    item = make("item", make("load", row, attr=lengths), row)
    product = make(
        "reduce", make("load", row, item, dtype=torch.float32, attr=values), item, dtype=torch.float32, attr="mul"
    )
    out = Buffer("out", torch.float32, (const(4),), 0)
    return Program("products", row, [], [Store(out, (row,), product, ())], [Output(out)])


def test_a_nest_is_printed_with_what_each_loop_carries():
    (way,) = schedule(row_products(), "cpp", reports=True)
    lines = [line.strip() for line in render(way.nest).splitlines()]
    assert lines[:2] == [
        "kernel products(in0, in1, in1_stride0, out0):",
        "parallel row in range(0, 4) if runs_in_order():",
    ]
    start = lines.index("var total2 = 1.0")
    assert lines[start + 1 : start + 6] == [
        "first4 = first_of_share(v0)",
        "stop5 = stop_of_share(v0)",
        "vector j3 in range(first4, stop5) carrying total2:",
        "v6 = in1[row * in1_stride0 + j3]",
        "total2 mul= v6",
    ]
    assert "#pragma omp simd reduction(* : total2)" in render(way.nest, "cpp")


def test_one_program_has_several_schedules_on_a_gpu():
    ways = schedule(row_products(), "triton", reports=False)
    assert [(way.nest.body[0].step, way.nest.warps, len(way.phases)) for way in ways] == [
        (32, 2, 0),
        (64, 1, 0),
        (8, 2, 0),
        (16, 4, 0),
        (32, 2, 2),
    ]
    assert all("combine_mul" in render(way.nest, "triton") for way in ways)


SOURCE, INDEX, TOTAL = Var("in0", is_array=True), Var("j"), Var("total")


def vector_loop(*body):
    return [Declare(TOTAL, Const(0)), Loop(INDEX, 0, 8, is_vector=True, body=list(body))]


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ([*vector_loop(), loops.Return(INDEX)], "j is used where it is not defined"),
        ([Let(TOTAL, 0), Let(TOTAL, 1)], "defined twice"),
        ([Let(TOTAL, 0), Update(TOTAL, 1)], "is not declared"),
        (vector_loop(Update(TOTAL, INDEX)), "depend on each other"),
        (vector_loop(Update(TOTAL, TOTAL, "add")), "depend on each other"),
        ([Let(TOTAL, 0), Parallel(INDEX, 8, body=[loops.Return(TOTAL)])], "total is used where"),
        ([Parallel(INDEX, 8), loops.Return(0)], "follows a parallel loop"),
        ([loops.Store(SOURCE, 0, 1)], "writes to its input"),
        ([loops.Return(op("tan", 1))], "no operation tan"),
        ([loops.Return(op("add", 1))], "is given 1"),
    ],
)
def test_a_malformed_nest_is_refused(body, fault):
    check(Nest("sound", [Parameter(SOURCE)], vector_loop(Update(TOTAL, op("load", SOURCE, INDEX), "add"))))
    with pytest.raises(MalformedNest, match=fault):
        check(Nest("faulty", [Parameter(SOURCE)], body))
