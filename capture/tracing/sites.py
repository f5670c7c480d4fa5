"""The places at which lifting can be turned off."""

from collections.abc import Hashable
from dataclasses import dataclass

from jagfuse.ir.diagnostics import Location


@dataclass(frozen=True)
class Site:
    """An instruction at which lifting can be turned off, or an argument that need not be packed."""

    key: Hashable
    where: Location
