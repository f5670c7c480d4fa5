import pytest

from jagfuse import _backend


@pytest.fixture
def passes_only(monkeypatch):
    """Rewritten graphs run on the reference operators, for tests that are not about kernels."""
    monkeypatch.setattr(_backend, "compile_graph", lambda module, *_: module.forward)
