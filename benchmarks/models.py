# ruff: noqa: B905  (these loops are written as users write them)
"""The workloads that spend their time in products, in the form of those in workloads.py.

Where rows are long, the loop of BLAS calls is hard to beat, so it is a peer too, also with backward.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workloads import USUAL, Data, Workload, _inductor, _require_room, offsets_of

HEADS = 4


def _slots(lengths: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For a padded batch: where each slot's item is, and which slots hold one."""
    place = torch.arange(int(lengths.max()), device=lengths.device)
    held = place < lengths[:, None]
    return (starts[:, None] + place) * held, held


def _bucketed(block: Callable, items: Tensor, lengths: Tensor) -> Tensor:
    """`block(padded)` on rows grouped by the power of two of their length, so that little is padding."""
    starts, size = offsets_of(lengths)[:-1], lengths.float().log2().ceil()
    results, places = [], []
    for each in size.unique().tolist():
        slot, held = _slots(lengths[size == each], starts[size == each])
        results.append(block(items[slot])[held])
        places.append(slot[held])
    return torch.cat(results)[torch.cat(places).argsort()]


def _heads(qkv: Tensor) -> tuple[Tensor, ...]:
    """`[..., n, 3 * width]` as three of `[..., heads, n, width / heads]`."""
    return tuple(part.unflatten(-1, (HEADS, -1)).transpose(-2, -3) for part in qkv.chunk(3, dim=-1))


def _attention(batch: int, data: Data, mix: Callable, from_libraries: Callable | None = None) -> Workload:
    """A causal block: project, `mix(q, k, v)`, project back, add and normalise."""
    lengths, head = data.lengths(batch, 48, 512), data.width or 32
    width = HEADS * head
    items = torch.randn(int(lengths.sum()), width).to(data.dtype)
    w_in, w_out = ((torch.randn(rows, width) / width**0.5).to(data.dtype) for rows in (3 * width, width))

    def attend(qkv):
        return mix(*_heads(qkv)).transpose(-2, -3).flatten(-2)

    def eager(items, lengths, w_in, w_out):
        rows = []
        for x in items.split(lengths.tolist()):
            q, k, v = (part.view(-1, HEADS, head).transpose(0, 1) for part in F.linear(x, w_in).chunk(3, dim=1))
            mixed = mix(q, k, v).transpose(0, 1).reshape(-1, width)
            rows.append(F.layer_norm(x + F.linear(mixed, w_out), (width,)))
        return torch.cat(rows)

    def padded(qkv):
        _require_room(batch, HEADS, int(lengths.max()), int(lengths.max()))
        slot, held = _slots(lengths, offsets_of(lengths)[:-1])
        return attend(qkv[slot])[held]

    def around(middle):
        return lambda: F.layer_norm(items + F.linear(middle(F.linear(items, w_in)), w_out), (width,))

    middles = {
        "loop of flat projections": lambda qkv: torch.cat([attend(x[None])[0] for x in qkv.split(lengths.tolist())]),
        "bucketed": lambda qkv: _bucketed(attend, qkv, lengths),
    }
    if items.is_cuda:
        middles |= {"padded": padded} | (from_libraries(lengths) if from_libraries else {})
    return Workload(eager, (items, lengths, w_in, w_out), {name: around(each) for name, each in middles.items()})


def causal_from_libraries(lengths: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    offsets, row, longest = offsets_of(lengths), torch.repeat_interleave(lengths), int(lengths.max())

    def nested(qkv):
        parts = (part.unflatten(-1, (HEADS, -1)).contiguous() for part in qkv.chunk(3, dim=-1))
        jagged = (torch.nested.nested_tensor_from_jagged(each, offsets, max_seqlen=longest) for each in parts)
        mixed = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in jagged), is_causal=True)
        return mixed.transpose(1, 2).values().flatten(1)

    @functools.cache
    def mask():
        def is_seen(batch, head, query, key):
            return (row[query] == row[key]) & (key <= query)

        return torch.compile(create_block_mask)(is_seen, None, None, len(row), len(row), device=row.device)

    compiled = torch.compile(flex_attention, dynamic=False)

    def flex(qkv):
        return compiled(*_heads(qkv[None]), block_mask=mask())[0].transpose(0, 1).flatten(1)

    return {"nested tensor": nested, "FlexAttention": flex}


