"""The guards on many tables are checked together, and notice all that Dynamo's own would."""

import gc
import weakref

import pytest
import torch
from support import assert_same
from table_support import bags_of
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

from jagfuse import inference

COUNT = 17


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True) for _ in range(COUNT))

    def forward(self, ids, offsets, extra):
        pooled = torch.cat([bag(i, o) for bag, i, o in zip(self.bags, ids, offsets)], 1)
        return pooled * 2 if extra is ids[3] else pooled


class Doubled(nn.EmbeddingBag):
    def forward(self, *args):
        return super().forward(*args) * 2


def batch():
    ids, offsets = map(list, zip(*(bags_of(9, 6) for _ in range(COUNT))))
    return [ids, offsets, ids[3].clone()]


def entries():
    return _debug_get_cache_entry_list(Tables.forward.__code__)


CHANGES = {
    "a setting": lambda model, args: setattr(model.bags[5], "mode", "mean"),
    "a setting that was None": lambda model, args: setattr(model.bags[16], "padding_idx", 2),
    "a setting in the dict": lambda model, args: vars(model.bags[5]).update(mode="mean"),
    "the modules' order": lambda model, args: model.bags._modules.update({"0": model.bags._modules.pop("0")}),
    "a class": lambda model, args: setattr(model.bags[0], "__class__", Doubled),
    "a method": lambda model, args: setattr(model.bags[7], "forward", lambda *_: torch.ones(6, 4)),
    "a width": lambda model, args: setattr(model.bags[2].weight, "data", torch.randn(9, 3)),
    "a dtype": lambda model, args: model.double(),
    "what learns": lambda model, args: model.requires_grad_(False),
    "the ids' type": lambda model, args: [each.__setitem__(9, each[9].int()) for each in args[:2]],
    "an alias": lambda model, args: args.__setitem__(2, args[0][3]),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_table_compiles_again(change):
    model, args = Tables(), batch()
    compiled = torch.compile(model, backend="jagfuse")
    for _ in range(2):
        compiled(*args)
    (entry,) = entries()
    assert "_modules['5'].mode" not in str(entry.guard_manager)
    assert "L['ids'][9]" not in str(entry.guard_manager)
    CHANGES[change](model, args)
    assert_same(compiled(*args), model(*args))
    assert len(entries()) == 2


def test_a_filter_sees_the_usual_guards():
    options = {"guard_filter_fn": torch.compiler.keep_tensor_guards_unsafe}
    torch.compile(Tables(), backend="jagfuse", options=options)(*batch())
    assert "L['ids'][9]" in str(entries()[0].guard_manager)


@pytest.mark.parametrize("prepare", [lambda model: model, inference.quantize])
def test_other_models_and_id_counts_share_a_graph_that_keeps_none_alive(prepare):
    for count in (20, 31, 45):
        model, offsets = prepare(Tables()), torch.tensor([0, 2, 2, 5, 7, 11, count])
        ids = [torch.randint(9, (count,)) for _ in range(COUNT)]
        args = ids, [offsets.clone() for _ in ids], None
        with torch.no_grad():
            assert_same(torch.compile(model, backend="jagfuse", dynamic=True)(*args), model(*args))
        assert len(entries()) == 1
        table = weakref.ref(model.bags[0].weight)
        del model
        gc.collect()
        assert table() is None
