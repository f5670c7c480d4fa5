"""Prints a loop nest as C++, over the headers in `kernels/include/`."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import torch

from jagfuse.kernels.native import DTYPE_NUMBERS
from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, Op, Value, Var, op
from jagfuse.lowering.rendering.text import INFIX, Renderer

_TYPES = {
    torch.float16: "jf::Half",
    torch.bfloat16: "jf::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    **{getattr(torch, name): f"{name}_t" for name in ("uint8", "int8", "int16", "int32", "int64")},
}
_FUNCTIONS = {
    **{name: f"jf::{name}" for name in ("fits", "prefetch", "prefetch_next_page", "write_lines")},
    **{name: f"jf::{name}" for name in ("whole_vectors", "pitch", "matrix", "multiply")},
    **{"prefix": "survey.prefix", "extend_prefix": "survey.extend", "runs_in_order": "survey.in_order"},
    **{"add_place": "survey.places.add", "places_cover": "survey.places.cover"},
    **{"first_of_share": "share.first", "stop_of_share": "share.stop", "leads": "share.leads", "owns": "share.owns"},
}
_FORMATS = {
    "neg": "-{0}",
    "not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "larger": "{1} > {0} ? {1} : {0}",
    "smaller": "{1} < {0} ? {1} : {0}",
    "fill": "jf::fill({0}, {1}, {2}, threads)",
    "clear": "jf::clear({0}, {1}, {2})",
    "total": "{type}(survey.totals[{0}])",
    "set_total": "survey.totals[{0}] = {1}",
    "add_run": "survey.runs[{0}].add({1}, {2})",
    "runs_cover": "survey.runs[{0}].cover({1})",
    "should_defer": "share.may_defer && {0} > {1}",
    "vector_width": "jf::kVectorWidth",
    "rank_in_team": "share.rank",
    "team_size": "share.size",
    "deferred": "jf::kDeferred",
}
_OPENMP = {"larger": "max", "smaller": "min"}


class CppRenderer(Renderer):
    indent = "  "
    infix = INFIX | {"quotient": "/"}
    loose = ("neg", "where", "larger", "smaller", "cast")

    def kernel(self) -> None:
        """The body of a survey or a parallel loop is a function of its own."""
        self.line('#include "row_kernel.h"')
        self.line()
        self.line(f"using Survey = jf::Survey<{self.listed(*self.nest.survey)}>;")
        for loop in self.nest.body:
            if isinstance(loop, loops.Survey):
                self._outlined(loop, "static inline int survey_row", "Survey& survey, int64_t {}, jf::Scratch& scratch")
            elif isinstance(loop, loops.Parallel):
                parameters = "const Survey& survey, int64_t {}, jf::Scratch& scratch, const jf::Share& share"
                self._outlined(loop, "JF_OUTLINE int run_row", parameters)
        with self._function("static int run", "int threads"):
            self.line("Survey survey;")
            if self.nest.survey[2]:
                self.line("jf::Scratch scratch;")
            self.block(self.nest.body)
        self.line()
        with self.indented(f'extern "C" int {self.nest.name}(jf::Call& call) {{', "}"):
            self._entry()

    def _entry(self) -> None:
        """Declares the parameters, in their order."""
        parameters = self.nest.parameters
        inputs = [(each.var, each.tensor) for each in parameters if isinstance(each.tensor, loops.Input)]
        results = [(each.var, each.tensor) for each in parameters if isinstance(each.tensor, loops.Result)]
        self.line(f"int64_t packed[{len(parameters) + 1}];")
        self.line(f"jf::Handle copies[{len(inputs) + 1}] = {{}};")
        self.line(f"jf::Arguments arguments(call, packed, copies, {len(inputs)});")
        for place, size in enumerate(itertools.takewhile(lambda each: not each.var.is_array, parameters)):
            self.line(f"const int64_t {size.var.name} = arguments.size({place});")
        others = len(inputs)
        for place, (var, given) in enumerate(inputs):
            declared = f"{place}, {_dtype(var)}, {given.rank}, {-1 if given.unit_dim is None else given.unit_dim}"
            if given.members:
                self.line(f"int64_t {var.name}_offsets[{given.members}];")
                self.line(f"arguments.stack({declared}, {others}, {var.name}_offsets, {given.members});")
                others += given.members - 1
            else:
                self.line(f"arguments.input({declared});")
        for place, (var, made) in enumerate(results):
            copy = -1 if made.copy is None else made.copy
            self.line(f"arguments.result({place}, {_dtype(var)}, {{{self.listed(*made.shape)}}}, {copy});")
        self.line(f"return arguments.status ? arguments.status : run(packed, arguments.threads({self.nest.grain}));")

    def _outlined(self, loop: loops.Survey | loops.Parallel, head: str, parameters: str) -> None:
        with self._function(head, parameters.format(loop.index.name)):
            self.block([*loop.body, loops.Return(0)])

    @contextlib.contextmanager
    def _function(self, head: str, parameters: str) -> Iterator[None]:
        self.line()
        with self.indented(f"{head}(const int64_t* arguments, {parameters}) {{", "}"):
            for place, parameter in enumerate(self.nest.parameters):
                if (var := parameter.var).is_array:
                    element = "const " * (not parameter.is_written) + _element_type(var)
                    self.line(f"auto* {var.name} = reinterpret_cast<{element}*>(arguments[{place}]);")
                else:
                    self.line(f"const int64_t {var.name} = arguments[{place}];")
            yield

    def suite(self, head: str, block: loops.Block) -> None:
        with self.indented(f"{head} {{", "}"):
            self.block(block)

    def on_survey(self, survey: loops.Survey) -> None:
        self.line(f"if (int status = survey.take<survey_row>(arguments, {self.value(survey.stop)})) return status;")

    def on_parallel(self, loop: loops.Parallel) -> None:
        threads = "threads" if loop.only_if is None else f"{self.operand(loop.only_if)} ? threads : 1"
        function, arguments = f"for_rows<run_row, {str(bool(loop.sharing)).lower()}>", ""
        if loop.sharing == "every":
            function = "for_rows_together<run_row>"
        elif loop.private:
            parameters = [each.var for each in self.nest.parameters]
            function = f"for_parts<run_row, {len(parameters)}, {_TYPES[loop.private[0][0].dtype]}>"
            copies = (f"{{{parameters.index(array)}, {self.value(size)}}}" for array, size in loop.private)
            arguments = f", {{{', '.join(copies)}}}"
        self.line(f"return jf::{function}(arguments, survey, {self.value(loop.stop)}, {threads}{arguments});")

    def on_loop(self, loop: loops.Loop) -> None:
        if loop.is_vector:
            operators = {var.name: _OPENMP.get(str(how)) or self.infix[str(how)] for var, how in loop.carried.items()}
            clauses = [f"reduction({how} : {name})" for name, how in operators.items()]
            self.line(" ".join(["#pragma omp simd", *clauses, *[f"simdlen({loop.width})"] * bool(loop.width)]))
        index = loop.index.name
        step = f"++{index}" if loop.step == 1 else f"{index} += {self.value(loop.step)}"
        self.suite(
            f"for (int64_t {index} = {self.value(loop.start)}; {index} < {self.operand(loop.stop)}; {step})", loop.body
        )

    def on_if(self, branch: loops.If) -> None:
        head = f"if ({self.value(branch.condition)})"
        match branch:
            case loops.If(body=[loops.Return(status)], otherwise=[]):
                self.line(f"{head} return {self.value(status)};")
            case _:
                self.suite(head, branch.body)
                if branch.otherwise:
                    self.suite("else", branch.otherwise)

    def on_let(self, let: loops.Let) -> None:
        self.line(f"const {_TYPES[let.var.dtype]} {let.var.name} = {self.value(let.value)};")

    def on_declare(self, declare: loops.Declare) -> None:
        value = "" if declare.value is None else f" = {self.value(declare.value)}"
        self.line(f"{_TYPES[declare.var.dtype]} {declare.var.name}{value};")

    def on_allocate(self, allocate: loops.Allocate) -> None:
        name, element = allocate.var.name, _element_type(allocate.var)
        if allocate.slot is None:
            return self.line(f"alignas(64) {element} {name}[{self.value(loops.chained('mul', allocate.extents))}];")
        if allocate.var.dtype == torch.bool:  # Beside bytes, GCC wants 4 vectors of floats at a time, or takes none.
            element = "int32_t"
        self.line(f"auto* {name} = scratch.get<{element}>({allocate.slot}, {{{self.listed(*allocate.extents)}}});")
        self.line(f"if (!{name}) return jf::kOutOfMemory;")

    def on_update(self, update: loops.Update) -> None:
        self._assign(update.var, update.value, update.combine)

    def on_store(self, store: loops.Store) -> None:
        self._assign(
            op("load", store.array, store.offset, dtype=loops.dtype_of(store.array)), store.value, store.combine
        )

    def _assign(self, place: Var | Op, value: Value, combine: str | None) -> None:
        if combine is not None and combine not in self.infix:
            value, combine = op(combine, place, value, dtype=place.dtype), None
        self.line(f"{self.value(place)} {self.infix[combine] if combine else ''}= {self.value(value)};")

    def on_do(self, do: loops.Do) -> None:
        self.line(
            f"if (int status = {self.value(do.call)}) return status;" if do.may_fail else f"{self.value(do.call)};"
        )

    def on_return(self, end: loops.Return) -> None:
        self.line(f"return {self.value(end.status)};")

    def call(self, value: Op) -> str:
        if value.name in _FORMATS:
            return _FORMATS[value.name].format(*map(self.operand, value.args), type=_TYPES[value.dtype])
        return f"{_FUNCTIONS.get(value.name) or f'jf::{value.name}<{_TYPES[value.dtype]}>'}({self.listed(*value.args)})"

    def op_cast(self, cast: Op, value: Value) -> str:
        kind = _TYPES[cast.dtype]
        if loops.dtype_of(value) == torch.bool:  # GCC cannot vectorise the conversion.
            return f"{self.operand(value)} ? {kind}(1) : {kind}(0)"
        return f"static_cast<{kind}>({self.value(value)})"

    def op_round(self, rounding: Op, value: Value) -> str:
        return f"{_TYPES[rounding.attr]}::rounded({self.value(value)})"

    def op_merge(self, merge: Op, partial: Var, count: Value) -> str:
        return (
            f"share.merge({'&' * (not partial.is_array)}{partial.name}, {self.value(count)}, {self._combiner(merge)})"
        )

    def op_across(self, fold: Op, vector: Var) -> str:
        return f"jf::across({vector.name}, {self._combiner(fold)})"

    def _combiner(self, fold: Op) -> str:
        kind, combined = _TYPES[fold.dtype], self.value(op(fold.attr, Var("a"), Var("b"), dtype=fold.dtype))
        return f"[]({kind} a, {kind} b) {{ return {combined}; }}"

    def const(self, constant: Const) -> str:
        value, kind = constant.value, _TYPES[constant.dtype]
        if isinstance(value, float) and not math.isfinite(value):
            return f"jf::kNaN<{kind}>" if math.isnan(value) else f"({'-' * (value < 0)}jf::kInfinity<{kind}>)"
        text = "INT64_MIN" if value == -(2**63) and isinstance(value, int) else repr(value).lower()
        return f"{kind}({text})"


def _element_type(array: Var) -> str:
    return "uint8_t" if array.dtype == torch.bool else _TYPES[array.dtype]


def _dtype(array: Var) -> str:
    return f"{DTYPE_NUMBERS[array.dtype]} /* {str(array.dtype).removeprefix('torch.')} */"
