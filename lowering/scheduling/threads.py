"""Schedules a row kernel for a CPU: how threads take its rows, and how each row runs its statements."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from jagfuse.ir.reductions import accumulator, identity_of
from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, Do, If, Return, Update, Value, Var, op
from jagfuse.lowering.program import (
    INDEX,
    ZERO,
    Buffer,
    Expr,
    Output,
    Requirement,
    Steps,
    Store,
    add,
    make,
    run_of,
    walk,
)
from jagfuse.lowering.scheduling.plan import (
    STREAMED_BYTES,
    may_stream,
)
from jagfuse.lowering.scheduling.thread_values import Kept, ThreadScope, ThreadValues

# A step waits for the one before, and so takes as long as many elements of another kernel.
STEPS_GRAIN = 4096


class ThreadScheduler(ThreadValues):
    def nest(self) -> loops.Nest:
        plan, row, scope = self.plan, self.program.row, ThreadScope()
        rows, index = self.value(row.extent, scope), Var("row")
        known = ThreadScope(values={expr: op("total", at, dtype=expr.dtype) for at, expr in enumerate(plan.totals)})
        for place, total in enumerate(plan.totals):
            self.add(Do(op("set_total", place, self.value(total, scope))))
        if plan.prefixes or plan.runs or plan.shuffle:
            with self.inside(loops.Survey(index, rows)):
                self._survey(known.inside(row, index))
        for output in self.program.outputs:
            self._start(output, scope)
        is_safe = Const(False, torch.bool) if plan.is_serial else op("runs_in_order")
        private = tuple((self.array(each.buffer), self.count_of(each.buffer.shape, scope)) for each in plan.private)
        with self.inside(loops.Parallel(index, rows, only_if=is_safe, sharing=plan.sharing, private=private)):
            if self.program.steps:
                self._take_steps(self.program.steps, known.inside(row, index))
            else:
                self.row(known.inside(row, index))
        survey = len(plan.prefixes), len(plan.runs), len(plan.totals)
        nest = loops.Nest(self.program.name, self.parameters(), self.block, survey)
        return replace(nest, grain=STEPS_GRAIN) if self.program.steps else nest

    def _start(self, output: Output, scope: ThreadScope) -> None:
        """Gives a result its first value, unless the survey has shown that the rows will write all of it."""
        if isinstance(output.initial, Expr):
            count = self.count_of(output.buffer.shape, scope)
            fill = Do(op("fill", self.array(output.buffer), count, self.value(output.initial, scope)))
            store = next((each for each in self.plan.gapless if each.buffer == output.buffer), None)
            self.add(If(op("not", self._covers(store)), [fill]) if store else fill)
        elif output.initial and not output.original:
            self._copy_to_the_end(output.initial, output.buffer, scope)

    def _copy_to_the_end(self, source: Buffer, buffer: Buffer, scope: ThreadScope) -> None:
        index = tuple(make("lane", size, attr=dim) for dim, size in enumerate((source.shape[0], *buffer.shape[1:])))
        place = add(make("sub", buffer.shape[0], source.shape[0]), index[0]), *index[1:]
        value = make("load", *index, dtype=accumulator(source.dtype), attr=source)
        self._write([Store(buffer, place, value, index)], "set", (), scope)

    def _take_steps(self, steps: Steps, scope: ThreadScope) -> None:
        def step(inner: ThreadScope) -> None:
            for stage in steps.stages:
                self.run([replace(each, axes=each.axes[1:]) for each in stage], inner)
            if steps.is_last:
                self.add(If(self.value(steps.is_last, inner), [Return(0)]))

        windows = [each for each in self.program.exprs if each.op == "window" and each.axes <= scope.axes]
        self.loops([steps.axis], windows, scope, step)

    def _survey(self, scope: ThreadScope) -> None:
        for place, prefix in enumerate(self.plan.prefixes):
            self.add(Do(op("extend_prefix", place, scope.values[self.program.row], self.value(prefix.args[0], scope))))
        for place, run in enumerate(self.plan.runs.values()):
            self.add(Do(op("add_run", place, self.value(run, scope), self.value(run.args[1], scope))))
        if (store := self.plan.shuffle) is not None:
            size = self.value(store.buffer.shape[0], scope)

            def note(inner: ThreadScope) -> None:
                self.add(Do(op("add_place", self.value(store.index[0], inner), size), may_fail=True))

            self.loops([axis for axis in store.axes if axis.op == "item"], (), scope, note)

    def row(self, scope: ThreadScope) -> None:
        self.run(self.program.statements, scope)

    def run(self, statements: Sequence[Requirement | Store], scope: ThreadScope) -> None:
        for group in self.sweeps(statements):
            first = group[0]
            stores = [each for each in group if isinstance(each, Store)]
            if not self.may_be_shared and (stores or any(expr.op == "item" for expr in walk(first.operands))):
                self._defer_if_long(scope)
            if isinstance(first, Requirement):
                self.require(first, scope)
            elif first.mode == "scan":
                self._scan(first, scope)
            else:
                self.store(stores, scope, first)

    def store(self, stores: Sequence[Store], scope: ThreadScope, first: Store) -> None:
        """`first` is the first of `stores`, as the program has it."""
        write = self._store_if_owned if self.plan.is_dealt else self._store
        if first not in self.plan.gapless:
            return write(stores, first.mode, scope)
        with self.inside(If(self._covers(first))) as branch:
            write(stores, "set", scope.copy())
        with self.filling(branch.otherwise):
            write(stores, "add", scope.copy())

    def _store_if_owned(self, stores: Sequence[Store], mode: str, scope: ThreadScope) -> None:
        (store,) = stores
        items, lanes = ([axis for axis in store.axes if axis.op == kind] for kind in ("item", "lane"))

        def body(inner: ThreadScope) -> None:
            if mode == store.mode and (ahead := self.id_ahead(store.index[0], inner)) is not None:
                with self.inside(If(op("owns", ahead))):
                    width = self.count_of(store.buffer.shape[1:], inner)
                    self.add(Do(op("prefetch", self.array(store.buffer), op("mul", ahead, width), width)))
            with self.inside(If(op("owns", self.value(store.index[0], inner)))):
                self._write([replace(store, axes=tuple(lanes))], mode, store.operands, inner.copy())

        self.loops(items, store.index[:1], scope, body)

    def _defer_if_long(self, scope: ThreadScope) -> None:
        """From here on, the row's items may be shared among threads."""
        for axis, limit in self.plan.split.items():
            self.add(If(op("should_defer", self.value(axis.extent, scope), limit), [Return(op("deferred"))]))
        self.may_be_shared = True

    def _covers(self, store: Store) -> Value:
        size = self.value(store.buffer.shape[0], ThreadScope())
        if store is self.plan.shuffle:
            return op("places_cover", size)
        return op("runs_cover", list(self.plan.runs).index(store), size)

    def _store(self, stores: Sequence[Store], mode: str, scope: ThreadScope) -> None:
        axes, exprs = stores[0].axes, [expr for store in stores for expr in store.operands]
        if self.plan.split and not any(map(self.is_shared, axes)):
            # Every thread takes part in the reductions, and then one writes.
            self.hoist(exprs, frozenset(axes), scope)
            with self.inside(If(op("leads"))):
                return self._write(stores, mode, exprs, scope.copy())
        self._write(stores, mode, exprs, scope)

    def _write(self, stores: Sequence[Store], mode: str, exprs: Sequence[Expr], scope: ThreadScope) -> None:
        def body(inner: ThreadScope) -> None:
            for store in stores:
                offset, value = self.offset(store.buffer, store.index, inner), self.value(store.value, inner)
                self.add(loops.Store(self.array(store.buffer), offset, value, "add" if mode == "add" else None))

        axes = stores[0].axes
        if mode == "set" and all(map(may_stream, stores)) and not self.program.steps:
            self.hoist(exprs, frozenset(axes), scope)
            return self.loops(axes[:-1], exprs, scope, lambda outer: self._write_lines(stores, exprs, outer))
        # Two items of a row may be sent to one place, and then their order matters.
        distinct = not (axes and stores[0].is_scatter) or any(axes[-1] in (at, run_of(at)[1]) for at in stores[0].index)
        self.loops(axes, exprs, scope, body, is_vector=distinct)

    def _write_lines(self, stores: Sequence[Store], exprs: Sequence[Expr], scope: ThreadScope) -> None:
        """Gathers the last dimension on the stack, from where a large result can be written past the caches."""
        lane = stores[0].axes[-1]
        lines = {
            each: Kept(self.fresh("line", each.buffer.dtype, True), (lane,), ((0, lane.extent.attr),))
            for each in stores
        }
        self.block += [loops.Allocate(line.var, (line.size,)) for line in lines.values()]

        def body(inner: ThreadScope) -> None:
            for store, line in lines.items():
                self.update(line, self.value(store.value, inner), inner)

        self.loops([lane], exprs, scope, body, is_vector=True)
        for store, line in lines.items():
            buffer = store.buffer
            start = op("add", self.array(buffer), self.offset(buffer, (*store.index[:-1], ZERO), scope))
            is_large = op("ge", self.count_of(buffer.shape, scope), STREAMED_BYTES // buffer.dtype.itemsize)
            self.add(Do(op("write_lines", start, line.var, is_large)))

    def _scan(self, store: Store, scope: ThreadScope) -> None:
        item = [axis for axis in store.axes if axis.op == "item"][-1]

        def line_of_items(outer: ThreadScope) -> None:
            def step(inner: ThreadScope) -> None:
                self.add(Update(total, self.value(store.value, inner), store.combine))
                self.add(loops.Store(self.array(store.buffer), self.offset(store.buffer, store.index, inner), total))

            dtype = torch.float64 if store.value.dtype.is_floating_point else INDEX
            total = self.declare("total", Const(identity_of(store.combine, dtype), dtype))
            self.loops([item], store.operands, outer, step)

        self.loops([axis for axis in store.axes if axis is not item], store.operands, scope, line_of_items)

    def require(self, requirement: Requirement, scope: ThreadScope) -> None:
        def body(inner: ThreadScope) -> None:
            self.fail_unless(self.value(requirement.condition, inner), requirement.failure)

        self.loops(requirement.axes, requirement.operands, scope, body)
