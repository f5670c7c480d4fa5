"""With many tables, sparse gradients go straight to `.grad`, unless anything could tell that from autograd's way."""

import copy
from unittest import mock

import pytest
import torch
from support import assert_same
from table_support import QuickBackend
from torch import nn

from jagfuse import training
from jagfuse.kernels.tables import leaves, lookup, step

pytestmark = pytest.mark.slow

COUNT = leaves.MANY_TABLES
TYPES = [torch.float32, torch.float64]


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(9, 1 + k % 2, padding_idx=0, dtype=TYPES[k % 2]) for k in range(COUNT)
        )

    def forward(self, ids):
        return torch.cat([bag(ids * (k != 2)) for k, bag in enumerate(self.bags)], 1).sin().sum()


def plain(call, tables, ids):
    call(ids).backward()


def accumulating(call, tables, ids):
    call(ids).backward()
    (call(ids // 2) + call(ids // 3)).backward()


def also_dense(call, tables, ids):
    (tables[0].sum() + call(ids) + tables[1].square().sum()).backward()


def hooked(call, tables, ids):
    seen = []
    loss, accumulators = call(ids), [torch.autograd.graph.get_gradient_edge(table).node for table in tables[3:5]]
    with (
        tables[0].register_hook(lambda gradient: gradient * 2),
        tables[1].register_post_accumulate_grad_hook(lambda table: seen.append(table.grad.to_dense())),
        accumulators[0].register_prehook(lambda gradients: (-gradients[0],)),
        accumulators[1].register_hook(lambda _, gradients: seen.append(gradients[0].to_dense())),
    ):
        loss.backward()
    return sorted(each.sum().item() for each in seen)


def returned(call, tables, ids):
    return [each.to_dense() for each in torch.autograd.grad(call(ids), tables)]


def for_one_table(call, tables, ids):
    call(ids).backward(inputs=tables[:1])


def test_gradients_are_autograds_and_are_made_in_python_only_where_it_has_more_to_do():
    model, ids = Tables(), torch.randint(9, (5, 3))
    reference, call = copy.deepcopy(model), torch.compile(model, backend=QuickBackend())
    optimizer = training.Adagrad(model.parameters(), lr=0.1, eps=1e-3)
    stock = torch.optim.Adagrad(reference.parameters(), lr=0.1, eps=1e-3)
    cases = {plain: 0, accumulating: 2 * COUNT, also_dense: None, hooked: 4, returned: COUNT, for_one_table: COUNT}
    for use, in_python in cases.items():
        with mock.patch.object(lookup, "sparse_gradient", wraps=lookup.sparse_gradient) as made:
            found = use(call, [*model.parameters()], ids)
        assert in_python in (None, made.call_count), use
        torch.testing.assert_close(found, use(reference, [*reference.parameters()], ids), atol=1e-5, rtol=1e-5)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_same(None if ours.grad is None else ours.grad.to_dense(), theirs.grad)
        with mock.patch.object(step, "stored_parts", wraps=step.stored_parts) as taken_apart:
            optimizer.step()
        assert use is not plain or not taken_apart.called
        stock.step()
        assert_same([*model.parameters()], [*reference.parameters()])
        optimizer.zero_grad()
        stock.zero_grad()

    call(ids).backward()
    model.bags[3].weight.grad._indices()[0, -1] = 9
    with pytest.raises(IndexError, match="parameter 3 of group 0"):
        optimizer.step()
