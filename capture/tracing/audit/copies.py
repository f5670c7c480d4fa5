"""Where the trace holds a copy and eager holds the tensor itself, makes sure that nobody can tell."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from jagfuse.capture.tracing.audit.trace import Trace, write_targets
from jagfuse.capture.tracing.sites import Site
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.effects import name_of
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import fake, memory

# Whether these copy depends on strides, and a copy's are not those of its original.
_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")

Memory = int | None


@dataclass
class Copy:
    sites: frozenset[Site]
    tensor: Tensor
    version: int
    originals: list[tuple[Tensor, int]]
    """The tensors that it stands for, each with its version at the time of the copy."""
    is_list: bool
    repeats: bool
    """Whether, in eager, its items may share memory with each other."""
    is_outdated: bool = False
    """Whether torch has counted a write to an original since."""


class Copies:
    def __init__(self) -> None:
        self._sources: dict[Memory, list[Tensor]] = {}
        self._copies: dict[Memory, Copy] = {}
        self._alive: list[Tensor] = []
        self._restrided: set[Memory] = set()
        self._unpacked: dict[int, Sequence[Tensor]] = {}

    def note_alias(self, result: Tensor, sources: Iterable[Tensor]) -> None:
        """In eager, `result` may be any of `sources`. While a body runs, the batcher keeps the two apart."""
        self._sources.setdefault(memory(result), []).extend(sources)
        self._alive.append(result)

    def watch(self, sites: Iterable[Site], copy: Tensor, is_list: bool = True, repeats: bool = False) -> None:
        """From now on, `copy` and what it stands for lead separate lives."""
        originals = [(each, version_of(each)) for key, each in self._roots(copy).items() if key != memory(copy)]
        self._copies[memory(copy)] = Copy(frozenset(sites), copy, version_of(copy), originals, is_list, repeats)
        self._sources.setdefault(memory(copy), [])

    def note_unpacked(self, list_id: int, tensors: Sequence[Tensor]) -> None:
        """A list leaves the compiled code, and its items are copied out of `tensors`."""
        self._unpacked[list_id] = tensors

    def note_other_strides(self, copy: Tensor) -> None:
        """The items that `copy` holds are not contiguous in eager."""
        self._restrided.add(memory(copy))

    def has_other_strides(self, tensor: Tensor) -> bool:
        return not self._restrided.isdisjoint(self._roots(tensor))

    def sources(self, tensor: Tensor) -> list[Tensor]:
        return self._sources.get(memory(tensor), [])

    def is_stand_in(self, tensor: Tensor) -> bool:
        return memory(tensor) in self._sources

    def sites(self, tensor: Tensor) -> set[Site]:
        """The sites that made `tensor`, or the copies that it is a copy of."""
        return {site for key in self._roots(tensor) if key in self._copies for site in self._copies[key].sites}

    def may_share(self, tensors: Sequence[Tensor]) -> bool:
        """Whether, in eager, any two may share memory."""
        roots = [key for tensor in tensors for key in self._roots(tensor)]
        return len(set(roots)) < len(roots)

    def is_listed(self, tensor: Tensor) -> bool:
        """Whether some list holds `tensor`."""
        return any(copy.is_list and self.may_share([copy.tensor, tensor]) for copy in self._copies.values())

    def _roots(self, tensor: Tensor) -> dict[Memory, Tensor]:
        found, pending = dict[Memory, Tensor](), [tensor]
        while pending:
            if memory(each := pending.pop()) not in found:
                found[memory(each)] = each
                pending += self.sources(each)
        return found

    def count_writes(self) -> None:
        """Call this before `expose_writes`, after which a version no longer tells when a write was made."""
        for copy in self._copies.values():
            copy.is_outdated = any(version_of(original) != before for original, before in copy.originals)

    def detectable(self, trace: Trace) -> Copy | None:
        """A copy that a write, or the caller, could tell from its originals."""
        self._follow_reshapes(trace)
        made, last_read, last_written = dict[Memory, int](), dict[Memory, int](), dict[Memory, int]()
        for place, node in enumerate(trace.nodes):
            made.setdefault(memory(fake(node)), place)
            last_read |= {memory(fake(each)): place for each in trace.tensor_inputs(node)}
            last_written |= {memory(each): place for each in tensors_in([*map(fake, write_targets(node))])}
        unpacked = [tensor for tensors in self._unpacked.values() for tensor in tensors]
        bare = [each for each in map(fake, trace.tensor_inputs(trace.output)) if id(each) not in map(id, unpacked)]
        outputs = Counter(map(memory, [*unpacked, *bare]))
        visible = outputs.keys() | {memory(fake(node)) for node in trace.graph.find_nodes(op="placeholder")}
        roots = {key: self._roots(copy.tensor).keys() for key, copy in self._copies.items()}
        for key, copy in self._copies.items():
            others = {*roots[key], *(other for other in roots if not roots[other].isdisjoint(roots[key]))} - {key}
            repeats = any(self._copies[root].repeats for root in roots[key] if root in self._copies)
            is_seen = repeats or not others.isdisjoint(visible)
            is_read = is_seen or any(last_read.get(other, -1) > made.get(key, -1) for other in others)
            if (
                copy.is_outdated
                or any(last_written.get(memory(original), -1) > made.get(key, -1) for original, _ in copy.originals)
                or (version_of(copy.tensor) != copy.version and is_read)
                or (key in outputs and is_seen)
                or (copy.is_list and (outputs[key] > 1 or key in map(memory, bare)))
            ):
                return copy
        return None

    def _follow_reshapes(self, trace: Trace) -> None:
        for node in trace.nodes:
            if name_of(node) in _MAY_COPY and (inputs := trace.tensor_inputs(node)):
                source, result = fake(inputs[0]), fake(node)
                if memory(source) in self._copies and not self.is_stand_in(result):
                    self.note_alias(result, [source])
                    self.watch(self.sites(source), result)
                    self._copies[memory(result)].version = 0
