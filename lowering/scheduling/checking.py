"""Checks that a loop nest is well formed, so that a fault in a scheduler is found before any source is compiled."""

from collections.abc import Set

from jagfuse.lowering import loops
from jagfuse.lowering.loops import Block, Declare, Loop, Nest, Op, Parallel, Statement, Survey, Update, Var


class MalformedNest(AssertionError):
    """A bug in jagfuse."""


def check(nest: Nest) -> None:
    parameters = {each.var for each in nest.parameters}
    read_only = {each.var for each in nest.parameters if not each.is_written}
    for statement in loops.statements(nest.body):
        if isinstance(statement, loops.Store) and statement.array in read_only:
            raise MalformedNest(f"{nest.name} writes to its input {statement.array}")
    _check_block(nest.body, parameters, parameters, set())


def _check_block(block: Block, shared: Set[Var], known: Set[Var], changeable: Set[Var]) -> None:
    """The body of a parallel loop sees only `shared`: the parameters, and the indices of such loops."""
    known, changeable = set(known), set(changeable)
    for statement in block:
        _check_values(statement, known)
        if isinstance(statement, Update) and statement.var not in changeable:
            raise MalformedNest(f"{statement.var.name} is updated, but is not declared within reach")
        if isinstance(statement, Loop) and statement.is_vector:
            _check_vector(statement)
        if isinstance(statement, Parallel) and statement is not block[-1]:
            raise MalformedNest("a statement follows a parallel loop")
        for inner in loops.blocks_of(statement):
            if isinstance(statement, Parallel | Survey):
                _check_block(inner, shared | {statement.index}, shared | {statement.index}, set())
            else:
                _check_block(
                    inner, shared, known | {statement.index} if isinstance(statement, Loop) else known, changeable
                )
        if isinstance(statement, loops.Let | Declare | loops.Allocate):
            if statement.var in known:
                raise MalformedNest(f"{statement.var.name} is defined twice")
            known.add(statement.var)
            changeable.update([statement.var] if isinstance(statement, Declare) else [])


def _check_values(statement: Statement, known: Set[Var]) -> None:
    for value in loops.values_of(statement):
        if isinstance(value, Var) and value not in known:
            raise MalformedNest(f"{value.name} is used where it is not defined")
        if isinstance(value, Op):
            if value.name not in loops.OPERATIONS:
                raise MalformedNest(f"there is no operation {value.name}")
            names = loops.OPERATIONS[value.name].partition(";")[0].split()
            if not sum(name[0] != "[" for name in names) <= len(value.args) <= len(names):
                raise MalformedNest(f"{value.name} takes {names}, but is given {len(value.args)} arguments")


def _check_vector(loop: Loop) -> None:
    read = {value for each in loops.statements(loop.body) for value in loops.values_of(each) if isinstance(value, Var)}
    for var, combine in loop.carried.items():
        if combine is None or var in read:
            raise MalformedNest(f"the steps of a vector loop depend on each other through {var.name}")
