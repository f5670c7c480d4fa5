"""Real text with long-tailed lengths and no download: the help topics that ship with Python."""

from pydoc_data.topics import topics
from typing import NamedTuple


class Passage(NamedTuple):
    topic: str
    text: str


def passages() -> list[Passage]:
    """Each distinct paragraph of five words or more."""
    paragraphs = [(topic, paragraph.split()) for topic, text in topics.items() for paragraph in text.split("\n\n")]
    topic_of = {" ".join(words): topic for topic, words in paragraphs if len(words) >= 5}
    return [Passage(topic, text) for text, topic in topic_of.items()]
