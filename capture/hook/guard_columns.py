"""Checks the guards on a long list of tensors or modules, such as a model's tables, a column at a time.

Dynamo keeps a dozen small objects for each module, and with hundreds of tables, walking them takes longer than the
lookup. Here `bags[k].mode == ...` for every `k` is one pass over a list. The conditions themselves stay the same.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch._dynamo import source as sources
from torch._dynamo.guards import convert_to_concrete_values, match_on_id_for_tensor
from torch._guards import Guard, GuardsSet

MIN_COLUMN = 16
_WARM_LOOP = 100

_TENSOR, _TYPE, _LACKS_ATTRIBUTE = "TENSOR_MATCH", "TYPE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT"
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_ATTRIBUTES = (sources.AttrSource, sources.UnspecializedParamBufferSource)
_ITEMS = (sources.GetItemSource, sources.DictGetItemSource)
_MODULES = (sources.UnspecializedNNModuleSource, sources.UnspecializedBuiltinNNModuleSource)

Test = Callable[[Iterable[Any]], bool]
Key = str | int | EllipsisType | None
"""A key of a dict or a list. None steps from an object to its `__dict__`, and `...` from a dict to its keys."""


class _Column(NamedTuple):
    """One condition on what `after` leads to from several items of a container."""

    container: tuple[Key, ...]
    after: tuple[Key, ...]
    kind: str
    absent: str | None


class _Cell(NamedTuple):
    guard: Guard
    key: Key
    value: Any


def fold_guards(output: Any) -> None:
    """Replaces the long columns among the guards of Dynamo's `output` by one guard."""
    columns, others = defaultdict[_Column, list[_Cell]](list), list[Guard]()
    for guard in sorted(output.guards, key=operator.attrgetter("name")):
        if (found := _locate(guard, output.local_scope)) is None:
            others.append(guard)
        else:
            columns[found[0]].append(found[1])
    chosen = {column: cells for column, cells in columns.items() if len({cell.key for cell in cells}) >= MIN_COLUMN}
    if not chosen:
        return
    # No two tensors but parameters may be the same object, and only a guard that sees them all can tell.
    tensors = {
        column: cells
        for column, cells in columns.items()
        if column.kind == _TENSOR and (column in chosen or not all(_may_alias(cell.value) for cell in cells))
    }
    objects = [id(cell.value) for cells in tensors.values() for cell in cells]
    if any(guard.create_fn_name() == _TENSOR for guard in others) or len(set(objects)) < len(objects):
        tensors = {}
    chosen = {column: cells for column, cells in chosen.items() if column.kind != _TENSOR} | tensors
    if folded := {cell.guard for cells in chosen.values() for cell in cells}:
        guards = [guard for guard in output.guards if guard not in folded]
        by_key = {column: {cell.key: cell.guard for cell in cells} for column, cells in chosen.items()}
        guards.append(sources.GlobalStateSource().make_guard(functools.partial(COLUMNS_MATCH, columns=by_key)))
        output.tracing_context.guards_context.dynamo_guards = GuardsSet(type(output.guards.inner)(guards))


