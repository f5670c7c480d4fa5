"""Where a lifted list holds copies and eager's holds views, makes sure that nobody can tell."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, fx

from jagfuse.capture.variables import Site
from jagfuse.ir.symbols import fake, memory


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "fake_mode") and not value.is_sparse


@dataclass
class _Copy:
    site: Site
    original: Tensor
    tensors: list[tuple[Tensor, int]]


class Copies:
    def __init__(self) -> None:
        self._copies: dict[int | None, _Copy] = {}

    def note(self, site: Site, original: Tensor, copy: Tensor, outside: Iterable[Tensor]) -> None:
        """`copy` stands for `original`. That matters only if it is a view of one of `outside`."""
        if memory(original) in self._copies:
            original = self._copies[memory(original)].original
        elif all(memory(original) != memory(other) for other in outside if is_plain(other)):
            return
        self._copies[memory(copy)] = _Copy(site, original, [(each, _version(each)) for each in (original, copy)])

    def note_packed(self, site: Site, tensor: Tensor) -> None:
        """`tensor` is a copy of the items of a list that the caller holds."""
        self._copies[memory(tensor)] = _Copy(site, tensor, [(tensor, _version(tensor))])

    def detectable(self, graph: fx.Graph) -> Site | None:
        """A site whose copy or original was changed, or which lets the caller hold both."""
        inputs, outputs = (
            {memory(fake(node)) for node in nodes if is_plain(fake(node))}
            for nodes in (graph.find_nodes(op="placeholder"), graph.output_node().all_input_nodes)
        )
        for key, copy in self._copies.items():
            changed = any(_version(tensor) != version for tensor, version in copy.tensors)
            if changed or (key in outputs and memory(copy.original) in inputs | outputs):
                return copy.site
        return None
