import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=500)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_topic_classifier_learns_and_quantizing_keeps_its_accuracy():
    output = run(EXAMPLES / "topic_classifier.py", "--epochs", "6")
    guess, eager, compiled, *quantized = map(float, re.findall(r"([\d.]+)%", output))
    assert eager > 2 * guess
    assert compiled == eager
    assert len(quantized) == 2
    assert min(quantized) > eager - 4


def test_the_sharded_example_resumes_on_fewer_ranks(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"
    example = EXAMPLES / "sharded_training.py", "--steps", "50", "--checkpoint", tmp_path
    output = run(*torchrun, "2", *example) + run(*torchrun, "1", *example)
    (first, before), (resumed, after) = re.findall(r"step (\d+): loss ([\d.]+)", output)
    assert (first, resumed) == ("0", "50")
    assert float(after) < 0.7 * float(before)
