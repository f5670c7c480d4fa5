"""Keeps Dynamo from compiling again for the sizes that a `KeyedJaggedTensor` has remembered from an earlier use.

In a new one they are read from data, so one graph serves them all. In a used one they are Python integers and views,
and Dynamo would specialise on which of them are 0, are 1, are equal or have not changed yet.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch

_FROM_DATA = re.compile(r".*\.(_(length|offset)_per_key\[\d+\]|_jt_dict\[.*\]\._(values|weights))")
_OF_THE_BATCH = re.compile(r".*\.(_stride|_stride_per_key\[\d+\]|_values|_weights|_lengths|_offsets)")


@contextlib.contextmanager
def kept_free(builder: Any, value: Any) -> Iterator[None]:
    """While Dynamo's `builder` takes `value` in, makes its size dynamic from the start, if it is one of those."""
    is_sized = type(value) is int or (type(value) is torch.Tensor and value.dim() == 1)
    name = builder.source.name if is_sized else ""
    setting = (
        "unbacked_sources" if _FROM_DATA.fullmatch(name) else "dynamic_sources" if _OF_THE_BATCH.fullmatch(name) else ""
    )
    if not setting or not _is_in_torchrec(builder):
        yield
        return
    shape_env = builder.tx.output.shape_env
    usual = shape_env.settings
    # The place of a view in its tensor gets a symbol too.
    shape_env.settings = dataclasses.replace(usual, duck_shape=False, specialize_zero_one="_jt_dict" not in name)
    try:
        with torch.compiler.config.patch({setting: ".*"}):  # type: ignore[attr-defined]
            yield
    finally:
        shape_env.settings = usual


def _is_in_torchrec(builder: Any) -> bool:
    source = builder.source
    while not hasattr(source, "member"):
        source = source.base
    output = builder.tx.output
    owner = eval(source.base.name, {"L": output.local_scope, "G": output.global_scope})
    return type(owner).__module__.startswith("torchrec.")
