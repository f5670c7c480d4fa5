import pytest
from support import without_inductor


@pytest.fixture
def passes_only():
    with without_inductor():
        yield
