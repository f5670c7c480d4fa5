"""Compiles one frame for jagfuse.

Four of Dynamo's methods are patched while that lasts. They act only on the thread that compiles it.
"""

import contextlib
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase, ReturnValueOp
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables.builder import VariableBuilder

from jagfuse.capture import records
from jagfuse.capture.client import Client
from jagfuse.capture.entry import retry, stubs
from jagfuse.capture.hook import cached_sizes, finish, guard_columns, trials
from jagfuse.capture.tracing import causes, packing, values
from jagfuse.capture.tracing.body import complete_values, inline_constants
from jagfuse.capture.tracing.packing import Packing
from jagfuse.capture.tracing.session import Session
from jagfuse.capture.tracing.tracer import Tracer
from jagfuse.capture.whole import Exporter
from jagfuse.ir.compat.export import exporting
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.diagnostics import is_inside_torch
from jagfuse.ir.effects import expose_writes
from jagfuse.ir.tables import WANTS_SPARSE_GRADIENT

_thread = threading.local()


class _Frame:
    """The hooks for one frame. Each gets Dynamo's own function first."""

    def __init__(self, session: Session, owns_guards: bool) -> None:
        self.session, self._owns_guards = session, owns_guards
        self._tracer: Tracer | None = None

    def tracer(self, output: Any) -> Tracer:
        if self._tracer is None or self._tracer.output is not output:
            self.close()
            self._tracer = Tracer(self.session, output)
            self.session.begin_attempt(output)
        return self._tracer

    def close(self) -> None:
        if self._tracer is not None:
            self._tracer.abandon()

    def step(self, original: Callable[..., bool], tx: Any) -> bool:
        tracer = self.tracer(tx.output)
        if self.session.is_given_up:
            causes.install(self.session.causes)
        if self.session.wants_packing or self.session.is_given_up:
            return _return_at_once(tx)
        return tracer.step(tx, original)

    def call_function(self, original: Callable[..., None], tx: Any, function: Any, args: Any, kwargs: Any) -> None:
        tracer = self.tracer(tx.output)
        if self.session.lifts and (result := tracer.call(tx, function, args, kwargs)) is not None:
            return tx.push(result)
        if tracer.body.is_open:
            with tracer.standing_in_on_failure(function, args, kwargs):
                return original(tx, function, args, kwargs)
        if not (self.session.reads_scalars and tracer.reads_a_float(function)):
            return original(tx, function, args, kwargs)
        self.session.allow_data_dependence(tx.output, False)
        try:
            original(tx, function, args, kwargs)
        finally:
            self.session.allow_data_dependence(tx.output, True)

    def _wrap(self, original: Callable[..., Any], builder: Any, value: Any) -> Any:
        if type(value) in (list, tuple) and self.session.packing.lists:
            tracer = self.tracer(builder.tx.output)
            if packed := packing.packed_variable(self.session, builder.tx, builder.source):
                tracer.has_lifted = True
                return packed
        is_torchs = is_inside_torch(builder.tx.output.root_tx.f_code.co_filename)
        if isinstance(value, torch.nn.RNNBase) and self.session.lifts and not is_torchs:
            with torch._dynamo.config.patch(allow_rnn=True):  # To call it outside a loop still breaks the graph.
                return original(builder, value)
        with cached_sizes.kept_free(builder, value):
            result = original(builder, value)
        if isinstance(value, torch.Tensor) and values.is_tensor(result):
            meta = result.as_proxy().node.meta
            meta.setdefault(retry.FIRST_VERSION, version_of(values.example(result)))
            meta[WANTS_SPARSE_GRADIENT] = self.session.client.wants_sparse_gradient(value)
        return result

    def call_user_compiler(self, original: Callable[..., Any], output: Any, module: fx.GraphModule, inputs: Any) -> Any:
        session, tracer = self.session, self.tracer(output)
        inline_constants(module)
        complete_values(module)
        if tracer.has_lifted:
            tracer.ledger.copies.count_writes()
        expose_writes(module)
        finish.audit(tracer, module)
        verifier = session.client.verifier_for(module, session.journal)
        compiled = finish.compile_graph(tracer, module, lambda: original(output, module, inputs))
        if session.journal.rewrites and self._owns_guards:
            guard_columns.fold_guards(output)
        if verifier and session.journal.rewrites and trials.is_repeatable(output, session.packing):
            session.check = trials.checker(verifier, session.packing)
        return verifier.around(compiled) if verifier else compiled


_PATCHES = (
    (InstructionTranslatorBase, "step"),
    (InstructionTranslatorBase, "call_function"),
    (VariableBuilder, "_wrap"),
    (OutputGraph, "call_user_compiler"),
)


def _return_at_once(tx: Any) -> bool:
    """Leaves Dynamo with guards for an empty function. They serve for code that the hook then puts in its place."""
    tx.current_instruction = tx.instructions[0]
    tx.push(values.variable(None))
    tx.inconsistent_side_effects = True  # or Dynamo would skip the frame
    with contextlib.suppress(ReturnValueOp):
        tx.RETURN_VALUE(create_instruction("RETURN_VALUE"))
    return False


