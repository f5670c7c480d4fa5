"""Searches Python's help by late interaction: each query token meets its best match in each paragraph.

python examples/search.py ["a question" ...]

Needs transformers, and downloads sentence-transformers/all-MiniLM-L6-v2 on its first run.
"""

import argparse
import textwrap

import torch
import torch.nn.functional as F
from corpus import passages
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import jagfuse

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ["How do I catch an exception?", "What happens when an assertion fails?"]


def relevance(query: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
    """`query` is `[n, D]`. `tokens` is `[total, D]`, cut into paragraphs by `lengths`."""
    return torch.stack([(paragraph @ query.T).amax(0).mean() for paragraph in tokens.split(lengths.tolist())])


class Encoder:
    def __init__(self) -> None:
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)

    def __call__(self, texts: list[str], batch_size: int = 32) -> tuple[Tensor, Tensor]:
        """A unit vector for each token, text after text, and each text's token count."""
        tokens, lengths = [], []
        for start in range(0, len(texts), batch_size):
            batch = self.tokenizer(
                texts[start : start + batch_size], padding=True, truncation=True, max_length=256, return_tensors="pt"
            )
            tokens.append(self.model(**batch).last_hidden_state[batch.attention_mask.bool()])
            lengths.append(batch.attention_mask.sum(1))
        return F.normalize(torch.cat(tokens), dim=1), torch.cat(lengths)


@torch.no_grad()
def main(questions: list[str], paragraphs: int | None) -> None:
    # In order of length, the encoder's batches need little padding.
    found = sorted(passages()[:paragraphs], key=lambda passage: len(passage.text))
    encode = Encoder()
    tokens, lengths = encode([passage.text for passage in found])
    print(f"{len(found)} paragraphs of {lengths.min()} to {lengths.max()} tokens\n")

    compiled = torch.compile(relevance, backend="jagfuse")
    queries = [encode([question])[0] for question in questions]
    print(jagfuse.explain(compiled, queries[0], tokens, lengths))
    for question, query in zip(questions, queries, strict=True):
        scores, expected = compiled(query, tokens, lengths), relevance(query, tokens, lengths)
        ranking = scores.argsort(descending=True)
        print(f"\n{question}")
        for number in ranking[:3]:
            print(f"  {scores[number]:.3f}  {found[number].topic}: {textwrap.shorten(found[number].text, 90)}")
        # Paragraphs that tie to within rounding may swap places.
        torch.testing.assert_close(expected[ranking], expected.sort(descending=True).values, rtol=0, atol=1e-6)
        print(f"  ranked as eager ranks them; largest difference {(scores - expected).abs().max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--paragraphs", type=int, help="search only this many")
    main(**vars(parser.parse_args()))
