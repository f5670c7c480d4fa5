"""The weights of a list of layers are not stacked."""

from unittest import mock

import pytest
import torch
from expert_programs import Gated, Mixture, arguments, enumerated
from support import assert_same, observe, only_our_kernels

from jagfuse.kernels import watch


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [24, 4096], ids=["tiles", "BLAS"])
def test_the_weights_are_read_where_they_lie(hidden, target, device):
    if (hidden, device, target) == (4096, "cpu", "triton"):
        pytest.skip("the interpreter would take minutes")
    model, args = Mixture(enumerated, lambda: Gated(hidden)).to(device), [each.to(device) for each in arguments(20)]
    compiled, weights = torch.compile(model, backend="jagfuse", options={"target": target}), list(model.parameters())
    with only_our_kernels(), watch.launches() as kernels:
        assert_same(observe(compiled, args, True, weights), observe(model, args, True, weights))
        with mock.patch("torch.stack", None), mock.patch("torch.mm", wraps=torch.mm) as blas:
            observe(compiled, args, True, weights)
    assert blas.called == (hidden > 24)
    assert any("_offsets" in kernel.source for kernel in kernels)