def workload_self_attention(batch: int = 256, data: Data = USUAL) -> Workload:
    """A SASRec block on each user's history."""

    def mix(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return _attention(batch, data, mix, causal_from_libraries)


def workload_gated_attention(batch: int = 256, data: Data = USUAL) -> Workload:
    """An HSTU-like block, which no library's attention call computes."""
    scale = (data.width or 32) ** 0.5
    return _attention(batch, data, lambda q, k, v: (F.silu(q @ k.transpose(-1, -2) / scale) / 512).tril() @ v)


def workload_target_attention(batch: int = 1024, data: Data = USUAL) -> Workload:
    """DIN: a small network weighs each item of a history against the candidate."""
    offsets, table, query = (
        offsets_of(data.lengths(batch, 32, 256)),
        data.values(100_000, width=32),
        data.values(batch, width=32),
    )
    ids, inputs = data.ids(len(table), int(offsets[-1])), 4 * query.shape[1]
    w1, w2, w3 = ((torch.randn(shape) / shape[1] ** 0.5).to(data.dtype) for shape in ((80, inputs), (40, 80), (1, 40)))

    def weigh(h, q, w1, w2, w3):
        return F.linear(F.linear(F.linear(torch.cat([h, q, h - q, h * q], -1), w1).sigmoid(), w2).sigmoid(), w3)

    def eager(table, ids, offsets, query, w1, w2, w3):
        pooled = []
        for i in range(len(query)):
            h = table[ids[offsets[i] : offsets[i + 1]]]
            pooled.append((weigh(h, query[i].expand_as(h), w1, w2, w3) * h).sum(0))
        return torch.stack(pooled)

    def flat(table, ids, offsets, query, w1, w2, w3):
        row, h = torch.repeat_interleave(offsets.diff(), output_size=len(ids)), F.embedding(ids, table)
        return torch.zeros_like(query).index_add(0, row, weigh(h, query[row], w1, w2, w3) * h)

    args = (table, ids, offsets, query, w1, w2, w3)
    return Workload(eager, args, {"by hand": lambda: flat(*args), "by hand + Inductor": _inductor(flat, *args)})


def workload_maxsim(batch: int = 512, data: Data = USUAL) -> Workload:
    """ColBERT reranking: each query token takes its best match in each document."""
    offsets = offsets_of(lengths := data.lengths(batch, 70, 300))
    tokens, query = data.values(int(offsets[-1]), width=128), data.values(32, width=128)

    def eager(tokens, lengths, query):
        return torch.stack([(query @ doc.T).max(1).values.sum() for doc in tokens.split(lengths.tolist())])

    args = (tokens, lengths, query)
    peers = {
        "eager": lambda: eager(*args),
        "one product, segment_reduce": lambda: torch.segment_reduce(tokens @ query.T, "max", offsets=offsets).sum(1),
    }
    return Workload(eager, args, peers)


def workload_pairwise_loss(batch: int = 1024, data: Data = USUAL) -> Workload:
    """RankNet: a loss over all ordered pairs of each query's documents."""
    lengths = data.lengths(batch, 30, 200)
    scores, grades = torch.randn(int(lengths.sum())).to(data.dtype), torch.randint(5, (int(lengths.sum()),))

    def eager(scores, grades, lengths):
        losses = []
        for s, g in zip(scores.split(lengths.tolist()), grades.split(lengths.tolist())):
            better = g[:, None] > g[None, :]
            losses.append((F.softplus(s[None, :] - s[:, None]) * better).sum() / better.sum().clamp(min=1))
        return torch.stack(losses)

    def padded(s, g, held):
        better = (g[:, :, None] > g[:, None, :]) & held[:, :, None] & held[:, None, :]
        return (F.softplus(s[:, None, :] - s[:, :, None]) * better).sum((1, 2)) / better.sum((1, 2)).clamp(min=1)

    fused = torch.compile(padded, dynamic=True)

    def bucketed():
        starts, size = offsets_of(lengths)[:-1], lengths.clamp(min=8).float().log2().ceil()
        losses = scores.new_zeros(batch)
        for each in size.unique().tolist():
            slot, held = _slots(lengths[size == each], starts[size == each])
            losses[size == each] = fused(scores[slot], grades[slot], held)
        return losses

    args = (scores, grades, lengths)
    return Workload(eager, args, {"eager": lambda: eager(*args), "bucketed + Inductor": bucketed})


def _mixture(batch: int, experts: int, width: int, data: Data) -> Workload:
    tokens = data.values(batch, width=width)
    width = tokens.shape[1]
    shapes = (experts, 2 * width, width), (experts, width, 2 * width)
    up, down = ((torch.randn(shape) / shape[2] ** 0.5).to(data.dtype) for shape in shapes)
    share, chosen = (torch.randn(batch, experts) + torch.randn(experts) / 2).softmax(1).to(data.dtype).topk(2)

    def eager(tokens, share, chosen, up, down):
        out = torch.zeros_like(tokens)
        for expert in range(len(up)):
            token, slot = torch.where(chosen == expert)
            if len(token) == 0:
                continue
            hidden = F.silu(F.linear(tokens[token], up[expert]))
            out.index_add_(0, token, F.linear(hidden, down[expert]) * share[token, slot, None])
        return out

    def sorted_by_expert(layers):
        order = chosen.flatten().argsort(stable=True)
        done = layers(tokens[order // 2], chosen.flatten().bincount(minlength=experts))
        return torch.zeros_like(tokens).index_add(0, order // 2, done * share.flatten()[order, None])

    def in_turn(items, counts):
        groups = zip(items.split(counts.tolist()), up.unbind(0), down.unbind(0))
        return torch.cat([F.linear(F.silu(F.linear(x, u)), d) for x, u, d in groups])

    def grouped(items, counts):
        ends = counts.cumsum(0, dtype=torch.int32)
        return F.grouped_mm(F.silu(F.grouped_mm(items, up.mT, offs=ends)), down.mT, offs=ends)

    peers = {"sorted by expert": lambda: sorted_by_expert(in_turn), "grouped_mm": lambda: sorted_by_expert(grouped)}
    return Workload(eager, (tokens, share, chosen, up, down), peers)


def workload_experts(batch: int = 2048, data: Data = USUAL) -> Workload:
    """A mixture of 128 small experts: each takes the tokens that were routed to it."""
    return _mixture(batch, 128, 64, data)


def workload_large_experts(batch: int = 1024, data: Data = USUAL) -> Workload:
    """A mixture of 8 large experts, whose loop is nearly all BLAS."""
    return _mixture(batch, 8, 512, data)


def workload_group_by(batch: int = 2048, data: Data = USUAL) -> Workload:
    """Readout for each graph or class, picked by a mask over unsorted labels."""
    labels = torch.cat([torch.arange(batch), torch.randint(batch, (batch * 23,))])[torch.randperm(batch * 24)]
    nodes = data.values(len(labels))

    def eager(nodes, labels):
        return torch.stack([nodes[labels == group].mean(0) for group in range(int(labels.max()) + 1)])

    def scattered():
        return nodes.new_zeros(batch, nodes.shape[1]).index_add(0, labels, nodes) / labels.bincount()[:, None]

    def bag():
        return F.embedding_bag(labels.argsort(), nodes, offsets_of(labels.bincount())[:-1], mode="mean")

    return Workload(eager, (nodes, labels), {"index_add": scattered, "sorted embedding_bag": bag})


MODELS = {name.removeprefix("workload_"): fn for name, fn in dict(globals()).items() if name.startswith("workload_")}
