"""The text that tells a launch operator which kernel to run.

Its first lines are all that `include/package_host.h` reads. The last is JSON, from which Python makes a launcher.
"""

import json
from collections.abc import Iterable

from jagfuse.kernels import cache


def library_name(source: str) -> str:
    """The name of a C++ kernel's file in a package."""
    return f"{cache.digest(source)}.so"


def described(name: str, source: str, results: int, messages: Iterable[str], body: str) -> str:
    return "\n".join([f"{name} {library_name(source)} {results}", *map(json.dumps, messages), body])


def body_of(description: str) -> str:
    return description.rpartition("\n")[2]