@contextlib.contextmanager
def _patched(frame: _Frame) -> Iterator[None]:
    def hook(original: Callable[..., Any], name: str) -> Callable[..., Any]:
        handler = getattr(frame, name)
        return lambda *args: handler(original, *args) if getattr(_thread, "frame", None) is frame else original(*args)

    originals = [(owner, name, vars(owner)[name]) for owner, name in _PATCHES]
    outer, _thread.frame = getattr(_thread, "frame", None), frame
    for owner, name, original in originals:
        setattr(owner, name, hook(original, name))
    try:
        yield
    finally:
        for owner, name, original in originals:
            setattr(owner, name, original)
        _thread.frame = outer
        frame.close()
        frame.session.allow_data_dependence(None, False)


def _without_profiler_marks() -> contextlib.AbstractContextManager[Any]:
    """Dynamo marks its own bytecode for the profiler with two calls, which are a quarter of what an entry costs."""
    config = torch._dynamo.config
    has_marks = getattr(config, "record_runtime_overhead", False)
    return config.patch(record_runtime_overhead=False) if has_marks else contextlib.nullcontext()


def is_compiling() -> bool:
    return getattr(_thread, "frame", None) is not None


class FrameCompiler:
    def __init__(self, client_of: Callable[[Any], Client | None]) -> None:
        """`client_of` is given each compiler that Dynamo is about to use, and picks out ours."""
        for owner, name in _PATCHES:
            getattr(owner, name)
        self._client_of, self._packings = client_of, dict[int, Packing]()

    def __call__(self, stock: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
        if (client := _client(arguments["compiler_fn"], self._client_of)) is None or arguments.get("export"):
            return stock()
        code, versions = arguments["code"], getattr(arguments.get("cache_size"), "num_cache_entries", 0)
        may_hand_over = not (arguments.get("package") or arguments.get("must_stay_whole"))
        session = Session(client, self._packing_for(code), versions, may_hand_over)
        # Guards that are to be filtered or saved must stay of Dynamo's own kinds.
        is_watched = getattr(arguments.get("hooks"), "guard_filter_fn", None) or arguments.get("package")
        frame = _Frame(session, owns_guards=not (is_watched or client.exports))
        mode = exporting() if client.exports else contextlib.nullcontext()
        with records.paused(), _patched(frame), finish.reporting(session, code), _without_profiler_marks(), mode:
            result = _compile(session, stock, arguments)
        if (guarded := result.guarded_code) is None:
            records.keep(code, session.journal)
        else:
            guarded.code = self._code_to_run(session, code, guarded.code, arguments["globals"])
            orig_code_map[guarded.code] = code
        return result

    def _packing_for(self, code: types.CodeType) -> Packing:
        if id(code) not in self._packings:
            self._packings[id(code)] = Packing()
            weakref.finalize(code, self._packings.pop, id(code), None)
        return self._packings[id(code)]

    def _code_to_run(
        self, session: Session, original: types.CodeType, compiled: types.CodeType, namespace: dict[str, Any]
    ) -> types.CodeType:
        if session.is_given_up:
            records.keep(copy := original.replace(), session.journal)
            return copy
        if session.wants_packing:
            packs = stubs.with_packing(original, namespace, session.packing)
            self._packings[id(session.packing.code)] = self._packings.pop(id(original))
            return packs
        records.keep(compiled, session.journal)
        if session.client.export_frame:
            session.client.export_frame(compiled)
        return (
            stubs.with_retry(original, compiled, namespace, session) if session.may_retry or session.check else compiled
        )


def _compile(session: Session, compile_frame: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
    """If Dynamo gives the frame up after a loop was left, compiles once more, for the guards on the cause."""

    def is_final() -> bool:
        must_compile = getattr(arguments.get("convert_frame_box"), "error_on_graph_break", False)
        return bool(must_compile or arguments.get("one_graph") or arguments.get("package") or not session.causes)

    try:
        if (result := compile_frame()).guarded_code is not None or is_final():
            return result
    except (exc.Unsupported, exc.UserError):
        if is_final():
            raise
    session.is_given_up = True
    try:
        return compile_frame()
    except Exception as error:
        session.note_fault(error, "guarding a refusal", [])
        return ConvertFrameReturn()


def _client(compiler: Any, recognise: Callable[[Any], Client | None]) -> Client | None:
    """Dynamo wraps a backend several times, and once more under DDP."""
    while compiler is not None:
        if isinstance(backend := getattr(compiler, "compiler_fn", None), Exporter):
            return backend.client
        if client := recognise(compiler):
            return client
        owner = getattr(compiler, "__self__", None)
        compiler = getattr(owner, "backend_compile_fn", None) or getattr(compiler, "_torchdynamo_orig_backend", None)
    return None
