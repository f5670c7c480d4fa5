"""Trains a DLRM-shaped model, resumes it from a checkpoint, quantizes it and serves it.

The task is to tell which topic of Python's own documentation a paragraph is from. The features are hashed word and
character n-grams, one table each. Needs tqdm.

python examples/topic_classifier.py [--epochs N]
"""

import argparse
import itertools
import random
import re
import tempfile
import zlib
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from jagfuse import inference, training

TOPICS, ROWS, WIDTH, BATCH = 10, 1 << 15, 32, 32
GRAMS = {"word1": 1, "word2": 2, "char3": 3, "char4": 4, "char5": 5}


class Classifier(nn.Module):
    """Ordinary PyTorch: nothing in it knows of jagfuse."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict({name: nn.EmbeddingBag(ROWS, WIDTH, mode="mean") for name in GRAMS})
        for table in self.tables.values():
            nn.init.normal_(table.weight, std=0.01)
        self.bottom = nn.Sequential(nn.Linear(3, WIDTH), nn.ReLU())
        fields = len(GRAMS) + 1
        self.top = nn.Sequential(nn.Linear(fields * (WIDTH + fields), 64), nn.ReLU(), nn.Linear(64, TOPICS))

    def forward(self, dense, bags):
        fields = torch.stack([self.bottom(dense), *(table(*bags[name]) for name, table in self.tables.items())], 1)
        interactions = fields @ fields.mT
        return self.top(torch.cat([fields.flatten(1), interactions.flatten(1)], 1))


def featurize(text):
    words = re.findall(r"\w+", text.lower())
    dense = [min(len(words) / 100, 1), text.count('"') / len(words), text.count("_") / len(text)]
    ids = {}
    for name, size in GRAMS.items():
        units = words if name.startswith("word") else " ".join(words)
        ids[name] = [zlib.crc32("|".join(units[k : k + size]).encode()) % ROWS for k in range(len(units) - size + 1)]
    return dense, ids


def load_samples():
    """Paragraphs of the largest topics. Some topics include others, so a paragraph goes to the smallest that has it."""
    owner = {}
    for topic in sorted(topics, key=lambda name: -len(topics[name])):
        owner |= {
            " ".join(part.split()): topic for part in topics[topic].split("\n\n") if len(re.findall(r"\w+", part)) >= 12
        }
    labels = [topic for topic, _ in Counter(owner.values()).most_common(TOPICS)]
    samples = [(*featurize(text), labels.index(topic)) for text, topic in sorted(owner.items()) if topic in labels]
    random.Random(0).shuffle(samples)
    return samples[len(samples) // 5 :], samples[: len(samples) // 5]


def collate(samples):
    dense, ids, labels = zip(*samples, strict=True)
    bags = {}
    for name in GRAMS:
        starts = [0, *itertools.accumulate(len(each[name]) for each in ids)][:-1]
        bags[name] = torch.tensor([k for each in ids for k in each[name]]), torch.tensor(starts)
    return (torch.tensor(dense), bags), torch.tensor(labels)


def build():
    model = Classifier()
    return {
        "model": model,
        "tables": training.RowWiseAdagrad(model.tables.parameters(), lr=0.1),
        "dense": torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=2e-3),
    }


def train(run, samples, epochs):
    compiled = torch.compile(run["model"], backend="jagfuse", dynamic=True)
    progress = tqdm(epochs, desc="training", unit="epoch")
    for epoch in progress:
        shuffled = random.Random(epoch).sample(samples, len(samples))
        for start in range(0, len(shuffled) - BATCH + 1, BATCH):
            inputs, labels = collate(shuffled[start : start + BATCH])
            run["model"].zero_grad()
            loss = F.cross_entropy(compiled(*inputs), labels)
            loss.backward()
            training.clip_grad_norm_(run["model"].parameters(), 5.0)
            run["tables"].step()
            run["dense"].step()
        progress.set_postfix(loss=f"{loss.item():.3f}")


@torch.no_grad()
def report(name, model, samples):
    inputs, labels = collate(samples)
    print(f"{name:16} {(model(*inputs).argmax(1) == labels).float().mean():.1%}")


def main(epochs):
    torch.manual_seed(0)
    samples, held_out = load_samples()
    run = build()
    train(run, samples, range(epochs // 2))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.pt")
        torch.save({name: part.state_dict() for name, part in run.items()}, path)
        run = build()
        for name, state in torch.load(path).items():
            run[name].load_state_dict(state)
    train(run, samples, range(epochs // 2, epochs))

    model, commonest = run["model"].eval(), Counter(label for *_, label in held_out).most_common(1)[0][1]
    print(f"Accuracy on {len(held_out)} held-out paragraphs, where one guess gets {commonest / len(held_out):.1%}:")
    report("eager", model, held_out)
    report("compiled", torch.compile(model, backend="jagfuse"), held_out)
    for bits in (8, 4):
        report(f"quantized, {bits} bit", torch.compile(inference.quantize(model, bits), backend="jagfuse"), held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    main(parser.parse_args().epochs)
