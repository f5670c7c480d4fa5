"""The Python blocks of each page run from top to bottom, as one script."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jagfuse

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def script_of(page):
    """Everything else becomes a blank line, so that a traceback gives the line of the page."""
    lines, is_code = [], False
    for line in page.read_text().splitlines():
        is_fence = line.startswith("```")
        lines.append(line if is_code and not is_fence else "")
        is_code = line == "```python" if is_fence else is_code
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page).strip()], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    (script := tmp_path / f"{page.stem}_md.py").write_text(script_of(page))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_all_that_is_public():
    from jagfuse import distributed, inference, training
    from jagfuse.passes.pipeline import PASSES

    names = [name for module in (jagfuse, jagfuse.ops, training, inference, distributed) for name in module.__all__]
    names += [*jagfuse.Options.__dataclass_fields__, *PASSES]
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in names if not re.search(rf"`[\w.@]*\b{name}\b", reference)] == []