def _may_alias(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter and torch._dynamo.config.skip_no_tensor_aliasing_guards_on_parameters


def _locate(guard: Guard, frame: dict[str, Any]) -> tuple[_Column, _Cell] | None:
    """None unless the guard is of a simple kind, and its value can be reached without running the user's code."""
    chain: list[Any] = [guard.originating_source]
    while isinstance(chain[0], sources.ChainedSource):
        chain.insert(0, chain[0].base)
    if type(chain[0]) is not sources.LocalSource:
        return None
    keys: list[Key] = [chain[0].local_name]
    value: Any = frame.get(chain[0].local_name)
    split = 0  # The place among the keys of that into the first long container.
    for link in chain[1:]:
        if type(link) in _ATTRIBUTES and _is_plain_attribute(value, link.member):
            keys += [None, link.member]
            value = vars(value)[link.member]
        elif type(link) in _ITEMS and _is_plain_item(value, link.index):
            split = split or len(keys) * (len(value) >= MIN_COLUMN)
            keys.append(link.index)
            value = value[link.index]
        elif type(link) is sources.ConstDictKeySource and type(value) is dict and not split:
            keys.append(...)
            split = len(keys) * (len(value) >= MIN_COLUMN)
            keys.append(link.index)
            value = list(value)[link.index]
        elif type(link) not in _MODULES:
            return None
    kind = guard.create_fn_name()
    if not (_can_check(guard, kind, value) and (split or kind == _TENSOR)):
        return None
    absent = getattr(guard.create_fn, "keywords", {}).get("attr")
    return _Column(tuple(keys[:split]), tuple(keys[split + 1 :]), kind, absent), _Cell(guard, keys[split], value)


def _is_plain_attribute(value: Any, name: str) -> bool:
    kind = type(value)
    if kind.__getattribute__ is not object.__getattribute__ or not kind.__dictoffset__:
        return False
    return name in vars(value) and not any(name in vars(base) for base in kind.__mro__)


def _is_plain_item(value: Any, key: Any) -> bool:
    if type(value) is dict:
        return type(key) in (str, int) and key in value
    return type(value) in (list, tuple) and type(key) is int and 0 <= key < len(value)


def _can_check(guard: Guard, kind: str, value: Any) -> bool:
    if kind == _TENSOR:
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        return is_plain and not value.is_nested and not match_on_id_for_tensor(guard)
    if kind in (_TYPE, _LACKS_ATTRIBUTE):
        return isinstance(value, torch.nn.Module) or (kind == _TYPE and type(value) is dict)
    return kind in ("CONSTANT_MATCH", "EQUALS_MATCH") and type(value) in _CONSTANTS


def COLUMNS_MATCH(builder: Any, guard: Guard, columns: dict[_Column, dict[Key, Guard]]) -> None:
    """Named as Dynamo's own kinds are. It runs after them, when the containers' types and lengths are known."""
    names = ", ".join(sorted({str(column.container[0]) for column in columns if column.container}))
    reason = f"the tensors and modules in {names} keep their types, shapes and settings"
    builder.add_python_lambda_leaf_guard_to_root(["___columns(L)"], [reason], {"___columns": _Check(columns, builder)})


class _Step(NamedTuple):
    """Makes a value from an earlier one, and tests it."""

    source: int
    """The number of that value. Value 0 holds the frame's locals, and each step adds one."""
    make: Callable[[Any], Any]
    tests: list[Test]


class _Check:
    """Holds no module and no tensor, so that it keeps none alive.

    A dict has a version that changes when it does. So the settings in a column of modules' dicts are tested once, and
    again only when one of those has a new version.
    """

    def __init__(self, columns: dict[_Column, dict[Key, Guard]], builder: Any) -> None:
        self._steps: list[_Step] = []
        self._numbers: dict[tuple[int, Any], int] = {}
        self._tensor_places, tensors = [], list[Guard]()
        settings = defaultdict[int, list[Test]](list)
        for column, guards in columns.items():
            after = column.after if column.absent is None else (*column.after, None)
            if column.kind == _TENSOR:
                self._tensor_places.append(self._reach(column.container, tuple(guards), after))
                tensors += guards.values()
                continue
            test = _test(column, expected := _each(builder.get, guards.values()))
            if column.absent is not None:
                settings[self._reach(column.container, tuple(guards), after)].append(test)
            elif after[-2:-1] == (None,) and not any(isinstance(each, torch.nn.Module) for each in expected):
                # The type of a constant or of a dict cannot change, as that of a module can.
                dicts = self._reach(column.container, tuple(guards), after[:-1])
                settings[dicts].append(functools.partial(_holds_for_item, test, _getter(after[-1])))
            else:
                self._steps[self._reach(column.container, tuple(guards), after) - 1].tests.append(test)
        for dicts, tests in settings.items():
            self._steps[dicts - 1].tests.extend([_UntilChanged(tests)] if _versions_follow_attributes() else tests)
        traced = builder.check_fn_manager.output_graph.input_source_to_sizes_strides
        forms = [traced[guard.originating_source] for guard in tensors]
        sizes: Any = [convert_to_concrete_values(form["size"]) for form in forms]
        strides: Any = [convert_to_concrete_values(form["stride"]) for form in forms]
        self._tensors = torch._C._dynamo.guards.TensorGuards(
            *map(builder.get, tensors), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )

    def __call__(self, frame: dict[str, Any]) -> bool:
        values: list[Any] = [frame]
        try:
            for source, step, tests in self._steps:
                values.append(value := step(values[source]))
                for test in tests:
                    if not test(value):
                        return False
        except (AttributeError, LookupError, TypeError):
            return False
        return self._tensors.check(*itertools.chain.from_iterable(values[place] for place in self._tensor_places))

    def _reach(self, container: tuple[Key, ...], keys: tuple[Key, ...], after: tuple[Key, ...]) -> int:
        place = 0
        for key in container:
            place = self._step(place, key, _getter(key))
        place = self._step(place, keys, operator.itemgetter(*keys) if keys[1:] else lambda items: [items[keys[0]]])
        for key in after:
            place = self._step(place, key, functools.partial(_each, _getter(key)))
        return place

    def _step(self, source: int, name: Any, step: Callable[[Any], Any]) -> int:
        if (source, name) not in self._numbers:
            self._steps.append(_Step(source, step, []))
            self._numbers[source, name] = len(self._steps)
        return self._numbers[source, name]


class _UntilChanged:
    """Tests of a column of dicts. No two dicts ever have one version."""

    def __init__(self, tests: list[Test]) -> None:
        self._tests, self._passed = tests, list[int]()

    def __call__(self, dicts: Iterable[Any]) -> bool:
        if (versions := _each(torch._C._dynamo.guards.dict_version, dicts)) != self._passed:
            if not all(test(dicts) for test in self._tests):
                return False
            self._passed = versions
        return True


@functools.cache
def _versions_follow_attributes() -> bool:
    """Python 3.13 sets an attribute without telling the dict that shows it. So may a loop that it has specialised."""
    holder, versions = type("Holder", (), {})(), set()
    for number in range(_WARM_LOOP):
        holder.number = number
        versions.add(torch._C._dynamo.guards.dict_version(vars(holder)))
    return len(versions) == _WARM_LOOP


def _holds_for_item(test: Test, getter: Callable[[Any], Any], dicts: Iterable[Any]) -> bool:
    return test(_each(getter, dicts))


def _getter(key: Key) -> Callable[[Any], Any]:
    return operator.attrgetter("__dict__") if key is None else list if key is ... else operator.itemgetter(key)


def _each(function: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    return list(map(function, values))


def _test(column: _Column, expected: list[Any]) -> Test:
    if (absent := column.absent) is not None:
        return lambda dicts: not any(map(operator.contains, dicts, itertools.repeat(absent)))
    types = _each(type, expected)
    if column.kind == _TYPE:
        return lambda found: _each(type, found) == types

    def are_equal(found: Any) -> bool:
        """Settings are seldom set again, so most calls need only the first pass."""
        return all(map(operator.is_, found, expected)) or (_each(type, found) == types and list(found) == expected)

    return are_equal
