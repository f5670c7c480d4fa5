"""What an install holds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
LAYERS = ("capture", "ir", "kernels", "lowering", "passes")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")

WITH_NO_IMPORT = """
import importlib.metadata, sys, torch

def pool(values, lengths):
    return torch.stack([row.sum(0) for row in values.split(lengths.tolist())])

args = torch.randn(9, 4), torch.tensor([2, 0, 7])
assert "jagfuse" not in sys.modules
compiled = torch.compile(pool, backend="jagfuse", options={"strict": True})
torch.testing.assert_close(compiled(*args), pool(*args))

import jagfuse

assert jagfuse.explain(compiled, *args).kernels
assert importlib.metadata.distribution("jagfuse").entry_points["jagfuse"].load() is jagfuse.backend
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "jagfuse":
        assert module.__file__.startswith(sys.argv[1]), module.__file__
"""


def run(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **settings)
    assert result.returncode == 0, result.stdout + result.stderr


def pip(*arguments):
    run(sys.executable, "-P", "-m", "pip", *arguments, *OFFLINE)


def files_under(folder):
    """Relative paths, through symlinks, without bytecode."""
    walk = os.walk(folder, followlinks=True)
    paths = (Path(parent, name) for parent, _, names in walk for name in names)
    return {path.relative_to(folder) for path in paths if "__pycache__" not in path.parts}


@pytest.fixture
def repository(tmp_path):
    """The working tree's source, committed to a repository of its own."""
    folder = tmp_path / "repository"
    for name in ("jagfuse", *LAYERS):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--message", "Source")
    return folder


@pytest.mark.parametrize("route", ["wheel", "git URL"])
def test_an_install_is_whole_and_registers_the_backend(route, repository, tmp_path):
    site, script = tmp_path / "site", tmp_path / "use.py"
    if route == "wheel":
        # With no flag, `build` makes the wheel from the sdist, so this covers both.
        run(sys.executable, "-P", "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
        pip("install", "--target", site, *tmp_path.glob("jagfuse-*.whl"))
    else:
        pip("install", "--target", site, f"git+{repository.as_uri()}")

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["jagfuse"]
    assert files_under(site / "jagfuse") == files_under(repository / "jagfuse")
    assert (site / "jagfuse/kernels/include/row_kernel.h").is_file()
    script.write_text(WITH_NO_IMPORT)
    run(sys.executable, script, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})


def test_a_checkout_without_symlinks_does_not_build(repository, tmp_path):
    run("git", "clone", "--config", "core.symlinks=false", repository, tmp_path / "flat")
    with pytest.raises(AssertionError, match=r"jagfuse/passes must be symlinks.*core\.symlinks=true"):
        pip("wheel", "--wheel-dir", tmp_path, tmp_path / "flat")
    assert not list(tmp_path.glob("*.whl"))
