"""`mode="reduce-overhead"`, which only a real GPU can show."""

import pytest
import torch
from support import assert_same, observe, ragged
from table_support import bags_of
from torch import nn
from torch._inductor.cudagraph_trees import get_manager

from jagfuse.capture import records

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def replayed(function):
    return torch.compile(function, backend="jagfuse", mode="reduce-overhead")


def attention(values, offsets, query):
    pooled = []
    for i in range(len(query)):
        row = values[offsets[i] : offsets[i + 1]]
        pooled.append((row @ query[i]).softmax(0) @ row)
    return torch.stack(pooled)


def test_a_cuda_graph_replays_on_another_stream_without_waiting():
    torch._dynamo.utils.counters.clear()
    compiled = replayed(attention)
    with torch.cuda.stream(torch.cuda.Stream()):
        for sizes in ([2, 0, 4], [1, 2, 3], [6, 0, 0], [3, 2, 1]):
            args = *ragged(sizes, device="cuda")[::2], torch.randn(3, 4, device="cuda")
            assert_same(compiled(*args), attention(*args))
        torch.cuda.set_sync_debug_mode("error")
        try:
            compiled(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert get_manager(0, create_if_none_exists=False).current_node, "nothing was replayed"


@pytest.mark.falls_back
@pytest.mark.parametrize("lengths_on", ["cuda", "cpu"])
@pytest.mark.parametrize("grad", [False, True])
def test_replays_see_new_lengths_and_check_them(lengths_on, grad):
    def pooled(values, lengths):
        return torch.stack([row.tanh().sum(0) for row in values.split(lengths.tolist())])

    compiled = replayed(pooled)
    for sizes in ([2, 0, 4], [1, 2, 3], [6, 0, 0], [3, 2, 1]):
        torch.compiler.cudagraph_mark_step_begin()
        values, lengths, _ = ragged(sizes, device="cuda")
        args = values, lengths.to(lengths_on)
        with records.retries() as retries:
            assert_same(observe(compiled, args, grad), observe(pooled, args, grad))
        assert not retries
    with pytest.raises(RuntimeError, match="sum exactly"):
        observe(compiled, (values, args[1] + 1), grad)


@torch.no_grad()
def test_a_grouped_lookup_between_replayed_parts():
    bag, head = nn.EmbeddingBag(50, 16, include_last_offset=True).cuda(), nn.Linear(16, 4).cuda()

    def predict(ids, offsets):
        return head(bag(ids, offsets)).relu()

    compiled = replayed(predict)
    for _ in range(4):
        args = bags_of(50, 8, device="cuda")
        assert_same(compiled(*args), predict(*args))
