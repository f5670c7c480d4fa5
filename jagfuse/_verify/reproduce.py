"""Writes a folder whose `reproduce.py` shows a difference again, in a new process."""

import builtins
import contextlib
import importlib
import marshal
import pickle
import runpy
import sys
import tempfile
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from jagfuse._verify.compare import Precision, Reference
from jagfuse._verify.trial import observe
from jagfuse.ir.compat.inductor import inductor_config
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.diagnostics import Stage, log

_SCRIPT = '''\
"""Shows again a difference that jagfuse's option `verify` found. It exits with 1 for as long as there is one.

case.pt holds the arguments. before.py is the last graph that was right, and after.py the first that was wrong.
Without after.py, the fault lies outside the passes, and the code is compiled again.
If the code uses operators of your own, import the module that defines them here.
"""

import sys
from pathlib import Path

from jagfuse._verify.reproduce import replay

sys.exit(replay(Path(__file__).parent))
'''


@dataclass
class Case:
    arguments: dict[str, Any]
    written: Collection[str] | None
    precision: Precision
    options: dict[str, Any]
    pins_draws: bool
    function: Callable[..., Any] | None = None
    """Takes `arguments["args"]` and `arguments["kwargs"]`. Without it, the case is about graphs."""


def function_of(stage: Stage) -> Callable[..., Any]:
    namespace: dict[str, Any] = {"constants": stage.constants}
    exec(compile(stage.code, f"<graph after {stage.name}>", "exec"), namespace)
    return namespace["forward"]


def write(case: Case, **stages: Stage) -> Path | None:
    """The script, or None if the case holds something that cannot be pickled."""
    modes = {"grad": torch.is_grad_enabled()}
    casts = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    saved = {"case": case, "autocast": casts, "constants": {name: stage.constants for name, stage in stages.items()}}
    try:
        folder = Path(tempfile.mkdtemp(prefix="jagfuse-verify-"))
        torch.save(saved | modes, folder / "case.pt", pickle_module=sys.modules[__name__])
        for name, stage in stages.items():
            (folder / f"{name}.py").write_text(stage.code, encoding="utf-8")
        (script := folder / "reproduce.py").write_text(_SCRIPT)
    except (AttributeError, OSError, RuntimeError, TypeError, pickle.PicklingError) as error:
        log.warning("no script could be written for the difference: %s", error)
        return None
    return script


def replay(folder: Path) -> str | None:
    saved = torch.load(folder / "case.pt", weights_only=False)
    case: Case = saved["case"]
    graphs = {
        name: runpy.run_path(str(folder / f"{name}.py"), {"constants": constants})["forward"]
        for name, constants in saved["constants"].items()
    }
    before = case.function or graphs["before"]
    after = graphs.get("after") or torch.compile(before, backend="jagfuse", options=case.options)
    weights, changed = _weights(case.arguments), set[str]() if case.function else None

    def run(function: Any, **settings: Any) -> Any:
        def call(given: dict[str, Any]) -> Any:
            return function(*given["args"], **given["kwargs"]) if case.function else function(*given.values())

        settings["pins_draws"] = case.pins_draws
        return observe(call, case.arguments, case.written, weights=weights, changed=changed, **settings)

    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.set_grad_enabled(saved["grad"]))
        modes.enter_context(inductor_config.patch(fallback_random=True))
        for kind, dtype in saved["autocast"].items():
            modes.enter_context(torch.autocast(kind, dtype))
        actual = run(after, is_eager=False)
        return Reference(lambda nudge: run(before, is_eager=True, nudge=nudge), case.precision).difference(actual)


def _weights(arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    models = torch.nn.ModuleList(each for each in tree_leaves(arguments) if isinstance(each, torch.nn.Module))
    return dict(models.named_parameters()) | dict(models.named_buffers())


class Pickler(pickle.Pickler):
    """Saves by value the functions that another process could not import. `torch.save` finds it by this name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if not isinstance(value, types.FunctionType) or _is_importable(value):
            return NotImplemented
        used = {name: value.__globals__[name] for name in _names(value.__code__) & value.__globals__.keys()}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        state = (used, cells, value.__defaults__, value.__kwdefaults__)
        return _empty_function, (marshal.dumps(value.__code__),), state, None, None, _fill_function


def _is_importable(function: types.FunctionType) -> bool:
    home = None if function.__module__ == "__main__" else sys.modules.get(function.__module__)
    return getattr(home, function.__qualname__, None) is function


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def _empty_function(code: bytes) -> types.FunctionType:
    loaded = marshal.loads(code)
    return types.FunctionType(
        loaded,
        {"__name__": "__main__", "__builtins__": builtins},
        closure=(*(types.CellType() for _ in loaded.co_freevars),),
    )


def _fill_function(function: types.FunctionType, state: Any) -> None:
    used, contents, function.__defaults__, function.__kwdefaults__ = state
    function.__globals__.update(used)
    for cell, value in zip(function.__closure__ or (), contents, strict=True):
        cell.cell_contents = value
