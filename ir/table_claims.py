"""Which tables belong to an optimizer that wants only the touched rows of a gradient.

Backward asks each time it runs, so the model and the optimizer can be built and compiled in any order.
"""

import weakref
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

_claims: Counter[int] = Counter()


def claim(owner: object, tables: Sequence[Tensor]) -> None:
    """Until `owner` is collected, compiled lookups give `tables` sparse gradients."""
    _claims.update(map(id, tables))
    weakref.finalize(owner, _release, tuple(tables))


def is_claimed(table: Tensor) -> bool:
    return id(table) in _claims


def _release(tables: Sequence[Tensor]) -> None:
    for key in map(id, tables):
        _claims[key] -= 1
        if not _claims[key]:
            del _claims[key]
