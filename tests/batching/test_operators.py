"""Every operator in torch's own catalogue, in a loop, against the same loop in eager.

A body is batched straight from its markers, with no Dynamo. An operator may be declined, or may give up on some data.
What it may not do is give another answer, miss an error, or fail in a way that is our bug.
"""

import collections
import functools
import itertools
import operator
import os
import warnings

import pytest
import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from jagfuse.ir import body_ops, by_row, row_loop, stand_ins
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.errors import CheckFailed
from jagfuse.passes.batching import batch_loop
from jagfuse.passes.shared.emit import faking

op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db

SAMPLES = int(os.environ.get("JAGFUSE_SAMPLES", 2))
"""For each operator and dtype."""
ROWS, MAX_ELEMENTS = 3, 2000
DTYPES = (torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
# Their results are unspecified or not unique, or they take a tensor that must be well formed, which rows are not.
UNDEFINED = ("empty", "new_empty", "resize", "linalg.", "svd", "pca_", "lu", "cholesky", "ormqr", "_segment", "sparse")
UNDEFINED += ("nn.functional.max_unpool", "nn.functional.ctc", "_upsample", "searchsorted", "bucketize", "histogram")
UNDEFINED += ("nn.functional.pdist",)  # Its backward crashes eager on an empty row.
OPERATORS = {each.formatted_name: each for each in op_db if not each.name.startswith(UNDEFINED)}
# These must be batched along a ragged dimension. `make test-all` sweeps them, and `make test-exhaustive` the rest.
COMMON = ("add", "amax", "argmax", "cat", "cumsum", "gather", "log_softmax", "masked_fill", "mean", "softmax", "var")
# Torch breaks these up before jagfuse sees them, into parts that treat an empty batch otherwise than its kernels do.
DIFFER_WHEN_EMPTY = ("nn_functional_multilabel_margin_loss", "nn_functional_scaled_dot_product_attention")


@pytest.fixture(autouse=True)
def exact_draws_and_small_groups(monkeypatch):
    monkeypatch.setattr(by_row, "MIN_GROUP", 1)
    with torch._inductor.config.patch(fallback_random=True):
        yield


class StandingIn(torch.overrides.TorchFunctionMode):
    """Capture calls a stand-in only where torch cannot trace. Here, each one is always tried."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in stand_ins.STAND_INS:
            return stand_ins.torch_call(torch.overrides.resolve_name(function), *args, **kwargs or {})
        return function(*args, **kwargs or {})


class Loop:
    """`call` on each row of some of the tensors in `sample`. With `dim`, rows are cut to `lengths` along that."""

    def __init__(self, call, sample, dim, shares_others):
        self.call, self.dim = call, dim
        self.leaves, self.structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.places = [place for place, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)]
        first = self.leaves[self.places[0]]
        self.size = None if dim is None else first.shape[dim]
        self.cut = [
            at
            for at in self.places
            if dim and self.leaves[at].dim() >= -dim and self.leaves[at].shape[dim] == self.size
        ]
        self.per_row = {self.places[0], *self.cut} if shares_others else set(self.places)

    def tensors(self):
        return [_rows_like(self.leaves[at]) if at in self.per_row else self.leaves[at].detach() for at in self.places]

    def row(self, tensors, index, length, narrow):
        leaves = list(self.leaves)
        for at, tensor in zip(self.places, tensors):
            tensor = tensor.select(0, index) if at in self.per_row else tensor
            leaves[at] = narrow(tensor, self.dim, 0, length) if at in self.cut else tensor
        args, kwargs = tree_unflatten(leaves, self.structure)
        return [each for each in tree_leaves(self.call(*args, **kwargs)) if isinstance(each, Tensor)]

    def eager(self, lengths, *tensors):
        rows = [self.row(tensors, index, length, torch.narrow) for index, length in enumerate(lengths.tolist())]
        joined = [
            torch.cat([_led_by(dims, each) for each in column])
            for dims, *column in zip(self.ragged, *rows, strict=True)
        ]
        return (*joined, *(torch.tensor([_code(each) for each in column]) for column in zip(*rows)))

    def works_in_eager(self, tensors):
        """An error that needs no short row comes from types or layouts, and is Dynamo's to raise."""
        try:
            outcome(lambda *tensors: self.row(tensors, 0, self.size, torch.narrow), tensors)
        except Exception:
            return False
        return True

    def body(self, lengths, *tensors):
        index = row_loop.each(ROWS)
        length = body_ops.item(lengths.select(0, index)) if self.cut else None
        with StandingIn():
            results = self.row(tensors, index, length, body_ops.narrow)
        self.ragged = [[dim for dim, n in enumerate(each.shape) if row_loop.is_data_dependent(n)] for each in results]
        pieces, codes = list(map(_led_by, self.ragged, results)), list(map(_code, results))
        row_loop.close(index)
        joined = [row_loop.concatenate(each, index, 0, None) for each in pieces]
        return (*joined, *(row_loop.collect(each, index, ROWS) for each in codes))

    def batched(self, *inputs):
        """The batched loop as a module, or None if torch cannot trace its body or jagfuse declines it."""
        graph, body, mode = fx.Graph(), fx.Graph(), FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        operands = [graph.placeholder(f"x{at}") for at in range(len(inputs))]
        for node, tensor in zip(operands, inputs):
            node.meta["val"] = mode.from_tensor(tensor)
        try:
            with faking(graph):
                traced = self.body(*(node.meta["val"].detach() for node in operands))
        except Exception:
            return None
        body.output(body.call_function(_function(self.body), tuple(body.placeholder(node.name) for node in operands)))
        loop = graph.call_function(row_loop.row_loop, tuple(operands))
        loop.meta["body"] = fx.GraphModule({}, body)
        results = [graph.call_function(operator.getitem, (loop, at)) for at in range(len(traced))]
        for node, value in zip(results, traced):
            node.meta["val"] = value
        graph.output(tuple(results))
        try:
            batch_loop(loop)
        except Declined:
            return None
        return fx.GraphModule({}, graph)


def _function(method):
    return lambda *args: method(*args)


def _led_by(ragged, tensor):
    """In a form that rows can be joined in, along the first dimension."""
    return tensor.reshape(-1) if ragged[1:] else tensor.movedim(ragged[0], 0) if ragged else tensor.unsqueeze(0)


def _code(tensor):
    """One number for a shape."""
    return functools.reduce(lambda code, size: 7 * code + size, tensor.shape, tensor.dim())


def _rows_like(tensor):
    """Rows that stay in the operator's domain, and keep the tensor's layout."""
    tensor = tensor.detach()
    rows = torch.stack(
        [tensor, tensor.flip(0) if tensor.dim() else tensor, tensor * 0.75 if tensor.is_floating_point() else tensor]
    )
    return rows if tensor.is_contiguous() else rows.repeat_interleave(2, -1)[..., ::2]


def outcome(call, inputs):
    results = call(*inputs)
    outputs, leaves = ([each for each in side if each.requires_grad] for side in (results, inputs))
    seeds = [torch.linspace(0.5, 1.5, each.numel()).view(each.shape).to(each.dtype) for each in outputs]
    gradients = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True) if outputs else ()
    return results, [each.requires_grad for each in results], gradients


