"""Counts the row loops in the source of installed packages, their forms, and what would stop jagfuse.

python benchmarks/survey.py [PACKAGE ...] [--list]

This is a static estimate. It imports and runs none of the packages' code, and knows no types: a loop counts as a
row loop by what it iterates and by having tensor operations in its body. An operation counts as supported if
jagfuse's own tables have a rule, a composite or a handler of that name, or torch can decompose it. Only
`jagfuse.explain` on a real call says whether a loop is batched.
"""

import argparse
import ast
import functools
import gc
import re
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch._decomp import core_aten_decompositions

from jagfuse.capture.tracing.calls import HANDLERS
from jagfuse.passes.batching.rules.table import COMPOSITES, RULES

PACKAGES = ("transformers", "sentence_transformers", "torch_geometric", "torchrec")
LoopNode = ast.For | ast.ListComp | ast.GeneratorExp
TORCH_MODULES = re.compile(r"(torch|F|nn\.functional|torch\.nn\.functional)$")
FORMS = {
    "split pieces": re.compile(r"(torch\.split\(|\.split(_with_sizes)?\((?![\"')]))"),
    "unbind": re.compile(r"\.unbind\("),
    "tolist": re.compile(r"\.tolist\(\)"),
    "range over a size": re.compile(r"range\(.*(\.shape\[0\]|\.size\(0\)|batch|bsz|num_graphs|num_images)"),
    "range over len": re.compile(r"range\((\d, )?len\((?!self\.)"),
    "rows by name": re.compile(r"(?<!self\.)\b\w*(lengths|lens|offsets|_ids|mask|logits|embeddings|boxes|scores)\b"),
}
"""The first that matches the iterated expression names the loop's form."""
MAY_HOLD_A_FORM = re.compile(
    r"for [^\n]*(split|unbind|tolist|range|len|offsets|_ids|mask|logits|embed|boxes|scores|\($)", re.M
)
"""A quick test that spares most files from being parsed."""
STATEMENTS = {ast.Break: "break", ast.Return: "return", ast.Yield: "yield", ast.Try: "try", ast.While: "while"}
TO_HOST = ("numpy", "cpu")
NOT_TENSOR_METHODS = {*dir(str), *dir(list), *dir(dict), *dir(set)}


class Loop(NamedTuple):
    place: str
    form: str
    blockers: set[str]


def _names(table: object) -> set[str]:
    return {getattr(key, "__name__", str(key)).partition(".")[0] for key in table}


@functools.cache
def _known_names() -> set[str]:
    return _names(RULES) | _names(COMPOSITES) | _names(HANDLERS) | _names(core_aten_decompositions())


@functools.cache
def operator_blocker(name: str) -> str | None:
    """What stands against the tensor operation of this name, if anything."""
    if name in TO_HOST:
        return f"leaves the device: {name}"
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    tags = {tag for op in overloads for tag in op.tags}
    if torch.Tag.nondeterministic_seeded in tags and name not in ("dropout", "scaled_dot_product_attention"):
        return f"random numbers: {name}"
    decomposes = any(op._can_decompose() for op in overloads if torch._C._dispatch_has_kernel(op.name()))
    is_python = not any(torch._C._dispatch_has_kernel(op.name()) for op in overloads)
    if is_python or decomposes or torch.Tag.pointwise in tags or {name, name.removesuffix("_")} & _known_names():
        return None
    return f"no rule: {name}" if torch.Tag.dynamic_output_shape in tags else f"no rule for ragged rows: {name}"


def tensor_operation(call: ast.Call) -> str | None:
    if not isinstance(call.func, ast.Attribute):
        return None
    name, owner = call.func.attr, ast.unparse(call.func.value)
    is_method = hasattr(torch.Tensor, name) and name not in NOT_TENSOR_METHODS and owner not in ("np", "math", "self")
    return name if is_method or TORCH_MODULES.match(owner) else None


def blockers_of(node: ast.AST) -> Iterator[str | None]:
    yield STATEMENTS.get(type(node))
    if isinstance(node, ast.Call):
        callee = ast.unparse(node.func)
        if name := tensor_operation(node):
            yield operator_blocker(name)
        elif callee.startswith(("np.", "numpy.")):
            yield "numpy"
        elif callee.startswith(("print", "logger.", "warnings.")):
            yield "printing or logging"


def loop_nodes(node: ast.AST, function: str) -> Iterator[tuple[str, LoopNode]]:
    """Every loop under `node`, with the name of the function that holds it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, LoopNode):
            yield function, child
        if not isinstance(child, ast.Name | ast.Constant):
            yield from loop_nodes(child, child.name if isinstance(child, ast.FunctionDef) else function)


def row_loop(node: LoopNode, place: str) -> Loop | None:
    if isinstance(node, ast.For):
        iterated, body = node.iter, node.body
    else:
        iterated, body = node.generators[0].iter, [node.elt, *node.generators[0].ifs]
    source = ast.unparse(iterated)
    form = next((name for name, pattern in FORMS.items() if pattern.search(source)), None)
    inside = [child for statement in body for child in ast.walk(statement)]
    calls_torch = any(isinstance(child, ast.Call) and tensor_operation(child) for child in inside)
    slices = any(isinstance(child, ast.Subscript) and isinstance(child.slice, ast.Tuple) for child in inside)
    if form is None or not (calls_torch or slices):
        return None
    return Loop(place, form, {blocker for child in inside for blocker in blockers_of(child) if blocker})


def loops_in(folder: Path) -> Iterator[Loop]:
    for path in sorted(folder.rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        # transformers generates its modeling files from the modular ones, which would count twice.
        is_counted = not path.stem.startswith("modular_") and "tests" not in path.relative_to(folder).parts
        if not (is_counted and "import torch" in text and MAY_HOLD_A_FORM.search(text)):
            continue
        for function, node in loop_nodes(ast.parse(text), "<module>"):
            if loop := row_loop(node, f"{path.relative_to(folder.parent)}:{node.lineno} {function}"):
                yield loop


def print_counts(title: str, counts: Counter[str]) -> None:
    print(f"\n{title}", *(f"{count:6}  {name}" for name, count in counts.most_common(20)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("packages", nargs="*", default=PACKAGES, help="import names")
    parser.add_argument("--list", action="store_true", help="print every loop")
    options = parser.parse_args()
    gc.freeze()  # or every collection during parsing walks all of torch
    loops: list[Loop] = []
    for package in options.packages:
        if (spec := find_spec(package)) is None or not spec.submodule_search_locations:
            print(f"{package} is not an installed package")
            continue
        found = list(loops_in(Path(spec.submodule_search_locations[0])))
        print(f"{package}: {len(found)} row loops, {sum(not loop.blockers for loop in found)} with no known blocker")
        loops += found
    print_counts("Forms", Counter(loop.form for loop in loops))
    print_counts("Blockers, in loops", Counter(blocker for loop in loops for blocker in loop.blockers))
    if options.list:
        print("", *(f"{loop.place} | {loop.form} | {', '.join(sorted(loop.blockers))}" for loop in loops), sep="\n")


if __name__ == "__main__":
    main()
