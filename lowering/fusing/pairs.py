"""Puts the two axes of a row's pairs side by side.

Batching nests them: each item `i` has items `j` of its own. Where every `i` has equally many, `j` becomes a second
axis of the row. Then `key[j]` is seen not to depend on `i`, and a gradient that is scattered to it is a sum:

    for i, j:  grad[start + j] += a[i, j] * b[i]     becomes     for j:  grad[start + j] += sum_i(a[i, j] * b[i])
"""

from dataclasses import replace

from jagfuse.lowering.program import Expr, Program, Store, make


def with_pairs_side_by_side(program: Program) -> Program:
    items = [expr for expr in program.exprs if expr.op == "item"]
    nested = {axis.args[1] for axis in items if axis in program.serial or not _is_rectangle(axis)}
    outer = {axis.args[1] for axis in items} - nested
    if not outer or program.has_scan:
        return program
    new: dict[Expr, Expr] = {}
    for expr in program.exprs:
        new[expr] = _moved(expr, [new[arg] for arg in expr.args], outer)

    def moved(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(new[expr] for expr in exprs)

    requirements = [
        replace(each, condition=new[each.condition], axes=moved(each.axes)) for each in program.requirements
    ]
    stores = [
        _summed(replace(each, index=moved(each.index), value=new[each.value], axes=moved(each.axes)))
        for each in program.stores
    ]
    return Program(program.name, program.row, requirements, stores, program.outputs)


def _is_rectangle(axis: Expr) -> bool:
    parent = axis.args[1]
    are_ragged = all(each.op == "item" and each.extent.op != "const" and not each.is_branch for each in (axis, parent))
    return are_ragged and parent not in axis.extent.axes


def _moved(expr: Expr, args: list[Expr], outer: set[Expr]) -> Expr:
    if expr.op == "item" and expr.args[1] in outer:
        return make("item", args[0], args[1].args[1], attr=args[1])
    if expr.op in ("check", "window"):
        count = 2 if expr.op == "check" else 3
        needed = {axis for arg in args[:count] for axis in arg.axes}
        args[count:] = [axis for axis in args[count:] if axis in needed or axis not in outer]
    return make(expr.op, *args, dtype=expr.dtype, attr=expr.attr)


def _summed(store: Store) -> Store:
    paired = [axis for inner in store.axes if inner.partner for axis in (inner, inner.partner)]
    for axis in paired if store.mode == "add" else ():
        if not any(axis in place.axes for place in store.index):
            total = make("reduce", store.value, axis, dtype=store.value.dtype, attr="add")
            store = replace(store, value=total, axes=tuple(each for each in store.axes if each is not axis))
    return store
