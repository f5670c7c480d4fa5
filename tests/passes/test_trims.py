"""A trim moves ahead only of work that treats each row by itself, in any spelling, and no error goes missing."""

import pytest
import torch
import torch.nn.functional as F
from pass_support import assert_as_eager, learning
from support import without_inductor

import jagfuse


def arguments():
    return learning(6, 6), learning(6, 6), torch.tensor([5, 0, 3, 3, 1, 3])


def under(region, work, trim=lambda hidden: hidden[:4]):
    def function(x, w, ids):
        with region():
            hidden = work(x, w)
        return trim(hidden) * w[0]

    return function


def trimmed_under_no_grad(x, w, ids):
    hidden = F.linear(x, w)
    with torch.no_grad():
        real = hidden[:4]
    return real * w[0]


def all_under_autocast(x, w, ids):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x, w).relu()[:4].float().round().clamp(-1, 1).detach()


def past_a_region(x, w, ids):
    hidden = F.linear(x, w)
    with torch.no_grad():
        scale = x.abs().max()
    return hidden[:4] / scale


def turned_afterwards(x, w, ids):
    x = x.detach()[:, :3] * 1
    real = F.linear(x, w.detach()[:, :3])[:4] * 1
    return real, x.t_() * 1


MOVED = {
    "keywords": lambda x, w, ids: F.linear(weight=w, bias=w[0], input=x)[:4],
    "one tensor in two slots": lambda x, w, ids: F.linear(x, x)[:4],
    "one result in two slots": lambda x, w, ids: F.linear(hidden := F.linear(x, w), hidden)[:4],
    "squared": lambda x, w, ids: ((hidden := F.linear(x, w)) * hidden)[:4],
    "table first": lambda x, w, ids: torch.embedding(w, ids)[:4],
    "computed ids": lambda x, w, ids: torch.embedding(w, ids.clamp(0, 4))[:4],
    "operator": lambda x, w, ids: torch.ops.aten.embedding(w, ids, 3)[:4],
    "norms": lambda x, w, ids: F.rms_norm(torch.layer_norm(x, [6], w[0]), [6])[0:4, ...],
    "narrowed from the end": lambda x, w, ids: torch.narrow(F.linear(x, w), dim=-2, start=0, length=4),
    "negative end": lambda x, w, ids: (2 / F.linear(x, w).double().exp())[:-2],
    "broadcast": lambda x, w, ids: torch.where(ids[:, None] > 2, F.linear(x, w), w[:1])[:4],
    "complex": lambda x, w, ids: F.linear(torch.complex(x, w), torch.complex(w, x))[:4],
    "all under autocast": all_under_autocast,
    "past a region": past_a_region,
}
LEFT = {
    "a bias for each row": lambda x, w, ids: F.linear(x, w, w)[:4],
    "a vector": lambda x, w, ids: F.linear(x[0], w)[:4],
    "a norm over rows": lambda x, w, ids: F.layer_norm(x, [6, 6])[:4],
    "gradients by frequency": lambda x, w, ids: F.embedding(ids, w, scale_grad_by_freq=True)[:3],
    "sparse gradients": lambda x, w, ids: F.embedding(ids, w, sparse=True)[:3],
    "a step": lambda x, w, ids: F.linear(x, w)[:4:2],
    "columns": lambda x, w, ids: F.linear(x, w)[..., :4],
    "column-major": lambda x, w, ids: (x.T + F.linear(x, w))[:4],
    "read by address": lambda x, w, ids: F.linear(x, w)[:2].as_strided((5, 6), (6, 1)),
    "an index that is not checked": lambda x, w, ids: F.linear(x[ids], w)[:4],
    "work under no_grad": under(torch.no_grad, F.linear),
    "work under autocast": under(lambda: torch.autocast("cpu", torch.bfloat16), F.linear),
    "trim under no_grad": trimmed_under_no_grad,
    "turned afterwards": turned_afterwards,
}


@pytest.mark.parametrize("name", [*MOVED, *LEFT])
def test_a_trim_moves_only_where_that_is_proved(name):
    with without_inductor():
        assert_as_eager((MOVED | LEFT)[name], arguments, "unpad", rewrites=name in MOVED)


@pytest.mark.parametrize("bad", [6, -1])
@pytest.mark.falls_back
def test_a_bad_id_in_the_padding_raises(bad):
    def function(x, w, ids, count):
        return F.linear(F.embedding(ids, x), w)[: count.item()]

    compiled, (x, w, ids) = torch.compile(function, backend="jagfuse"), arguments()
    with torch.no_grad():
        torch.testing.assert_close(compiled(x, w, ids, ids[2:3].sum()), function(x, w, ids, ids[2:3].sum()))
        assert "moved ahead" in jagfuse.explain(compiled, x, w, ids, ids[2:3].sum()).rewrites[0].reason
        ids[-1] = bad
        with pytest.raises(IndexError, match="index out of range in self"):
            compiled(x, w, ids, ids[2:3].sum())


@pytest.mark.falls_back
def test_a_division_by_zero_in_the_padding_raises():
    _, w, ids = arguments()
    with without_inductor(), pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.compile(lambda ids: F.embedding(5 // ids.flip(0), w)[:4], backend="jagfuse")(ids)
