"""The variables that stand, inside Dynamo, for rows and for values that a lifted loop has made unavailable."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy
import torch
from torch._dynamo.variables import (
    ConstDictVariable,
    GetAttrVariable,
    ListVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import ValueMutationExisting, ValueMutationNew

from jagfuse.capture.entry import lists, unpacking
from jagfuse.capture.tracing import rows, values
from jagfuse.capture.tracing.audit.doubts import MIXED_TYPES, UNKNOWN, Trait
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.rows import RowSequence
from jagfuse.capture.tracing.sites import Site
from jagfuse.ir.diagnostics import Declined

ONE_BY_ONE = "needs the items of a list of rows one by one"
STALE = "rows are used after gradients were turned on, or their tensor was reshaped in place"


class Refusal(BaseException):
    """Dynamo did something to a variable that it cannot stand for. It passes Dynamo's own handlers."""

    def __init__(self, variable: "Opaque", reason: str) -> None:
        super().__init__(reason)
        self.variable, self.reason = variable, reason


class Opaque(VariableTracker):
    """Refuses whatever the tracer does not handle before Dynamo sees it."""

    _nonvar_fields = {"sites", "reason", "parts", "kind", "reads", *VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, sites: Iterable[Site], reason: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sites, self.reason = frozenset(sites), reason

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(self, self.reason)

    python_type = reconstruct = refuse


_REFUSED = ("as_proxy", "unpack_var_sequence", "call_", "var_getattr", "next_variable", "sq_", "mp_", "tp_", "nb_")
for _name, _member in vars(VariableTracker).items():
    if callable(_member) and (_name.startswith(_REFUSED) or _name.endswith("_impl")):
        setattr(Opaque, _name, Opaque.refuse)


class RowsVariable(Opaque):
    """A list, a tuple, a range or an iterator of rows. `sites` are where it came from."""

    def __init__(self, parts: Sequence[RowSequence], kind: Any, sites: Iterable[Site], **kwargs: Any) -> None:
        kwargs.setdefault("mutation_type", ValueMutationExisting() if "source" in kwargs else ValueMutationNew())
        super().__init__(sites, ONE_BY_ONE, **kwargs)
        self.parts, self.kind = list(parts), kind
        self.is_spent = False
        self.additions = 0
        """How often it has been added to."""
        self.reads: list[tuple[RowsVariable, int]] = []
        """For an iterator: the lists that it runs over, with their `additions` when it was made."""

    @property
    def rows(self) -> RowSequence:
        if any(map(rows.is_stale, self.parts)):
            raise Refusal(self, STALE)
        self.parts = [rows.join(self.parts, self.sites)]
        return self.parts[0]

    def length(self) -> Any:
        return sum(values.example(part.count()) for part in self.parts)

    def take(self) -> RowSequence:
        """Its rows, to iterate over. An iterator can only give them once."""
        if self.is_spent or any(source.additions != additions for source, additions in self.reads):
            self.refuse()
        self.is_spent = self.kind not in (list, tuple, range, numpy.ndarray)
        return self.rows

    def derived(self, content: RowSequence, kind: type | None = None) -> "RowsVariable":
        return RowsVariable([content], kind or self.kind, self.sites).reading([self])

    def reading(self, sources: Iterable[Any]) -> "RowsVariable":
        """Makes an iterator depend on `sources`: eager's would see what is added to them later."""
        if self.kind not in (list, tuple, range):
            for source in (each for each in sources if isinstance(each, RowsVariable)):
                self.reads += [(source, source.additions), *source.reads]
        return self

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        return GetAttrVariable(self, name) if name in ("append", "extend", "reverse") else self.refuse()

    def python_type(self) -> type:  # type: ignore[override]
        return self.kind

    def reconstruct(self, codegen: Any) -> None:  # type: ignore[override]
        """Builds the real list, when the function returns it or the graph breaks."""
        try:
            layout, leaves = _flattened(self.rows)
        except Declined as declined:
            raise Refusal(self, declined.reason) from declined
        if self.kind not in (list, tuple, range):
            self.refuse()
        held = [each for each in rows.held_in(self.rows) if each.apart]
        ledger().copies.note_unpacked(id(self), [values.example(each.tensor) for each in held])
        _generate_call(codegen, unpacking.unpack, (self.kind.__name__, layout), leaves)


class NestedVariable(Opaque):
    """A jagged nested tensor that is made of rows. It is built when it leaves the compiled code."""

    def __init__(self, items: values.Value, lengths: values.Value, sites: Iterable[Site]) -> None:
        super().__init__(sites, "a nested tensor is used in the loop that makes it", mutation_type=ValueMutationNew())
        self.leaves = [items, lengths]

    def python_type(self) -> type:  # type: ignore[override]
        return torch.Tensor

    def reconstruct(self, codegen: Any) -> None:  # type: ignore[override]
        _generate_call(codegen, unpacking.nest, (), self.leaves)


def _generate_call(codegen: Any, function: Any, constants: Sequence[Any], leaves: Sequence[values.Value]) -> None:
    codegen.add_push_null(lambda: codegen.load_import_from(function.__module__, function.__name__))
    for constant in constants:
        codegen.append_output(codegen.create_load_const_unchecked(constant))
    for leaf in leaves:
        codegen(values.variable(leaf))
    codegen.call_function(len(constants) + len(leaves), False)


def wrap(item: Any, sites: Iterable[Site], kind: type | None = None) -> VariableTracker:
    """An item of some rows, as a variable."""
    is_rows = isinstance(item, RowSequence)
    result = RowsVariable([item], kind or item.container, sites) if is_rows else values.variable(item)
    is_object = isinstance(result, UserDefinedObjectVariable) and not issubclass(result.python_type(), tuple)
    if is_object or type(result) in (RowsVariable, ListVariable, ConstDictVariable):
        ledger().containers.note(result, sites)
    return result


def _flattened(content: RowSequence) -> tuple[lists.Layout, list[values.Value]]:
    if isinstance(content, rows.Stacked | rows.Pieces):
        flags = _flags_to_unpack(content)
        marks = (unpacking.FLAGGED,) * len(flags)
        if content.listed and isinstance(content, rows.Stacked):
            return ("numbers", *marks), [content.tensor, *flags]
        marks += (unpacking.APART,) if content.apart else () if content.has_history else (unpacking.NO_HISTORY,)
        if isinstance(content, rows.Stacked):
            return ("stacked", marks), [content.tensor, *flags]
        return ("lists",) if content.listed else ("pieces", marks, content.dim), [
            content.tensor,
            content.lengths,
            *flags,
        ]
    if isinstance(content, rows.Reversed):
        layout, flat = _flattened(content.rows)
        return ("reversed", layout), flat
    if isinstance(content, rows.Range):
        return ("range", content.step), [content.start, content.length]
    if isinstance(content, rows.Repeated) and not isinstance(content.value, VariableTracker):
        return ("repeated",), [content.value, content.length]
    if isinstance(content, rows.Records) and content.length is None:
        layouts, leaves = zip(*(_flattened(field) for field in content.fields), strict=True)
        classes = [content.cls] if content.kind is object else []
        return (content.kind.__name__, content.keys, layouts), [*classes, *(leaf for field in leaves for leaf in field)]
    if isinstance(content, rows.Shaped):
        layout, flat = _flattened(content.flat)
        sizes = [each.tensor if isinstance(each, rows.Stacked) else each for each in content.sizes]
        return ("shaped", layout, len(sizes)), [*flat, *sizes]
    raise Declined("a list of rows leaves the compiled code in a form that cannot be rebuilt")


def _flags_to_unpack(content: rows.Stacked | rows.Pieces) -> list[values.Value]:
    """The flags that say which of the numbers are integers, or which of the tensors require a gradient."""
    tensor = values.example(content.tensor)
    are_floats = content.listed and isinstance(content, rows.Stacked) and tensor.dim() == 1
    if Trait.WIDE in content.flags and (not are_floats or content.flags[Trait.WIDE] is UNKNOWN):
        raise Declined(*MIXED_TYPES)
    if content.flags.get(Trait.LEARNS) is UNKNOWN:
        raise Declined("it is not known which items of a list that leaves the compiled code require a gradient")
    return list(content.flags.values())
