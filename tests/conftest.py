import os
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    """Start from cold caches, shared by the workers of one run, unless the caller has chosen a folder."""
    if "JAGFUSE_TEST_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="jagfuse-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAGFUSE_TEST_CACHE"] = folder.name
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["JAGFUSE_TEST_CACHE"]
    os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["JAGFUSE_TEST_CACHE"], "triton")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_falls_back(request):
    """Code that gives up and runs as written equals eager, and so would pass most tests."""
    from jagfuse.capture import records

    with records.retries() as retries:
        yield
    assert not retries or request.node.get_closest_marker("falls_back"), [cause for _, cause in retries]


@pytest.fixture(params=["cpp", pytest.param("triton", marks=pytest.mark.gpu)])
def target(request):
    return request.param


@pytest.fixture
def device(target):
    """Where `target` runs: Triton is interpreted on the CPU when there is no GPU."""
    return "cuda" if target == "triton" and torch.cuda.is_available() else "cpu"
