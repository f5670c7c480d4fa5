"""Watches Dynamo trace a frame, one instruction at a time, and lifts the row loops that it meets.

A lifted loop's body is traced once, on a symbolic index. If anything goes wrong in it, the trace starts
again with that loop left as written.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from torch._dynamo import exc
from torch._dynamo.variables import GetAttrVariable, TensorVariable, misc

from jagfuse.capture.as_written import is_tracing_a_region
from jagfuse.capture.tracing import calls, causes, exits, instructions, logs, values
from jagfuse.capture.tracing.audit.trace import note_who_learns
from jagfuse.capture.tracing.bytecode import RETURNS, flow_of
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.handover import MAX_UNROLLED_ITEMS, hand_over
from jagfuse.capture.tracing.instructions import NotOverRows
from jagfuse.capture.tracing.members import Member
from jagfuse.capture.tracing.scopes import Branch, Loop
from jagfuse.capture.tracing.values import example, plain, variable
from jagfuse.capture.tracing.variables import ONE_BY_ONE, STALE, NestedVariable, Opaque, Refusal, RowsVariable
from jagfuse.ir import stand_ins
from jagfuse.ir.diagnostics import Declined, Location, UnbatchedLoopError, is_inside_torch, log

# A bound method has a variable of its own on newer versions of torch.
_METHODS: Any = (GetAttrVariable, getattr(misc, "CallMethodVariable", GetAttrVariable))


class Tracer(Context):
    _operands: Sequence[Any] = ()
    """What the last handler was given."""
    _callee: Any = None
    """The key of the call that the current instruction makes."""

    def step(self, tx: Any, dynamos_step: Callable[[Any], bool]) -> bool:
        if not self.session.lifts:
            return self._step_or_hand_over(tx, dynamos_step)
        note_who_learns(tx.output.graph)
        try:
            outer_callee = self._callee
            goes_on = self._step_or_hand_over(tx, lambda tx: self._handle(tx) or dynamos_step(tx))
            self._callee = outer_callee  # The step may be part of an inlined call, which can yet fail.
            return goes_on
        except NotOverRows as signal:
            self.session.handovers.forget(signal.args[0])
            self.restart([signal.args[0], *signal.args[1]])
        except Refusal as refusal:
            self.refuse(refusal)
        except (exc.RestartAnalysis, exc.BackendCompilerFailed, UnbatchedLoopError):
            self.abandon()
            raise
        except Exception as error:
            # An exception in the user's code may yet be caught there, inside the loop.
            if isinstance(error, exc.ObservedException) and not any(scope.tx is tx for scope in self.scopes):
                raise
            self._recover(error)
            raise

    def _step_or_hand_over(self, tx: Any, step: Callable[[Any], bool]) -> bool:
        if tx.instruction_pointer is None or tx.parent is not None or self.scopes:
            return tx.instruction_pointer is not None and step(tx)
        if stretch := self.session.handovers.visit(tx, self.has_lifted):
            causes.install(self.session.causes)
            hand_over(tx, stretch)
            return False
        try:
            return step(tx)
        except (exc.SpeculationRestartAnalysis, exc.SkipFrame, exc.Unsupported, exc.UserError):
            if not self.body.is_open and self.session.handovers.choose_broken(tx):
                self.session.restart(self.output)
            raise

    def _recover(self, error: Exception) -> None:
        """Starts the trace again with less lifted, unless `error` is for Dynamo to handle."""
        loop = self.closing or (self.loops[-1] if self.loops else None)
        is_stock = isinstance(error, exc.Unsupported | exc.UserError | exc.ObservedException | exc.SkipFrame)
        if is_stock and not (loop or self.body.is_open):
            return
        site = loop.site if loop else self.site()
        if self.session.note_fault(error, "tracing a loop", [site.where]):
            self.restart([site])
        if loop:
            self._leave_loop(self.session.reasons.get(self.site()) or _as_declined(error, self._callee_name()))
        if isinstance(error, Declined) or self.body.is_open or self.has_lifted or self.session.reads_scalars:
            self._leave_rows(_as_declined(error, self._callee_name()))

    def _handle(self, tx: Any) -> bool:
        if self.scopes and is_tracing_a_region():
            self.restart([loop.site for loop in self.loops])
        self._follow_scopes(tx)
        self._callee = None
        place = tx.instruction_pointer
        instruction = tx.instructions[place]
        if self.scopes and tx.stack and tx.stack[-1].is_realized() and instructions.is_own_list(tx.stack[-1].realize()):
            self.count_read(tx.stack[-1].realize(), 1)
        if (handler := instructions.HANDLERS.get(instruction.opname)) is None:
            return False
        tx.current_instruction, tx.instruction_pointer = instruction, place + 1
        if instruction.starts_line:
            tx.starts_line(instruction.starts_line)
        self._operands = tx.stack[-3:]
        if handler(self, tx, place):
            return True
        tx.instruction_pointer = place
        return False

    def _follow_scopes(self, tx: Any) -> None:
        """Ends the branches that meet here, and the iteration if the loop is left."""
        while self.scopes and self.scopes[-1].tx is tx:
            exits.follow(self, tx)
            flow, place, arm = flow_of(tx), tx.instruction_pointer, self.scopes[-1]
            if not isinstance(arm, Branch):
                return
            returns = arm.fork.join == flow.end and (instruction := tx.instructions[place]).opname in RETURNS
            if place != arm.fork.join and not returns:
                return
            if returns and instruction.opname == "RETURN_CONST":
                tx.push(variable(instruction.argval))
            self.join(lambda names: frozenset() if returns else flow.live(place, names))  # noqa: B023
            if returns and not (isinstance(self.scopes[-1], Branch) and self.scopes[-1].fork is arm.fork):
                tx.instruction_pointer = flow.plain_return()

    def call(self, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that concerns rows, or None. It may also rewrite the arguments."""
        if isinstance(function.realize(), Member):
            return function.realize().called(args, kwargs)
        key, operands = _callee(function.realize(), args)
        self._callee = key
        if key in ("append", "extend") and not isinstance(operands[0], TensorVariable):
            return self._add_to_list(key, *map(plain, operands))
        if key in ("insert", "reverse") and instructions.is_own_list(target := plain(operands[0])):
            return self._reorder_list(key, target, *operands[1:])
        may_wait = self.session.reads_scalars and not (
            kwargs or self.scopes or self.body.is_open or tx.output.current_tracer.parent
        )
        if may_wait and logs.put_off(tx.output, function.realize(), key, operands):
            self.puts_off_logs = True
            return variable(None)
        if self.has_lifted:
            instructions.queries.check_call(self, key, operands)
        if self.scopes and key in calls.TAKE_SIZES and not isinstance(key, type(None)):
            first = not isinstance(key, str) and key.__name__ in ("select", "topk", "reshape", "pad")
            args[first:] = [variable(calls.with_integers(plain(arg))) for arg in args[first:]]
            kwargs.update({name: variable(calls.with_integers(plain(value))) for name, value in kwargs.items()})
        if self.body.is_open and plain(kwargs.get("generator", 0)) is None and calls.public_name(key, operands):
            del kwargs["generator"]  # To name it picks another overload, which torch may be unable to trace.
        if self.body.is_open and self.site() in self.session.stood_in and (name := calls.public_name(key, operands)):
            owner = operands[:1] if isinstance(key, str) else []
            return variable(values.call(stand_ins.torch_call, name, *owner, *args, **kwargs))
        if (handler := calls.HANDLERS.get(key)) is None or (
            isinstance(key, str) and not isinstance(operands[0], TensorVariable)
        ):
            return None
        try:
            inspect.signature(handler).bind(self, *operands, **kwargs)
        except TypeError:
            return None
        self._operands = operands
        result = handler(self, *map(plain, operands), **{name: plain(value) for name, value in kwargs.items()})
        return None if result is NotImplemented else variable(result)

    @contextlib.contextmanager
    def standing_in_on_failure(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        """If torch cannot trace this call in a body, the trace starts again with a stand-in, where there is one."""
        site = self.site()
        try:
            yield
        except (exc.Unsupported, exc.UserError, exc.TorchRuntimeError):
            if site in self.session.stood_in or not calls.has_stand_in(*_callee(function.realize(), args), kwargs):
                raise
            self.session.stood_in.add(site)
            self.session.restart(self.output)

    def reads_a_float(self, function: Any) -> bool:
        """Outside a loop, only integers are worth keeping in the graph."""
        is_item = isinstance(function, _METHODS) and _callee(function, [])[0] == "item" and not self.body.is_open
        return is_item and values.is_tensor(function.obj) and example(function.obj).is_floating_point()

    def _add_to_list(self, name: str, target: Any, *args: Any) -> Any:
        involves_rows = any(isinstance(each, RowsVariable) for each in (target, *args))
        if (
            len(args) != 1
            or not (self.scopes or involves_rows or name == "extend")
            or not instructions.is_own_list(target)
        ):
            return None
        if name == "append":
            self.append(target, variable(args[0]))
        elif not instructions.extend(self, target, args[0]):
            return None
        self.count_read(target, -1)
        return variable(None)

    def _reorder_list(self, name: str, target: Any, *args: Any) -> Any:
        if name == "insert" and len(args) == 2 and plain(args[0]) == 0 and self.loops and not self.owns(target):
            instructions.insert_first(self, target, args[1])
        elif name == "reverse" and isinstance(target, RowsVariable) and self.owns(target) and not args:
            target.parts, target.additions = [target.rows.reversed()], target.additions + 1
        else:
            return None
        return variable(None)

    def refuse(self, refusal: Refusal) -> NoReturn:
        sites, declined = refusal.variable.sites, Declined(refusal.reason)
        if refusal.reason is ONE_BY_ONE:
            declined = Declined(f"{self._callee_name()} {ONE_BY_ONE}", "make a tensor of the list, and work on that")
        is_from_a_loop = sites & {*self.finished, *(loop.site for loop in self.loops)}
        if (self.loops or self.closing) and (is_from_a_loop or not isinstance(refusal.variable, RowsVariable)):
            self._leave_loop(declined)
        self._hand_over_for(refusal.variable)
        if refusal.reason is STALE:
            self.finished |= sites  # The loop is refused before it begins, and is reported all the same.
        self._leave_sites(sites, declined)

    def _callee_name(self) -> str:
        return f"`{getattr(self._callee, '__name__', self._callee)}`" if self._callee else "an operation"

    def _hand_over_for(self, refused: Opaque) -> None:
        """A statement that needs the items of many rows one by one runs as Python, and what made them stays batched."""
        # Rows that are zipped with layers or names are as many as those. And at the end, no statement is at fault.
        if self.scopes or self._callee is zip or _is_ending(self.output):
            return
        if isinstance(refused, NestedVariable):
            self.hand_over()
        elif isinstance(refused, RowsVariable) and refused.kind in (list, tuple) and refused.reason is not STALE:
            self.hand_over_if_long(refused.length(), MAX_UNROLLED_ITEMS)

    def _leave_rows(self, declined: Declined) -> NoReturn:
        operands = [each.realize() for each in self._operands if each.is_realized()]
        self._leave_sites(
            {self.site(), *(site for each in operands if isinstance(each, Opaque) for site in each.sites)}, declined
        )

    def _leave_sites(self, sites: Any, declined: Declined) -> NoReturn:
        declined.where = declined.where or self.site().where
        self.session.reasons |= dict.fromkeys(sites - self.session.disabled, declined)
        for site in {*(sites & self.finished), *(self.session.handovers.loops_over(sites) - self.session.disabled)}:
            self.session.leave_loop(site, declined)
        self.restart(sites)

    def _leave_loop(self, declined: Declined) -> NoReturn:
        loops: list[Loop] = list(dict.fromkeys([*self.loops, *filter(None, [self.closing])]))
        loop = loops[-1]
        if loop.shape is None:  # the user did not write this one
            self._leave_rows(declined)
        for each in reversed(loops):
            if each.lacks_a_start and not each.counter and each.site not in self.session.peeled:
                self.session.peeled.add(each.site)
                self.abandon()
                self.session.restart(self.output)
        declined.where = declined.where or _users_line()
        if loop.is_row_loop or flow_of(loop.tx).subscripts_by_target(loop.end):
            self.session.leave_loop(loop.site, declined, loops[-2].site if len(loops) > 1 else None)
        else:
            self.session.handovers.forget(loop.site)
        self.restart([loop.site])

    def restart(self, sites: Any) -> NoReturn:
        log.debug("tracing again, with less lifted at %s", [str(site.where) for site in sites], exc_info=True)
        self.abandon()
        self.session.disabled.update(sites)
        if not self.session.has_news():
            self.session.lifts = self.session.reads_scalars = False
        self.session.restart(self.output)


def _callee(function: Any, args: list[Any]) -> tuple[Any, list[Any]]:
    """The key of a call in the tables, and its arguments with `self`."""
    if isinstance(function, _METHODS):
        return (function.name if isinstance(function, GetAttrVariable) else function.method_name), [
            function.obj.realize(),
            *args,
        ]
    for attribute in ("fn", "value", "_fn"):
        if callable(key := inspect.getattr_static(function, attribute, None)) and isinstance(
            key, type | type(len) | type(_callee)
        ):
            return key, args
    return None, args


def _is_ending(output: Any) -> bool:
    return hasattr(output, "compile_subgraph_reason")


def _users_line() -> Location | None:
    tx = values.translator()
    while tx is not None and is_inside_torch(tx.f_code.co_filename):
        tx = tx.parent
    return tx and Location(tx.f_code.co_filename, tx.lineno)


def _as_declined(error: Exception, culprit: str) -> Declined:
    if isinstance(error, Declined):
        return error
    log.debug("a lifted loop could not be traced", exc_info=error)
    text = str(error).strip()
    if "side effect" in text.lower():
        return Declined("the loop changes a Python object that outlives it", "collect results in a local list")
    if "print" in text.partition("Developer debug context")[2]:
        return Declined("the loop prints, which must happen row by row", "print after the loop")
    if "Random." in text:
        return Declined(
            "the loop draws random numbers, which depend on the order of the rows", "draw them before the loop"
        )
    if "data-dependent" in text.lower():
        reason = f"{culprit} needs to know a size or a value that differs from row to row"
        return Declined(reason, "do that on tensors, or move it to a loop of its own")
    return Declined(f"the loop cannot be traced: {' '.join(text.splitlines()[:2])[:200] or type(error).__name__}")