def compare(loop, dtype, learns):
    """Gives "equal", "raised" or "gave up" for each set of lengths, or else "left" or "unusable"."""
    tensors = [each.requires_grad_(learns and each.is_floating_point()) for each in loop.tensors()]
    if not loop.works_in_eager(tensors):
        return ["unusable"]
    if (module := loop.batched(torch.zeros(ROWS, dtype=torch.long), *tensors)) is None:
        return ["left"]
    verdicts, size = [], loop.size or 0
    for lengths in [[size] * ROWS, [size, 2, size - 1], [1, size, 2], [2, 0, size]] if loop.cut else [[0] * ROWS]:
        inputs = [torch.tensor(lengths), *tensors]
        try:
            expected = outcome(loop.eager, inputs)
        except Exception as error:
            expected = error
        try:
            actual = outcome(module, inputs)
        except Exception as error:
            if not isinstance(error, CheckFailed) and not isinstance(expected, Exception):
                raise
            verdicts.append("raised" if isinstance(expected, Exception) else "gave up")
            continue
        assert not isinstance(expected, Exception), f"lengths {lengths}: only eager raises {expected!r}"
        tolerance = 0.05 if dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=f"lengths {lengths}: {{}}".format
        )
        verdicts.append("equal")
    return verdicts


def loops(info, dtype):
    samples = [each for each in itertools.islice(info.sample_inputs("cpu", dtype), 60) if _is_usable(each)]
    chosen = torch.randperm(len(samples), generator=torch.Generator().manual_seed(DTYPES.index(dtype)))[:SAMPLES]
    for number, sample in enumerate(samples[at] for at in chosen):
        call = info.op
        if number % 3 == 1:
            sample = sample.noncontiguous()
        if number % 2 and info.inplace_variant and not sample.broadcasts_input:
            call = lambda first, *args, **kwargs: info.inplace_variant(first.clone(), *args, **kwargs)  # noqa: E731
        first = next(leaf for leaf in tree_leaves((sample.input, sample.args)) if isinstance(leaf, Tensor))
        dims = [dim for dim in range(-first.dim(), 0) if first.shape[dim] > 1]
        for dim in [None, *dict.fromkeys(dims[:1] + dims[-1:])]:
            yield sample, Loop(call, sample, dim, shares_others=(number + (dim or 0)) % 2 == 0)


def _is_usable(sample):
    tensors = [leaf for leaf in tree_leaves((sample.input, sample.args)) if isinstance(leaf, Tensor)]
    return bool(tensors) and all(each.layout == torch.strided and each.numel() <= MAX_ELEMENTS for each in tensors)


def sweep(name):
    info, tally, faults = OPERATORS[name], collections.Counter(), []
    for dtype in filter(lambda dtype: info.supports_dtype(dtype, "cpu"), DTYPES):
        for sample, loop in loops(info, dtype):
            try:
                with warnings.catch_warnings(action="ignore"):
                    verdicts = compare(loop, dtype, dtype == torch.float64 and info.supports_autograd)
                tally.update((verdict, loop.dim is not None) for verdict in verdicts)
            except Exception as error:
                faults.append(error)
                print(
                    f"FAULT {name} {dtype} dim={loop.dim} {sample.summary():.200}: {' '.join(repr(error).split()):.300}"
                )
    if faults:
        raise faults[0]
    return tally


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMON)
def test_a_common_operator_is_batched_and_equals_eager(name):
    assert sweep(name)["equal", True]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in (*COMMON, *DIFFER_WHEN_EMPTY)])
def test_an_operator_equals_eager_or_is_left(name):
    sweep(name)


@pytest.mark.exhaustive
@pytest.mark.xfail(raises=AssertionError, reason="differs from eager on a row that is an empty batch")
@pytest.mark.parametrize("name", DIFFER_WHEN_EMPTY)
def test_an_operator_that_torch_breaks_up_equals_eager(name):
    sweep(name)
