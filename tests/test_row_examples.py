"""The examples about rows run as their docstrings say. Each compares itself with eager, and fails if it differs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"


def batched_output(name, *arguments):
    """What the example prints, given that its report has kernels and leaves no loop."""
    result = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"jagfuse: [1-9]\d* rewritten, 0 left as written, [1-9]\d* kernel", result.stdout), result.stdout
    return result.stdout


def test_demo_rewrites_both_loops():
    output = batched_output("demo.py")
    source = (EXAMPLES / "demo.py").read_text().splitlines()
    rewritten = "\n".join(source[int(line) - 1] for line in re.findall(r"rewritten .*demo\.py:(\d+)", output))
    assert "the pooling loop" in rewritten
    assert "the masking loop" in rewritten
    assert float(re.search(r"largest difference from eager: (\S+)", output)[1]) < 1e-5
    assert re.search(r"eager +[\d.]+ ms.*\njagfuse +[\d.]+ ms", output)


def test_search_ranks_as_eager_does():
    pytest.importorskip("transformers")
    output = batched_output("search.py", "--paragraphs", "100", "debugging assertions", "assign to a target list")
    assert output.count("ranked as eager ranks them") == 2
    assert re.search(r"debugging assertions\n +[\d.]+ +assert:", output)


def test_remote_pools_a_padded_reply_from_another_process():
    differences = re.findall(r"rows used, (\S+) from eager", batched_output("remote.py"))
    assert len(differences) == 3
    assert all(float(difference) < 1e-4 for difference in differences)


def test_the_recommender_trains_to_eagers_losses():
    output = batched_output("recommender.py", "--steps", "10")
    first, last = map(float, re.search(r"loss (\S+) to (\S+) in", output).groups())
    assert last < first - 1
    assert float(re.search(r"from eager's losses: (\S+)", output)[1]) < 1e-3
