"""Writes a graph as a Python module that runs. A row loop is a `for` again, so this is also its reference meaning."""

import math
import operator
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.operators import OpOverload, OpOverloadPacket
from jagfuse.ir.diagnostics import Location
from jagfuse.ir.symbols import fake

_SPELLINGS: dict[Any, str] = {
    operator.getitem: "{}[{}]",
    body_ops.subscript: "{}[{}]",
    body_ops.item: "{}.item()",
    row_loop.piece: "{0}.narrow({1}, int({2}[:{3}].sum()), {4})",
    row_loop.partition: "torch.empty({1}, 0).split({0}.tolist())",
    row_loop.assume: "torch._check(bool({0}) == {1}, lambda: {3})",
    **{getattr(operator, name): f"{{}} {sign} {{}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))},
}
_ORIGINALS = {body_ops.assign: operator.setitem, body_ops.narrow: torch.narrow, body_ops.logsumexp: torch.logsumexp}
_KEPT = (row_loop.either, row_loop.carry_out, row_loop.last)
"""Each gives one of the body's own values, of which a loop returns a copy."""
_RESULTS = (*_KEPT, row_loop.collect, row_loop.concatenate, row_loop.ran, row_loop.exit_of)


def joined(items: list[Tensor], dim: int, empty: Tensor) -> Tensor:
    """`torch.cat` of what a loop collected, which may be nothing."""
    return torch.cat([item for item in items if item.shape[dim]] or items or [empty], dim)


@dataclass(eq=False)
class _Block:
    header: str
    parent: "_Block | None" = None
    before: list[str] = field(default_factory=list)
    statements: "list[str | _Block]" = field(default_factory=list)
    ending: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        inner = [line for each in self.statements for line in ([each] if isinstance(each, str) else each.lines())]
        return [*self.before, self.header, *(f"    {line}" for line in inner + self.ending or ["pass"])]

    def holds(self, other: "_Block | None") -> bool:
        return other is not None and (other is self or self.holds(other.parent))


class Listing:
    """`source` defines `forward`. It reads `constants`, the objects that have no spelling."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.constants: list[Any] = []
        self._module, self._imports = module, {"torch"}
        self._functions: list[str] = []
        self._function("forward", module.graph, is_loop=False)
        self.source = "\n\n\n".join(["\n".join(f"import {name}" for name in sorted(self._imports)), *self._functions])
        self.source += "\n"

    def _function(self, name: str, graph: fx.Graph, is_loop: bool) -> None:
        top = block = _Block(f"def {name}({', '.join(map(_name, graph.find_nodes(op='placeholder')))}):")
        scopes: dict[Any, _Block] = {}
        homes: dict[fx.Node, _Block] = {}
        for node in graph.nodes:
            home = block
            if node.target in (row_loop.each, row_loop.when):
                first = self._text(node.args[0])
                test = f"if {'' if node.args[-1] is True else 'not '}{first}:"
                header = f"for {_name(node)} in range({first}):" if node.target is row_loop.each else test
                block.statements.append(home := _Block(header, block))
                block = scopes[node] = home
            elif node.target is row_loop.close:
                block = block.parent or top
            elif node.target is row_loop.carried:
                scopes[node.args[0]].before.append(f"next_{node.name} = {self._text(node.args[1])}")
                block.statements.append(f"{_name(node)} = next_{node.name}")
            elif node.target is row_loop.stop:
                loop, way_out = scopes[node.args[0]], f"exit_from_{node.all_input_nodes[0].name}"
                loop.before += [] if loop.ending else [f"{way_out} = 0"]
                loop.ending = [f"if {way_out}:", "    break"]
                block.statements.append(f"{way_out} = {node.args[1]}")
            elif node.target in _RESULTS:
                block.statements += self._result(node, scopes)
            elif node.op == "output" and is_loop:
                results = (self._as_tensor(result) + ".clone()" * (result.target in _KEPT) for result in node.args[0])
                block.statements.append(f"return [{', '.join(results)}]")
            elif node.op == "output":
                block.statements.append(f"return {self._text(node.args[0])}")
            elif node.op != "placeholder":
                # What is computed from a closed loop's values is computed for each of its rows.
                for source in node.all_input_nodes:
                    home = homes[source] if home.holds(homes[source]) else home
                line = f"  # line {where.line}" if (where := Location.of(node)).line else ""
                home.statements.append((f"{_name(node)} = " if node.users else "") + self._call(node) + line)
            homes[node] = home
        self._functions.append("\n".join(top.lines()))

    def _result(self, node: Any, scopes: dict[Any, _Block]) -> list[str]:
        """Adds to a closed scope what gives `node` its value, and returns what must follow the scope."""
        name, args = _name(node), node.args
        if node.target is row_loop.either:
            for scope, value in (args[:2], args[2:]):
                scopes[scope].statements.append(f"{name} = {self._as_kind_of(node, value)}")
            return []
        if node.target is row_loop.last:
            scopes[args[0]].statements.append(f"{name} = {self._text(args[1])}")
            return []
        if node.target is row_loop.ran:
            scopes[args[0]].before.append(f"{name} = torch.tensor(0, device={str(args[2])!r})")
            scopes[args[0]].statements.append(f"{name} = {name} + {' + '.join(map(_name, args[3:])) or 1}")
            return [f"{name} = {name} >= {args[1]}"]
        if node.target is row_loop.exit_of:
            return [f"{name} = exit_from_{args[0].name}"]
        if node.target is row_loop.carry_out:
            scopes[args[0]].statements.append(f"next_{args[1].name} = {self._text(args[2])}")
            return [f"{name} = next_{args[1].name}"]
        item, dim = (self._as_tensor(args[0]) + "[None]", 0) if node.target is row_loop.collect else args[:3:2]
        scopes[args[1]].before.append(f"{name} = []")
        scopes[args[1]].statements.append(f"{name}.append({item if isinstance(item, str) else _name(item)})")
        like = fake(node)
        shape = [0 if at == dim else size if isinstance(size, int) else 1 for at, size in enumerate(like.shape)]
        empty = f"torch.zeros({shape}, dtype={like.dtype}, device={str(like.device)!r})"
        return [f"{name} = {self._text(joined)}({name}, {dim}, {empty})"]

    def _as_tensor(self, value: Any) -> str:
        if isinstance(example := fake(value), Tensor) or example is None:
            return self._text(value)
        return f"torch.as_tensor({self._text(value)}, dtype={row_loop.SCALAR_DTYPES[row_loop.kind_of(example)]})"

    def _as_kind_of(self, node: fx.Node, value: Any) -> str:
        if isinstance(like := fake(node), Tensor) and not isinstance(fake(value), Tensor):
            return f"torch.as_tensor({self._text(value)}, dtype={like.dtype}, device={str(like.device)!r})"
        return self._text(value)

    def _call(self, node: Any) -> str:
        args = [self._text(arg) for arg in node.args]
        if node.target in _SPELLINGS and not node.kwargs:
            return _SPELLINGS[node.target].format(*(f"({arg})" if arg[0] == "-" else arg for arg in args))
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(node.target)(self._module))
        if node.op == "call_method":
            callee = f"{args.pop(0)}.{node.target}"
        elif node.op == "call_module":
            callee = self._constant(self._module.get_submodule(node.target))
        elif node.target is row_loop.row_loop:
            self._function(callee := f"body_of_{node.name}", node.meta["body"].graph, is_loop=True)
        else:
            callee = self._text(_ORIGINALS.get(node.target, node.target))
        return f"{callee}({', '.join([*args, *(f'{key}={self._text(value)}' for key, value in node.kwargs.items())])})"

    def _text(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return _name(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if type(value) in (tuple, torch.Size):
            return f"({', '.join(map(self._text, value))}{',' * (len(value) == 1)})"
        if isinstance(value, slice):
            return f"slice{self._text((value.start, value.stop, value.step))}"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self._text(key)}: {self._text(each)}" for key, each in value.items()) + "}"
        if type(value) is float and not math.isfinite(value):
            return f"float({str(value)!r})"
        if type(value) in (
            bool,
            int,
            float,
            str,
            type(None),
            type(...),
            torch.dtype,
            torch.layout,
            torch.memory_format,
        ):
            return repr(value)
        if isinstance(value, torch.device):
            return f"torch.{value!r}"
        if isinstance(value, OpOverload | OpOverloadPacket):
            return f"torch.ops.{value}"
        name = getattr(value, "__name__", "")
        for home in ("torch", "torch.nn.functional", "operator", getattr(value, "__module__", None) or ""):
            if home != "__main__" and name and getattr(sys.modules.get(home), name, None) is value:
                self._imports.add(home)
                return f"{home}.{name}"
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"constants[{len(self.constants) - 1}]"


def _name(node: fx.Node) -> str:
    is_taken = node.name in ("constants", "torch", "jagfuse", "operator", "math", "builtins")
    return node.name + "_" * is_taken
