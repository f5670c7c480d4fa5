import pytest
from support import without_inductor


@pytest.fixture(autouse=True)
def reference_ops():
    with without_inductor():
        yield
