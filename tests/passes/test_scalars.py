"""Code that cuts by feature, torchrec's own among it, reads its sizes once and not once for each key."""

import pytest
import torch
import torch.nn.functional as F
from pass_support import assert_as_eager, learning
from support import assert_batched, assert_falls_back, assert_same, ragged, without_inductor

import jagfuse


def reads_of_data(call, make):
    call(*make())
    args = make()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(*args)
    names = ("aten::_local_scalar_dense", "jagfuse::read_integers", "jagfuse::total")
    return sum(event.name in names for event in profile.events())


def test_sizes_are_read_together():
    def function(values, ends):
        first, second = ends[0].item(), ends[1].item()
        return values[:first].sum(0), values[first:second] * 2

    args = (torch.randn(9, 2), torch.tensor([2, 7]))
    # Inductor 2.11 cannot compile the gradient of such a slice, and there the code runs as written.
    assert_batched(function, args, passes=["scalars"], grad=torch.__version__ >= "2.12")
    assert reads_of_data(torch.compile(function, backend="jagfuse"), lambda: args) == 1


def test_numbers_that_cut_nothing_are_read_as_written():
    def function(x, n):
        return x * n[0].item() + n[1].item()

    with without_inductor():
        assert_as_eager(function, lambda: (learning(3), torch.tensor([2, 7])), "scalars", rewrites=False)


READS = {
    "spellings": (lambda ends: (torch.select(index=0, input=ends, dim=-1), ends[..., -1]), True),
    "narrow integers": (lambda ends: ((small := ends.to(torch.uint8))[0], small[1]), True),
    "rows of a matrix": (lambda ends: ((matrix := ends[:, None])[0], matrix[1]), False),
    "two vectors": (lambda ends: (ends[0], ends.flip(0)[0]), False),
}


@pytest.mark.parametrize(("pick", "rewrites"), READS.values(), ids=READS)
def test_only_elements_of_one_vector_are_read_together(pick, rewrites):
    def function(values, ends):
        first, second = pick(ends)
        return values[: first.item()].sum(0), values[: second.item()].sum(0)

    with without_inductor():
        assert_as_eager(function, lambda: (learning(9, 2), torch.tensor([2, 7])), "scalars", rewrites)


@pytest.fixture
def torchrec():
    with without_inductor():
        yield pytest.importorskip("torchrec")


def keyed(torchrec, keys, prefix="k"):
    values, lengths, _ = ragged(torch.randint(1, 4, (keys * 3,)).tolist())
    return torchrec.KeyedJaggedTensor([f"{prefix}{k}" for k in range(keys)], values[:, 0].contiguous(), lengths=lengths)


def assert_reads_do_not_grow(function, make):
    reads = []
    for keys in (3, 5):
        torch._dynamo.reset()
        compiled = torch.compile(function, backend="jagfuse")

        def fresh(keys=keys):
            torch.manual_seed(keys)
            return make(keys)

        assert_same(compiled(*fresh()), function(*fresh()))
        reads.append(reads_of_data(compiled, fresh))
    assert reads[0] == reads[1]
    return jagfuse.explain(compiled, *fresh())


def test_construct_jagged_tensors_inference(torchrec):
    from torchrec.modules.utils import construct_jagged_tensors_inference

    def function(padded, lengths):
        names = [f"k{k}" for k in range(len(lengths))]
        features = construct_jagged_tensors_inference(padded, lengths, padded, names, remove_padding=True)
        return [(each.values() * 2, each.lengths()) for each in features.values()]

    def make(keys):
        values, lengths, _ = ragged(torch.randint(0, 4, (keys * 4,)).tolist())
        return F.pad(values, (0, 0, 0, 9), value=torch.nan), lengths.view(keys, 4)

    report = assert_reads_do_not_grow(function, make)
    assert report.rewrites
    assert not report.declined


def test_keyed_jagged_tensors_as_arguments(torchrec):
    def function(left, right):
        both = torchrec.KeyedJaggedTensor.concat([left, right])
        return [both[key].values() * 2 for key in both.keys()]  # noqa: SIM118

    report = assert_reads_do_not_grow(function, lambda keys: (keyed(torchrec, keys), keyed(torchrec, 2, "other")))
    assert [finding.pass_name for finding in report.rewrites].count("scalars") == 1


def test_keyed_jagged_tensor_to_dict(torchrec):
    def function(features):
        return {key: each.values().sum() for key, each in features.to_dict().items()}

    assert assert_reads_do_not_grow(function, lambda keys: (keyed(torchrec, keys),)).rewrites


def sums_up_to(values, *numbers):
    return [values[:number].sum(0) for number in numbers]


def one_element_twice(values, ends):
    return sums_up_to(values, ends[0].item(), ends[-2].item(), ends[1].item())


def a_strided_vector(values, ends):
    every_other = torch.stack([ends, ends * 9], 1).flatten()[::2]
    return sums_up_to(values, every_other[0].item(), every_other[1].item())


def negative_sizes(values, ends):
    return sums_up_to(values, (back := -ends)[0].item(), back[1].item())


def on_both_sides_of_no_grad(values, ends):
    with torch.no_grad():
        first = sums_up_to(values, ends[0].item())
    return first, sums_up_to(values, ends[1].item())


def around_a_random_draw(values, ends):
    first, noise = ends[0].item(), torch.rand(2)
    return noise, sums_up_to(values, first, ends[1].item())


def with_an_element_that_is_returned(values, ends):
    return (first := ends[0]), sums_up_to(values, first.item(), ends[1].item())


def around_a_write(values, ends):
    first = ends[0].item()
    ends += 1
    return sums_up_to(values, first, ends[1].item())


def around_a_write_through_a_view(values, ends):
    first = ends[0].item()
    ends[1:].sub_(3)
    return sums_up_to(values, first, ends[1].item())


def around_a_write_through_data(values, ends):
    first = ends[0].item()
    ends.data.fill_(4)
    return sums_up_to(values, first, ends[1].item())


MERGED = [
    *(one_element_twice, a_strided_vector),
    *(on_both_sides_of_no_grad, around_a_random_draw, with_an_element_that_is_returned),
]


@pytest.mark.parametrize(
    "function", [*MERGED, around_a_write, around_a_write_through_a_view, around_a_write_through_data]
)
def test_reads_move_only_where_nothing_can_tell(function):
    with without_inductor():
        assert_as_eager(function, lambda: (learning(9, 2), torch.tensor([2, 7])), "scalars", function in MERGED)


@pytest.mark.falls_back
def test_a_negative_size_counts_from_the_end():
    with without_inductor():
        assert_falls_back(negative_sizes, (torch.randn(9, 2), torch.tensor([2, 7])), ">= 0")
