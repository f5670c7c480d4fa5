"""The page, as Chromium builds it."""

import os
import runpy
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from inspection.programs import batch

import jagfuse
from jagfuse._report import picture
from jagfuse.ir.diagnostics import Box

MARKUP = "</pre><script>document.title = 'ran'</script><img src=x>&amp;"
SOURCE = f"""
import torch

def pool(values, offsets):
    rows = [values[offsets[i] : offsets[i + 1]].sum(0) for i in range(len(offsets) - 1)]  # {MARKUP}
    return torch.stack(rows)
"""
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(tmp_path, passes_only):
    (script := tmp_path / "<u>model.py").write_text(SOURCE)
    return jagfuse.explain(runpy.run_path(str(script))["pool"], *batch())


def test_chromium_shows_both_graphs_and_the_users_text_as_text(report, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    flags = ["--headless", *QUIET.split(), "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    address = report.save(tmp_path / "report").as_uri()
    page = Document(subprocess.run([browser, *flags, address], capture_output=True, text=True, check=True).stdout)

    names = [tag for tag, _ in page.tags]
    assert f"# {MARKUP}" in page.text
    assert "<u>model.py:5" in page.text
    assert not {"script", "img", "u", "link"} & set(names)
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert names.count("svg") == 2
    assert names.count("rect") == len(report.stages[0].boxes) + len(report.stages[-1].boxes)
    assert {"row", "jagged"} <= {attributes.get("class") for tag, attributes in page.tags if tag == "g"}


def test_a_notebook_gets_the_page_in_a_frame(report):
    ((tag, attributes),) = Document(report._repr_html_()).tags
    assert (tag, attributes["srcdoc"]) == ("iframe", report.html())
    assert "sandbox" in attributes


def test_a_huge_graph_is_cut_short_and_says_so():
    chain = [Box(f"n{k}", "<b>", "call", (f"n{k - 1}",) * bool(k)) for k in range(5000)]
    page = Document(picture.draw(chain))
    assert [tag for tag, _ in page.tags].count("rect") == picture.MAX_BOXES
    assert f"The first {picture.MAX_BOXES} of 5000" in page.text
    assert "<b>" in page.text


class Tables(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.bags = torch.nn.ModuleList(torch.nn.EmbeddingBag(4, 2) for _ in range(count))

    def forward(self, features):
        return torch.cat([bag(ids) for bag, ids in zip(self.bags, features, strict=True)], 1)


def test_a_model_with_more_inputs_than_boxes_shows_its_calls_within_the_column(passes_only):
    count = picture.MAX_BOXES // 2 + 1
    stages = jagfuse.explain(Tables(count), [torch.randint(4, (3, 2)) for _ in range(count)]).stages
    before, after = (Document(picture.draw(stage.boxes)) for stage in (stages[0], stages[-1]))
    assert all(label in before.text for label in ("bags.0.weight", "features.0", "embedding_bag"))
    assert all(label in after.text for label in (f"{2 * count} inputs", "lookup_tables"))
    for page in (before, after):
        corners = [(attributes["x"], attributes["y"]) for tag, attributes in page.tags if tag == "rect"]
        assert len(set(corners)) == len(corners)
        assert int(dict(page.tags)["svg"]["viewbox"].split()[2]) <= picture.MAX_WIDTH
