import contextlib

import pytest
from support import without_inductor


@pytest.fixture(autouse=True)
def reference_ops(request):
    with contextlib.nullcontext() if request.node.get_closest_marker("on_kernels") else without_inductor():
        yield
