import io
import subprocess
import sys

import pytest
import torch
from support import assert_same
from table_support import QuickBackend, bags_of
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.nn.utils import parametrize

from jagfuse.inference import QuantizedEmbedding, QuantizedEmbeddingBag, quantize

pytestmark = pytest.mark.slow

ROWS = 30
TORCH_OPS = {
    8: (torch.ops.quantized.embedding_bag_byte_prepack, torch.ops.quantized.embedding_bag_byte_rowwise_offsets),
    4: (torch.ops.quantized.embedding_bag_4bit_prepack, torch.ops.quantized.embedding_bag_4bit_rowwise_offsets),
}


class Tables(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.sums = nn.EmbeddingBag(ROWS, 50, mode="sum", include_last_offset=True)
        self.means = nn.EmbeddingBag(ROWS, width, mode="mean", padding_idx=2)
        self.maxima = nn.EmbeddingBag(ROWS, 33, mode="max", padding_idx=3, include_last_offset=True)
        self.rows = nn.Embedding(ROWS, 7)
        self.rows.weight = self.means.weight if width == 7 else self.rows.weight

    def forward(self, ids, offsets, factors, grid):
        pooled = [self.sums(ids, offsets, factors), self.means(grid), self.maxima(ids, offsets)]
        return torch.cat([*pooled, self.rows(grid).sum(1), self.rows(grid[:, 0])], 1)


def inputs(device="cpu"):
    ids, offsets = bags_of(ROWS, 9, device=device)
    return ids, offsets, torch.randn(len(ids), device=device), torch.randint(0, 6, (9, 3), device=device)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_model_is_one_kernel_and_pools_the_dequantized_rows(bits, target, device):
    model, args, backend = Tables().to(device), inputs(device), QuickBackend(target)
    before = model(*args).detach()
    served = quantize(model, bits)
    assert torch.equal(model(*args), before)
    assert served.rows.packed is served.means.packed
    for name, table in served.named_children():
        weight = getattr(model, name).weight
        level = (weight.amax(1) - weight.amin(1)) / (2**bits - 1)
        assert ((table.dequantize() - weight).abs() <= 0.52 * level[:, None]).all()
        weight.data = table.dequantize()
    expected = model(*args).detach()
    assert_same(served(*args), expected)
    assert_same(torch.compile(served, backend="aot_eager", fullgraph=True)(*args), expected)
    assert_same(torch.compile(served, backend=backend, fullgraph=True)(*args), expected)
    assert backend.groups == [[5]]


@pytest.mark.parametrize("bits", [8, 4])
def test_sums_match_torchs_quantized_bags_which_are_grouped_too(bits, target, device):
    model, (ids, offsets, factors, _), (pack, lookup) = Tables(), inputs(), TORCH_OPS[bits]
    packed, ours, backend = pack(model.sums.weight.detach()), quantize(model.sums, bits), QuickBackend(target)
    assert torch.equal(ours.packed, packed)

    def theirs(packed, ids, offsets, factors):
        weighted = lookup(packed, ids, offsets, per_sample_weights=factors, include_last_offset=True)
        return torch.cat([weighted, lookup(packed, ids, offsets[:-1], mode=1)], 1)

    expected, moved = theirs(packed, ids, offsets, factors), [x.to(device) for x in (packed, ids, offsets, factors)]
    assert_same(torch.compile(theirs, backend=backend, fullgraph=True)(*moved).cpu(), expected)
    assert_same(torch.compile(ours.to(device), backend=backend)(*moved[1:]).cpu(), expected[:, :50])
    assert backend.groups == [[2], [1]]


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize("config", ["float_qparams_weight_only_qconfig", "float_qparams_weight_only_qconfig_4bit"])
def test_torchs_quantized_modules_keep_their_values(config):
    bag, (ids, offsets, *_) = Tables().sums, inputs()
    bag.qconfig = getattr(quantization, config)
    theirs = quantized.EmbeddingBag.from_float(bag)
    ours = quantize(theirs)
    assert isinstance(ours, QuantizedEmbeddingBag)
    assert_same(torch.compile(ours, backend=QuickBackend(), fullgraph=True)(ids, offsets), theirs(ids, offsets))


def test_a_half_precision_model_still_gives_half_precision():
    served, (ids, offsets, factors, grid) = quantize(Tables().bfloat16()), inputs()
    args = ids, offsets, factors.bfloat16(), grid
    result = torch.compile(served, backend=QuickBackend())(*args)
    assert result.dtype == torch.bfloat16
    assert_same(result, served(*args), torch.bfloat16)


def test_the_reference_op_keeps_out_of_cuda_graphs_since_it_reads_offsets():
    assert torch.Tag.cudagraph_unsafe in torch.ops.jagfuse.quantized_bag.default.tags


def test_a_bad_index_names_the_table_without_compiling():
    with pytest.raises(IndexError, match=r"table 'means.weight': index 30 at position \(0, 1\)"):
        quantize(Tables()).means(torch.tensor([[0, ROWS]]))


def test_the_state_dict_saves_and_loads():
    served, other, file, args = quantize(Tables(), 4), quantize(Tables(), 4), io.BytesIO(), inputs()
    torch.save(served.state_dict(), file)
    assert not torch.equal(other(*args), served(*args))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(other(*args), served(*args))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (
            lambda: quantize(Tables(), 4).state_dict() | {"means.format": torch.tensor([2])},
            "'means' has format version 2",
        ),
        (lambda: quantize(Tables(), 8).state_dict(), r"'sums' was saved with \[bits, width\] \[8, 50\]"),
        (lambda: quantize(Tables(width=8), 4).state_dict(), r"'means' was saved with \[bits, width\] \[4, 8\]"),
        (lambda: quantize(Tables(), 4).state_dict() | {"sums.weight": torch.zeros(2, 29).byte()}, "sums.weight"),
        (lambda: Tables().state_dict(), "'sums' was not saved quantized"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(saved, message):
    with pytest.raises(RuntimeError, match=message):
        quantize(Tables(), 4).load_state_dict(saved())


def test_what_cannot_be_quantized_is_refused():
    model = Tables()
    with pytest.raises(ValueError, match="bits must be 8 or 4"):
        quantize(model, 2)
    model.maxima.weight.data[5, 1] = torch.nan
    with pytest.raises(ValueError, match="row 5 of table 'maxima'"):
        quantize(model)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(ROWS, 8)

    def forward(self, ids):
        return self.rows(ids) @ self.rows.weight.T


def test_code_that_reads_the_weight_gets_its_values():
    model, ids = Tied(), torch.tensor([3, 1])
    served = quantize(model)
    model.rows.weight.data = served.rows.dequantize()
    for call in (served, torch.compile(served, backend=QuickBackend(), fullgraph=True)):
        with torch.inference_mode():
            assert_same(call(ids), model(ids))
            assert type(call(ids)) is torch.Tensor
    read = torch.compile(lambda weight: weight.T * 2, backend="aot_eager", fullgraph=True)
    assert_same(read(served.rows.weight), 2 * served.rows.dequantize().T)
    assert quantize(model.half()).rows.weight.dtype == torch.float16


@pytest.mark.parametrize(
    "write",
    [
        lambda table: table.weight.zero_(),
        lambda table: table.weight.data.copy_(torch.ones(ROWS, 8)),
        lambda table: table.weight.__setitem__(0, 1),
        lambda table: table.weight[2].mul_(2),
        lambda table: nn.init.normal_(table.weight),
        lambda table: setattr(table.weight, "data", torch.ones(ROWS, 8)),
        lambda table: setattr(table, "weight", nn.Parameter(torch.ones(ROWS, 8))),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_weight_raises(write, mode):
    with mode(), pytest.raises((RuntimeError, TypeError), match="quantize"):
        write(quantize(Tied()).rows)


def test_stored_tables_hold_the_packed_rows_under_the_name_weight():
    """Both layouts are format 1: what an earlier release stored must load into this one."""
    served, file, ids = quantize(Tied()), io.BytesIO(), torch.tensor([3, 1])
    assert {key: value.dtype for key, value in served.state_dict().items()} == {
        "rows.weight": torch.uint8,
        "rows.format": torch.int64,
    }
    with torch.device("meta"):
        empty = quantize(Tied())
    empty.load_state_dict(served.state_dict(), assign=True)
    assert torch.equal(empty(ids), served(ids))

    stored = QuantizedEmbedding.__new__(QuantizedEmbedding)
    sizes = {"num_embeddings": ROWS, "embedding_dim": 8, "bits": 8, "result_type": torch.float32}
    stored.__setstate__(vars(nn.Module()) | sizes | {"_buffers": dict(served.rows.state_dict())})
    torch.save(stored, file)
    assert b"jagfuse.inference._modules" in file.getvalue()
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(ids), served.rows(ids))


class Initialised(nn.Embedding):
    def reset_parameters(self):
        nn.init.uniform_(self.weight)


class WithLogits(nn.Embedding):
    def logits(self, hidden):
        return hidden @ self.weight.T


def test_a_quantized_table_keeps_what_was_added_to_it():
    table = Initialised(ROWS, 8, padding_idx=1)
    table.words, table.gain, table.norm = ["a"], nn.Parameter(torch.ones(8)), nn.Dropout()
    table.register_buffer("counts", torch.arange(ROWS))
    table.register_buffer("scratch", torch.ones(1), persistent=False)
    model = nn.ModuleDict({"table": table, "norm": table.norm})
    served = quantize(model)
    kept = served.table
    assert isinstance(kept, QuantizedEmbedding)
    assert (kept.words, kept.padding_idx, kept.norm, kept.norm.training) == (["a"], 1, served.norm, False)
    assert kept.words is not table.words
    assert set(served.state_dict()) == {*model.state_dict(), "table.format"}
    assert_same([kept.gain, kept.counts, kept.scratch], [table.gain, table.counts, table.scratch])


def nothing(*_):
    return None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda table: setattr(table, "forward", nothing), "its own forward"),
        (lambda table: setattr(table, "__class__", WithLogits), "its own logits"),
        (lambda table: setattr(table, "bits", 3), "an attribute 'bits'"),
        (lambda table: parametrize.register_parametrization(table, "weight", nn.Tanh()), "a parametrization"),
        (lambda table: table.register_forward_pre_hook(nothing), "a hook"),
        (lambda table: table.register_full_backward_hook(nothing), "a hook"),
        (lambda table: table.register_state_dict_pre_hook(nothing), "a hook"),
        (lambda table: table.register_load_state_dict_post_hook(nothing), "a hook"),
        (lambda table: table.weight.register_post_accumulate_grad_hook(nothing), "a hook"),
    ],
)
def test_a_table_that_would_lose_something_is_left_by_name(change, reason):
    model = Tables(width=8)
    change(model.rows)
    with pytest.warns(RuntimeWarning, match=f"table 'rows' has {reason}"):
        served = quantize(model)
    assert isinstance(served.rows, nn.Embedding)
    assert isinstance(served.sums, QuantizedEmbeddingBag)


