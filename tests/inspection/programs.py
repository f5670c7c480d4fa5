"""Small programs that the tests of inspection and of the ecosystem share, so that they share kernels too."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from support import ragged
from torch import nn

# For a script in another process. It fails unless its result is that of eager, and prints what ran.
SCRIPT = """\
import torch
from inspection.programs import batch, pool

import jagfuse

compiled, arguments = torch.compile(pool, backend="jagfuse"), batch()
torch.testing.assert_close(compiled(*arguments), pool(*arguments))
report = jagfuse.explain(compiled, *arguments)
print("passes:", *(each.pass_name for each in report.rewrites))
print("kernels:", *(each.target for each in report.kernels))
"""


def pool(values, offsets):
    pooled = []
    for i in range(len(offsets) - 1):
        pooled.append(values[offsets[i] : offsets[i + 1]].tanh().sum(0))
    return torch.stack(pooled)


def recur(rows):
    state = torch.zeros(1)
    for row in rows:
        state = torch.tanh(state + row)
    return state


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, values, offsets):
        return pool(self.layer(values), offsets)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(10, 8, mode="sum") for _ in range(3))

    def forward(self, ids):
        return torch.cat([bag(ids) for bag in self.bags], 1)


def batch(lengths=(3, 0, 5, 2), dtype=torch.float32):
    values, _, offsets = ragged(list(lengths), dtype=dtype)
    return values, offsets


def loop_line(function):
    """In the programs of these tests, the loop is the second statement."""
    return function.__code__.co_firstlineno + 2


def jag(function, **options):
    return torch.compile(function, backend="jagfuse", options=options)


def start_python(*arguments, cwd=None, **environment):
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], cwd=cwd, env=environment, start_new_session=True, **pipes)


def finish(process, status=0):
    """Its output and its errors."""
    output, errors = process.communicate()
    assert process.returncode == status, output + errors
    return output, errors
