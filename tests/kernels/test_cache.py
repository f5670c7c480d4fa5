"""Whatever has happened to the cache, the result is right."""

import errno
import os
import shutil
import signal
import stat
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import torch
from inspection.programs import SCRIPT, Pooler, Tables, batch, finish, jag, pool, start_python
from support import assert_same, observe

import jagfuse
from jagfuse.ir.diagnostics import warn_once
from jagfuse.kernels import cache, cpp, launches

pytestmark = pytest.mark.slow

SOURCE = 'extern "C" int answer() { return 42; }'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAGFUSE_CACHE_DIR", str(tmp_path / "cache"))
    warn_once.cache_clear()
    launches.launcher_for.cache_clear()
    return tmp_path / "cache"


def compiler_that(tmp_path, action):
    """A compiler that first runs the shell code `action`, with its output file in `$out`."""
    real = " ".join(cpp.compiler())
    (script := tmp_path / "c++").write_text(
        f'#!/bin/sh\nfor out; do :; done\ncase "$out" in *-part) {action};; esac\nexec {real} "$@"\n'
    )
    script.chmod(0o700)
    return str(script)


def assert_runs_a_kernel():
    compiled, arguments = jag(pool), batch()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jagfuse: the compiled")
        assert_same(compiled(*arguments), pool(*arguments))
    assert jagfuse.explain(compiled, *arguments).kernels


def test_processes_compile_the_same_kernel_at_once(folder, tmp_path):
    # Each compiler waits for the other to start, so that the two builds overlap.
    meet = f'touch {tmp_path}/$PPID.here; until [ "$(ls {tmp_path}/*.here | wc -l)" = 2 ]; do sleep 0.1; done'
    compiler = compiler_that(tmp_path, meet)
    for process in [start_python("-c", SCRIPT, cwd=tmp_path, CXX=compiler) for _ in range(2)]:
        assert "kernels: cpp" in finish(process)[0]
    assert [path.suffix for path in folder.iterdir()] == [".so"]


def test_a_process_killed_while_it_compiles(folder, tmp_path, monkeypatch):
    compiler = compiler_that(tmp_path, 'echo half > "$out"; kill -KILL $PPID; exit 1')
    script = f"from jagfuse.kernels import cpp; cpp.load({SOURCE!r})"
    finish(start_python("-c", script, cwd=tmp_path, CXX=compiler), status=-signal.SIGKILL)
    (scratch,) = folder.iterdir()
    os.utime(scratch, (time.time() - 7200,) * 2)
    monkeypatch.setenv("CXX", compiler_that(tmp_path, ":"))
    assert cpp.load(SOURCE).answer() == 42
    assert [path.suffix for path in folder.iterdir()] == [".so"]


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_truncated_entry_is_built_again(kept, folder, tmp_path, monkeypatch):
    cpp.load(SOURCE)
    # The damage is done to a copy, since this process has the first library mapped.
    (entry,) = shutil.copytree(folder, tmp_path / "copy").iterdir()
    size = entry.stat().st_size
    os.truncate(entry, int(size * kept))
    monkeypatch.setenv("JAGFUSE_CACHE_DIR", str(entry.parent))
    assert cpp.load(SOURCE).answer() == 42
    assert entry.stat().st_size == size


def test_an_entry_from_another_cpu_is_not_used(folder, monkeypatch):
    with monkeypatch.context() as other:
        other.setattr(cpp, "_processor", lambda: "another instruction set")
        foreign = cpp.load(SOURCE)
    own = cpp.load(SOURCE)
    assert own._name != foreign._name
    assert own.answer() == 42


def refuse_writes(monkeypatch, name, folder):
    """Permissions do not bind root, so the refusal is made here."""
    make = getattr(tempfile, name)

    def refusing(*args, dir=None, **kwargs):
        if str(dir) == str(folder):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return make(*args, dir=dir, **kwargs)

    monkeypatch.setattr(tempfile, name, refusing)


def test_a_read_only_folder(folder, monkeypatch):
    refuse_writes(monkeypatch, "mkstemp", folder)
    with pytest.warns(RuntimeWarning, match="Read-only"):
        assert_runs_a_kernel()
    assert not list(folder.iterdir())


def test_a_full_folder(folder, tmp_path, monkeypatch):
    full = f'case "$out" in {folder}/*) echo "ld: {os.strerror(errno.ENOSPC)}" >&2; exit 1;; esac'
    monkeypatch.setenv("CXX", compiler_that(tmp_path, full))
    with pytest.warns(RuntimeWarning, match="No space"):
        assert_runs_a_kernel()
    assert not list(folder.iterdir())


def test_inductor_is_moved_out_of_a_read_only_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    refuse_writes(monkeypatch, "TemporaryFile", tmp_path / "inductor")
    with pytest.warns(RuntimeWarning, match="Read-only"):
        assert_runs_a_kernel()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] != str(tmp_path / "inductor")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_with_no_compiler_it_warns_once_and_batches(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(RuntimeWarning, match=r"no C\+\+ compiler") as caught:
        for model, arguments in [(Pooler(), batch()), (Tables(), (torch.randint(10, (5, 2)),))]:
            compiled, weights = jag(model), list(model.parameters())
            assert_same(observe(compiled, arguments, weights=weights), observe(model, arguments, weights=weights))
            report = jagfuse.explain(compiled, *arguments)
            assert report.rewrites
            assert not report.kernels
    assert sum("jagfuse" in str(each.message) for each in caught) == 1


def test_the_folder_is_private(folder):
    assert stat.S_IMODE(cache.folder().stat().st_mode) == 0o700
    folder.chmod(0o777)
    assert stat.S_IMODE(cache.folder().stat().st_mode) == 0o700


def test_another_users_folder_is_not_used(folder, monkeypatch):
    folder.mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.warns(RuntimeWarning, match="another user"):
        assert cpp.load(SOURCE).answer() == 42
    assert not list(folder.iterdir())


def test_past_its_limit_the_cache_drops_what_was_least_recently_used(folder, monkeypatch):
    monkeypatch.setenv("JAGFUSE_CACHE_MIB", "1")
    sources = [f'extern "C" {{ char filler[400000] = {{{number}}}; }}' for number in (1, 2, 3)]
    first, second = (Path(cpp.load(source)._name) for source in sources[:2])
    (foreign := folder / "notes.py").write_bytes(bytes(2 << 20))
    for age, path in enumerate((second, first, foreign), 1):
        os.utime(path, (time.time() - 100 * age,) * 2)
    cpp.load(sources[0])
    third = Path(cpp.load(sources[2])._name)
    assert set(folder.iterdir()) == {first, third, foreign}


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("JAGFUSE_CACHE_MIB", "1G")
    with pytest.raises(ValueError, match="JAGFUSE_CACHE_MIB"):
        cpp.load(SOURCE)


def test_the_key_of_a_graph_covers_every_source_file(tmp_path):
    package = shutil.copytree(Path(jagfuse.__file__).parent, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc"))
    sources = [path for path in package.rglob("*") if path.is_file() and path.name != "py.typed"]
    assert max(len(path.relative_to(package).parts) for path in sources) >= 4
    keys = {cache.source_digest.__wrapped__(package)}
    assert keys == {cache.source_digest()}
    for path in {(each.parent, each.suffix): each for each in sources}.values():
        path.write_bytes(path.read_bytes() + b"\n")
        key = cache.source_digest.__wrapped__(package)
        assert key not in keys, path
        keys.add(key)
