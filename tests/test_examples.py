"""Runs each example that no other test names. An example checks its own results, and fails if they are wrong."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent
OTHER_TESTS = "".join(path.read_text() for path in TESTS.rglob("test_*.py") if path != Path(__file__))
EXAMPLES = [
    path
    for path in sorted((TESTS.parent / "examples").glob("*.py"))
    if "__main__" in path.read_text() and path.name not in OTHER_TESTS
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_example_runs(example, tmp_path):
    result = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout
