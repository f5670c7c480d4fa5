"""The workloads whose loops carry state, in the form of those in workloads.py."""

import torch
from models import _slots
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from workloads import USUAL, Data, Workload, offsets_of

GAMMA, DECAY, LONGEST = 0.99, 0.95, 200


def workload_recurrent(batch: int = 512, data: Data = USUAL) -> Workload:
    """GRU4Rec: the last state of a GRU over each history."""
    lengths, width = data.lengths(batch, 24, LONGEST), data.width or 64
    items, gru = torch.randn(int(lengths.sum()), width).to(data.dtype), nn.GRU(width, width).to(data.dtype)

    def eager(items, lengths):
        return torch.stack([gru(history)[1][0] for history in items.split(lengths.tolist())])

    def packed():
        slot, _ = _slots(lengths, offsets_of(lengths)[:-1])
        return gru(pack_padded_sequence(items[slot], lengths.cpu(), batch_first=True, enforce_sorted=False))[1][0]

    return Workload(eager, (items, lengths), {"packed sequence": packed}, weights=tuple(gru.parameters()))


def workload_discounted_returns(batch: int = 1024, data: Data = USUAL) -> Workload:
    """Advantages for each episode, by a loop over time."""
    lengths = data.lengths(batch, 24, LONGEST)
    steps = max(LONGEST, int(lengths.max()))
    rewards, values = (torch.randn(batch, count).to(data.dtype) for count in (steps, steps + 1))

    def eager(rewards, values, lengths):
        advantages = torch.zeros_like(rewards)
        for i in range(len(rewards)):
            running = 0.0
            for t in reversed(range(lengths[i])):
                running = rewards[i, t] + GAMMA * values[i, t + 1] - values[i, t] + DECAY * running
                advantages[i, t] = running
        return advantages

    def surprises():
        held = torch.arange(steps, device=lengths.device) < lengths[:, None]
        return (rewards + GAMMA * values[:, 1:] - values[:, :-1]) * held

    def over_time():
        running, advantages = 0.0, []
        for step in reversed(surprises().T.contiguous().unbind(0)):
            advantages.append(running := step + DECAY * running)
        return torch.stack(advantages[::-1], 1)

    def one_product():
        gap = (place := torch.arange(steps, device=lengths.device))[:, None] - place
        return surprises() @ (DECAY ** gap.clamp(min=0) * (gap >= 0)).to(rewards.dtype)

    return Workload(eager, (rewards, values, lengths), {"batched over rows": over_time, "one product": one_product})


RECURRENCES = {"recurrent": workload_recurrent, "discounted_returns": workload_discounted_returns}
