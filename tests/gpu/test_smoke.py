"""The first things to try on a GPU. Without one, the same kernels run in Triton's interpreter."""

import copy
import re
from pathlib import Path

import pytest
import torch
from support import assert_batched, assert_same
from table_support import bags_of
from torch import nn

from jagfuse import training
from jagfuse.kernels import watch

ROOT = Path(__file__).parent.parent.parent
pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.parametrize("target", ["triton"])]


def test_the_readmes_loop(target, device):
    namespace = {"torch": torch}
    exec(
        re.search(r"^def attention_pool.*?\n\n", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)[0],
        namespace,
    )
    args = torch.randn(100, 8), torch.randint(100, (9,)), torch.tensor([0, 4, 5, 9]), torch.randn(3, 8)
    report = assert_batched(namespace["attention_pool"], [each.to(device) for each in args], options={"target": target})
    assert [kernel.target for kernel in report.kernels] == [target]


def test_the_demos_model(target, device, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import demo

    model, args = demo.model_and_inputs(device, paragraphs=None if device == "cuda" else 24)
    args = *args[:2], args[2].long()  # The mask's own gradient would be a rounding error times 1e12.
    report = assert_batched(model, args, weights=list(model.parameters()), options={"target": target})
    assert len(report.rewrites) == 2
    assert {kernel.target for kernel in report.kernels} == {target}


def test_a_training_step_on_tables(target, device):
    def predict(bags, inputs):
        return torch.cat([bag(*each) for bag, each in zip(bags, inputs)], 1)

    modes = ("sum", "mean", "max")
    ours = nn.ModuleList(nn.EmbeddingBag(50, 16, mode=mode, include_last_offset=True) for mode in modes).to(device)
    theirs, inputs = copy.deepcopy(ours), [bags_of(50, 8, device=device) for _ in modes]
    compiled = torch.compile(predict, backend="jagfuse", options={"target": target})
    optimizers = training.SGD(ours.parameters(), lr=0.1, target=target), torch.optim.SGD(theirs.parameters(), lr=0.1)
    with watch.launches() as kernels:
        for call, bags, optimizer in zip((compiled, predict), (ours, theirs), optimizers):
            call(bags, inputs).square().sum().backward()
            optimizer.step()
    assert_same(ours.state_dict(), theirs.state_dict())
    assert {"lookup_tables", "sum_shares", "update_tables"} <= {each.name for each in kernels if each.target == target}
