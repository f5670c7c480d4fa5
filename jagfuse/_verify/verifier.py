"""Checks one compiled graph, and the frame around it, and finds who is responsible for a difference."""

import dataclasses
import inspect
import itertools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from jagfuse._verify import reproduce
from jagfuse._verify.compare import Precision, Reference
from jagfuse._verify.trial import Facts, Nudge, observe
from jagfuse.capture.entry import retry
from jagfuse.capture.entry.generators import generators_of
from jagfuse.ir.compat.autograd import gradient_hooks
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.diagnostics import Journal, Stage, VerificationError, log, warn_once
from jagfuse.ir.effects import is_collective, is_opaque
from jagfuse.ir.options import Options
from jagfuse.ir.symbols import fake, memory

CALLS = 3


class _NotRepeatable(Exception):
    """The frame would change or differentiate a tensor that is not among its arguments."""


class Verifier:
    """Made before the passes change `module`."""

    def __init__(self, module: fx.GraphModule, journal: Journal, options: Options) -> None:
        self._journal, self._options = journal, options
        self._names = [_spelled(node) for node in module.graph.find_nodes(op="placeholder")]
        self._written = [self._names[place] for place in retry.written_inputs(module)]
        graphs = [module.graph, *(node.meta["body"].graph for node in module.graph.nodes if "body" in node.meta)]
        nodes = [node for graph in graphs for node in graph.nodes]
        self._communicates = any(is_collective(node) and not is_opaque(node) for node in nodes)
        dtypes = {each.dtype for node in nodes for each in tree_leaves(fake(node)) if isinstance(each, Tensor)}
        if torch.get_float32_matmul_precision() != "highest":
            dtypes.add(torch.bfloat16)
        self._eps = max((torch.finfo(each).eps for each in dtypes if each.is_floating_point), default=2.0**-52)
        self._module, self._has_loops, self._pins_draws = module, len(graphs) > 1, False
        self._graph_calls = self._frame_calls = 0
        self._thread = threading.local()

    def around(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        if not self._journal.rewrites or self._communicates:
            self._frame_calls = CALLS
            if self._journal.rewrites:
                warn_once(f"{self._journal.rewrites[0].where} is not verified, since its graph talks to other ranks")
            return graph
        draws_its_own = self._has_loops or any(each.pass_name == "padding" for each in self._journal.rewrites)
        self._pins_draws = draws_its_own and bool(generators_of(self._module))

        def run(*args: Any) -> Any:
            if trial := getattr(self._thread, "trial", None):
                own, weights, checks = trial
                self._admit(args, own, weights)
            else:
                checks, self._graph_calls = self._graph_calls < CALLS, self._graph_calls + 1
            if checks:
                self._check_graph(graph, dict(zip(self._names, args, strict=True)))
            return graph(*args)

        return run

    def _check_graph(self, graph: Callable[..., Any], inputs: dict[str, Any]) -> None:
        def run(function: Callable[..., Any], nudge: Nudge | None = None) -> Facts:
            settings: Any = {"is_eager": function is not graph, "nudge": nudge, "pins_draws": self._pins_draws}
            return observe(lambda own: function(*own.values()), inputs, self._written, **settings)

        if (actual := _unless_it_fails(lambda: run(graph))) is None:
            return
        case, stages = self._case(inputs, self._written), self._journal.stages
        captured = reproduce.function_of(stages[0])
        reference = Reference(lambda nudge: run(captured, nudge), case.precision)
        if (found := reference.difference(actual)) is None:
            return log.info("%s equals the original on this call", self._journal.rewrites[0].where)
        for before, after in itertools.pairwise(stages):
            if after.code != before.code and self._is_wrong(after, run, reference):
                self._fail(after.name, found, reproduce.write(case, before=before, after=after))
        self._fail("lowering", found, reproduce.write(case, before=stages[0]))

    @staticmethod
    def _is_wrong(stage: Stage, run: Callable[..., Facts], reference: Reference) -> bool:
        facts = _unless_it_fails(lambda: run(reproduce.function_of(stage)))
        return facts is not None and reference.difference(facts) is not None

    @property
    def checks_frames(self) -> bool:
        return self._frame_calls < CALLS

    def check_frame(
        self, original: Callable[..., Any], compiled: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Compares a whole frame, whose only effects must be those of its graph."""
        self._frame_calls += 1
        signature, weights, changed = inspect.signature(original), dict[str, Tensor](), set[str]()
        arguments = signature.bind(*args, **kwargs).arguments

        def run(function: Callable[..., Any], nudge: Nudge | None = None, checks_graph: bool = False) -> Facts:
            def call(own: dict[str, Any]) -> Any:
                bound = inspect.BoundArguments(signature, own)
                self._thread.trial = (own, weights, checks_graph)
                try:
                    return function(*bound.args, **bound.kwargs)
                finally:
                    self._thread.trial = None

            settings: Any = {"is_eager": function is original, "nudge": nudge, "pins_draws": self._pins_draws}
            return observe(call, arguments, None, weights=weights, changed=changed, **settings)

        if (actual := _unless_it_fails(lambda: run(compiled))) is None:
            return
        case = self._case({"args": args, "kwargs": kwargs}, None)
        if found := Reference(lambda nudge: run(original, nudge), case.precision).difference(actual):
            run(compiled, checks_graph=True)
            self._fail("capture", found, reproduce.write(dataclasses.replace(case, function=original)))

    def _admit(self, inputs: Sequence[Any], own: dict[str, Any], weights: dict[str, Tensor]) -> None:
        """Sees the graph's inputs before it runs in a trial of the frame, and notes the weights among them."""
        copies = [
            each for each in tree_leaves(own) if isinstance(each, Tensor) and type(each) is not torch.nn.Parameter
        ]
        copied = set(map(memory, copies))
        for name, value in zip(self._names, inputs, strict=True):
            if not isinstance(value, Tensor) or memory(value) in copied:
                continue
            learns = value.requires_grad and torch.is_grad_enabled()
            is_packed = name.startswith("jagfuse_packed")
            if name in self._written or (learns and not is_packed and (not value.is_leaf or gradient_hooks(value))):
                raise _NotRepeatable(name)
            if not is_packed:
                weights[name] = value

    def _case(self, arguments: dict[str, Any], written: list[str] | None) -> reproduce.Case:
        precision = Precision(self._eps, _most_elements(arguments))
        options = dataclasses.asdict(self._options) | {"verify": False}
        return reproduce.Case(arguments, written, precision, options, self._pins_draws)

    def _fail(self, culprit: str, found: str, script: Path | None) -> NoReturn:
        rewrites = [each for each in self._journal.rewrites if each.pass_name == culprit] or self._journal.rewrites
        lines = [f"{rewrites[0].where}: the compiled code differs from the original: {found}"]
        lines.append(f"responsible: {f'the pass {culprit}' if culprit == rewrites[0].pass_name else culprit}")
        lines += [f"  {finding}" for finding in dict.fromkeys(rewrites)]
        lines.append(f"to reproduce it: python {script}" if script else "the case could not be saved as a script")
        lines.append("to go on: put that code in `with jagfuse.as_written():`")
        raise VerificationError("\n".join(lines), culprit, script)


def _unless_it_fails(trial: Callable[[], Facts]) -> Facts | None:
    """A failure is not a wrong answer: the real call meets it too, and raises or runs the original."""
    try:
        return trial()
    except VerificationError:
        raise
    except Exception as error:
        log.info("a trial of the compiled code is not compared: %r", error)
        return None


def _most_elements(tree: Any) -> int:
    sizes = [
        (each.values() if each.is_nested else each).numel() for each in tree_leaves(tree) if isinstance(each, Tensor)
    ]
    return max(sizes, default=1)


def _spelled(placeholder: fx.Node) -> str:
    """`L['self']._modules['a']._parameters['weight']` arrives as `l_self_modules_a_parameters_weight_`."""
    return placeholder.name.removeprefix("l_").removesuffix("_") if placeholder.name[:2] == "l_" else placeholder.name