def test_a_table_that_is_left_keeps_its_gradient_hooks():
    table = nn.Embedding(ROWS, 8)
    table.weight.register_hook(lambda gradient: gradient * 3)
    with pytest.warns(RuntimeWarning, match="a hook"):
        left = quantize(table)
    left(torch.tensor([0])).sum().backward()
    assert left.weight.grad.max() == 3


RUN = """
import sys, torch, jagfuse.{target}
bag = torch.nn.EmbeddingBag(9, 4)
{setup}
result = torch.compile(lambda ids: bag(ids), backend="jagfuse")(torch.ones(2, 2).long())
{finish}
print(*sorted(name for name in sys.modules if name.startswith("jagfuse.")))
"""


@pytest.mark.parametrize(
    ("own", "other", "setup", "finish"),
    [
        (
            "training",
            "inference",
            "sgd = jagfuse.training.SGD(bag.parameters())",
            "result.sum().backward(); sgd.step()",
        ),
        ("inference", "training", "bag = jagfuse.inference.quantize(bag)", ""),
    ],
)
def test_training_and_inference_are_separate_targets(own, other, setup, finish):
    script = RUN.format(target=own, setup=setup, finish=finish)
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {f"jagfuse.{own}", "jagfuse.kernels.tables.on_cpp"} <= set(loaded)
    banned = (f"jagfuse.{other}", "jagfuse.distributed", "jagfuse.kernels.distributed.wire")
    assert not [name for name in loaded if name.startswith(banned)]
