"""The variables that stand, inside Dynamo, for rows and for values that a lifted loop has made unavailable."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch._dynamo.variables import GetAttrVariable, VariableTracker
from torch._dynamo.variables.base import ValueMutationExisting, ValueMutationNew

from jagfuse.capture import lists, rows, values
from jagfuse.capture.rows import Rows
from jagfuse.ir.diagnostics import Declined, Location


@dataclass(frozen=True)
class Site:
    """An instruction at which lifting can be turned off, or an argument that need not be packed."""

    key: Hashable
    where: Location


class Refusal(BaseException):
    """Dynamo did something to a variable that it cannot stand for. It passes Dynamo's own handlers."""

    def __init__(self, variable: "Opaque", reason: str) -> None:
        super().__init__(reason)
        self.variable, self.reason = variable, reason


class Opaque(VariableTracker):
    """Refuses whatever the tracer does not handle before Dynamo sees it."""

    _nonvar_fields = {"sites", "reason", "parts", "kind", "copies", *VariableTracker._nonvar_fields}  # noqa: RUF012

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

    def __init__(self, parts: Sequence[Rows], kind: Any, sites: Iterable[Site], **kwargs: Any) -> None:
        kwargs.setdefault("mutation_type", ValueMutationExisting() if "source" in kwargs else ValueMutationNew())
        super().__init__(sites, "a list of rows is used in a way that needs its items one by one", **kwargs)
        self.parts, self.kind = list(parts), kind
        self.copies = False
        """Whether its tensors were made by a loop, and are not views of another tensor."""
        self.is_spent = False

    @property
    def rows(self) -> Rows:
        self.parts = [rows.join(self.parts)]
        return self.parts[0]

    def take(self) -> Rows:
        """Its rows, to iterate over. An iterator can only give them once."""
        if self.is_spent:
            self.refuse()
        self.is_spent = self.kind not in (list, tuple, range)
        return self.rows

    def derived(self, content: Rows, kind: type | None = None) -> "RowsVariable":
        result = RowsVariable([content], kind or self.kind, self.sites)
        result.copies = self.copies
        return result

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        return GetAttrVariable(self, name) if name in ("append", "extend") else self.refuse()

    def python_type(self) -> type:  # type: ignore[override]
        return self.kind

    def reconstruct(self, codegen: Any) -> None:  # type: ignore[override]
        """Builds the real list, when the function returns it or the graph breaks."""
        try:
            layout, leaves = _flattened(self.rows, self.copies)
        except Declined as declined:
            raise Refusal(self, declined.reason) from declined
        if self.kind not in (list, tuple, range):
            self.refuse()
        codegen.add_push_null(lambda: codegen.load_import_from(lists.__name__, lists.unpack.__name__))
        for argument in (self.kind.__name__, layout):
            codegen.append_output(codegen.create_load_const_unchecked(argument))
        for leaf in leaves:
            codegen(values.variable(leaf))
        codegen.call_function(2 + len(leaves), False)


def wrap(item: Any, sites: Iterable[Site]) -> VariableTracker:
    """An item of some rows, as a variable."""
    if isinstance(item, Rows):
        return RowsVariable([item], tuple if isinstance(item, rows.Pieces) else list, sites)
    return values.variable(item)


def _flattened(content: Rows, copies: bool) -> tuple[lists.Layout, list[values.Value]]:
    if isinstance(content, rows.Stacked):
        return ("numbers",) if content.listed else ("stacked", copies), [content.tensor]
    if isinstance(content, rows.Pieces):
        return ("lists",) if content.listed else ("pieces", copies, content.dim), [content.tensor, content.lengths]
    if isinstance(content, rows.Range):
        return ("range", content.step), [content.start, content.length]
    if isinstance(content, rows.Repeated) and not isinstance(content.value, VariableTracker):
        return ("repeated",), [content.value, content.length]
    if isinstance(content, rows.Records) and content.length is None:
        layouts, leaves = zip(*(_flattened(field, copies) for field in content.fields), strict=True)
        return (content.kind.__name__, content.keys, layouts), [leaf for field in leaves for leaf in field]
    raise Declined("a list of rows leaves the compiled code in a form that cannot be rebuilt")
