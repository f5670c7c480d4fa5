"""Refuses to build from a checkout that lost its symlinks, which would give a hollow wheel."""

from pathlib import Path

from setuptools import setup

LINKED = ("capture", "ir", "kernels", "lowering", "passes")

package = Path(__file__).parent / "jagfuse"
if missing := [f"jagfuse/{name}" for name in LINKED if not (package / name / "__init__.py").is_file()]:
    raise SystemExit(
        f"{', '.join(missing)} must be symlinks to the top-level folders of the same names, but this checkout "
        "does not have them. Clone again with `git clone -c core.symlinks=true`."
    )

setup()
