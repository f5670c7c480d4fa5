"""Which folder may import which, and where torch's private names may appear."""

import ast
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "ir": set(),
    "capture": {"ir"},
    "passes": {"ir"},
    "kernels": {"ir"},
    "lowering": {"ir", "kernels"},
}
DYNAMOS = ("torch._dynamo", "torch._C._dynamo", "torch._guards.Guard")
# Named tuples, Python's `random`, and the method that a module overrides to load its state.
NOT_PRIVATE_TO_TORCH = {"_replace", "_make", "_inst", "_load_from_state_dict"}
DYNAMOS_ATTRIBUTES = {"_compile", "_get_modified_vars", "_nonvar_fields"}


def imports_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name, node.lineno) for alias in node.names)


def imports_of(folder):
    """Each imported name in full, with the place that imports it."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        yield from ((name, f"{path}:{line}") for name, line in imports_in(ast.parse(path.read_text())))


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_the_layers_below_it(layer):
    allowed = tuple(f"jagfuse.{name}." for name in {layer, *MAY_IMPORT[layer]})
    ours = [(name, place) for name, place in imports_of(layer) if name.partition(".")[0] == "jagfuse"]
    assert ours
    assert [(name, place) for name, place in ours if not f"{name}.".startswith(allowed)] == []


def test_only_capture_imports_dynamo():
    users = {layer for layer in MAY_IMPORT for name, _ in imports_of(layer) if name.startswith("torch._dynamo")}
    assert users == {"capture"}


def private_names(source):
    """The dotted names under `torch`, and the attributes of other objects, that begin with one underscore."""
    tree = ast.parse(source)
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    inner = {node.value for node in attributes}
    dotted = [name for name, _ in imports_in(tree)] + [ast.unparse(node) for node in attributes if node not in inner]
    found = {name for name in dotted if re.match(r"torch(?!\.ops\b)(\.\w+)*\._[^_]", name)}
    owners = ("self", "cls", "super()", "aten", "torch")
    return found | {
        node.attr
        for node in attributes
        if re.match("_[^_]", node.attr) and ast.unparse(node.value).partition(".")[0] not in owners
    }


def test_private_names_are_found():
    source = "from torch._ops import OpOverload\ntorch._C._has_storage(x._base)\nself._own, aten._to_copy, x.__class__"
    assert private_names(source) == {"torch._ops.OpOverload", "torch._C._has_storage", "_base"}


def test_private_names_of_torch_stay_in_compat_and_those_of_dynamo_in_capture():
    walk = os.walk(ROOT / "jagfuse", followlinks=True)
    paths = [Path(parent, name) for parent, _, names in walk for name in names if name.endswith(".py")]
    sources = {path.relative_to(ROOT / "jagfuse"): path.read_text() for path in paths}
    strays = {}
    for path, source in sources.items():
        neighbours = "".join(text for other, text in sources.items() if other.parent == path.parent)
        names = private_names(source) - NOT_PRIVATE_TO_TORCH - set(re.findall(r"\bself\.(_\w+)", neighbours))
        if path.parts[0] == "capture":
            names = {name for name in names - DYNAMOS_ATTRIBUTES if not name.startswith(DYNAMOS)}
        if names and path.parts[:2] != ("ir", "compat"):
            strays[str(path)] = names
    assert strays == {}
