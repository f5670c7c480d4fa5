"""Torch's own samples of its operators, in programs with no loop of their own, at the places where the passes look."""

import random

import pytest
import torch
import torch.nn.functional as F
from pass_support import compiled_outcome, outcome
from support import without_inductor
from torch.nested import nested_tensor_from_jagged
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES_EACH = 2
SHARDS = 8
ALWAYS = {
    "before a trim": ("nn.functional.linear", "nn.functional.layer_norm", "nn.functional.embedding", "add", "cumsum"),
    "after a lookup": ("sum", "mul", "bmm", "masked_fill"),
    "in a stack": ("softmax", "sub"),
    "in a cat": ("exp", "amax"),
    "on a nested tensor": ("mul", "atan2", "tanh"),
    "on a padded tensor": ("mul", "frexp", "log"),
    "before a mask": ("div", "softmax", "nn.functional.layer_norm"),
}
"""Besides a seeded draw, the quick part has the operators that a pass acts on, and some that are nearly those."""


def before_a_trim(apply, x):
    """The layer changes no value, so the sample stays in the operator's domain."""
    return apply(F.linear(x, torch.eye(x.shape[-1])) if x.dim() > 1 else x)[:2]


def after_a_lookup(apply, x):
    table, ids = x.reshape(-1, x.shape[-1]), torch.arange(x.shape[:-1].numel()).view(x.shape[:-1])
    result = apply(F.embedding(ids, table))
    return result.sum(1) if result.dim() == 3 else result, F.embedding_bag(ids.view(1, -1), table)


def items_of(apply, x):
    rows = torch.stack([x, x.flip(-1), x.roll(1)])
    return [apply(rows[0]), apply(rows[1]), apply(rows[2])]


def per_row_of(x):
    """Makes a second operand of the sample's shape one with an entry for each of three rows."""
    return lambda other: other.reshape(-1, x.shape[-1])[[0, -1, 0], None] if other.shape == x.shape else other


def on_a_nested_tensor(apply, x):
    values = x.reshape(-1, x.shape[-1])
    rows = nested_tensor_from_jagged(values, torch.tensor([0, 1, 1, values.shape[0]]))
    return apply(rows * torch.ones(3, 1, 1), per_row_of(x)).values()


def on_a_padded_tensor(apply, x):
    values, lengths = x.reshape(-1, x.shape[-1]), torch.tensor([1, 0, x.shape[:-1].numel() - 1])
    return apply(pad_sequence(values.split(lengths.tolist()), batch_first=True, padding_value=0.5), per_row_of(x)).sum(
        1
    )


def before_a_mask(apply, x):
    """A sample with too few dimensions is each position's, so its positive dimensions are then rows or places."""
    grid = x if x.dim() > 2 else torch.stack([x, x.flip(-1), x.roll(1)]).expand(2, 3, *x.shape)
    result = apply(F.linear(grid.flatten(2), torch.eye(grid.shape[2:].numel())).view(grid.shape))
    mask = torch.arange(result.shape[1]) <= torch.arange(len(result))[:, None]
    return result.masked_fill(~mask.view(*mask.shape, *[1] * (result.dim() - 2)), 0)


PLACES = {
    "before a trim": (before_a_trim, "unpad"),
    "after a lookup": (after_a_lookup, "tables"),
    "in a stack": (lambda apply, x: torch.stack(items_of(apply, x), -1), "reroll"),
    "in a cat": (lambda apply, x: torch.cat(items_of(apply, x)), "reroll"),
    "on a nested tensor": (on_a_nested_tensor, "nested"),
    "on a padded tensor": (on_a_padded_tensor, "padding"),
    "before a mask": (before_a_mask, "padding"),
}


@pytest.fixture(scope="module")
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    # Private operators trust their arguments, and crash on other shapes than the sample's.
    # Those that torch wraps to seed them draw random numbers, which no two runs share.
    public = (info for info in op_db if info.name.startswith("__") or not info.name.startswith("_"))
    usable = (info for info in public if torch.float32 in info.supported_dtypes("cpu"))
    steady = (info for info in usable if not getattr(info, "has_nondeterministic_output", False))
    return [
        info for info in steady if "wrapper_set_seed" not in getattr(getattr(info.op, "__code__", None), "co_names", ())
    ]


def programs(info, place, count):
    """Up to `count` functions that eager can run, each with what makes its arguments and with eager's outcome."""
    torch.manual_seed(0)
    samples = [each for each in info.sample_inputs("cpu", torch.float32) if isinstance(each.input, torch.Tensor)]
    samples = [
        each for each in samples if each.input.layout == torch.strided and each.input.dim() and each.input.numel()
    ]
    random.Random(info.name).shuffle(samples)
    samples.sort(key=lambda sample: sample.input.dim() < 2)
    operator, found = info.op, 0
    for sample in samples[: 4 * count]:

        def function(x, args, kwargs):
            def apply(first, convert=lambda other: other):
                others = [convert(each) if isinstance(each, torch.Tensor) else each for each in args]
                result = operator(first, *others, **kwargs)
                return result[0] if isinstance(result, tuple | list) else result

            return place(apply, x)

        def make(sample=sample):
            def fresh(tensor):
                return tensor.detach().clone().requires_grad_(info.supports_autograd and tensor.is_floating_point())

            return tree_map_only(torch.Tensor, fresh, (sample.input, sample.args, sample.kwargs))

        try:
            expected = outcome(function, make)
        except Exception:  # The sample does not fit this place.
            continue
        yield function, make, expected
        if (found := found + 1) == count:
            return


def difference(found, expected):
    """Where eager's gradient is NaN only through work on padding, a finite one is allowed."""
    pairs = zip(found["gradients"], expected["gradients"], strict=False)
    excused = [own if own is None or eagers is None else own.where(~eagers.isnan(), eagers) for own, eagers in pairs]
    try:
        torch.testing.assert_close(found | {"gradients": excused}, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return str(error)
    return None


def dynamo_alone_differs(function, make, expected):
    torch._dynamo.reset()
    try:
        return difference(outcome(torch.compile(function, backend="eager"), make), expected) is not None
    except Exception:
        return True


def is_pointwise(info):
    """Eager can crash in the backward of another operator on a nested tensor."""
    ternary = ("where", "masked_fill", "addcmul", "addcdiv", "lerp", "clamp")
    return type(info).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo") or info.name in ternary


def sweep(infos, place, count):
    """Compares each program with eager, and gives the number that the place's pass rewrote."""
    (program, name), rewritten, failures = PLACES[place], 0, []
    for info in filter(is_pointwise, infos) if name == "nested" else infos:
        for function, make, expected in programs(info, program, count):
            try:
                with without_inductor():
                    found, passes, _ = compiled_outcome(function, make)
                problem, rewritten = difference(found, expected), rewritten + (name in passes)
            except Exception as error:
                problem = repr(error)
            if problem and not dynamo_alone_differs(function, make, expected):
                shapes = [getattr(each, "shape", each) for each in tree_leaves(make())]
                failures.append(f"{info.name} {info.variant_test_name} {shapes}: {problem[:400]}")
    assert not failures, "\n".join(failures)
    return rewritten


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("place", PLACES)
def test_some_operators(operators, place):
    chosen = [info for info in operators if info.name in ALWAYS[place] and not info.variant_test_name]
    assert sweep(chosen, place, 2) >= 2
    sweep(random.Random(place).sample(operators, 4), place, 1)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("place", PLACES)
def test_all_operators(operators, place, shard):
    assert sweep(operators[shard::SHARDS], place, SAMPLES_EACH) >= 5
