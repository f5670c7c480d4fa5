import sys

import pytest
from inspection.programs import finish, start_python

from jagfuse._cli import main

pytestmark = pytest.mark.slow

SCRIPT = """\
import sys
import torch
from inspection.programs import batch, pool
from sibling import STATUS

assert __name__ == "__main__"
print("got", sys.argv[1:])
torch.compile(pool, backend="jagfuse")(*batch())
sys.exit(STATUS)
"""


def test_explain_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text(SCRIPT)
    (tmp_path / "job/sibling.py").write_text("STATUS = 3")
    arguments = ("-m", "jagfuse", "explain", "--save", "out", "job/train.py", "--save", "a b")
    output, _ = finish(start_python(*arguments, cwd=tmp_path, TORCH_TRACE=tmp_path / "trace"), status=3)
    assert "got ['--save', 'a b']" in output
    assert "1 rewritten, 0 left as written, 1 kernel" in output
    assert (tmp_path / "out/index.html").is_file()
    assert '"name": "jagfuse_findings"' in next((tmp_path / "trace").iterdir()).read_text()


def test_a_script_that_fails_or_compiles_nothing_still_gets_a_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (script := tmp_path / "broken.py").write_text("raise KeyError('mine')")
    assert main(["explain", str(script)]) == 1
    output, errors = capsys.readouterr()
    assert "KeyError: 'mine'" in errors
    assert "nothing was compiled by jagfuse" in output


def test_a_missing_script_is_a_usage_error(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", str(tmp_path / "absent.py")])
    assert "there is no script" in capsys.readouterr().err


def test_cuda_output_without_triton_is_refused_before_the_script_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    (script := tmp_path / "train.py").write_text("print('ran')")
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "--cuda", "sm_90", str(script)])
    output, errors = capsys.readouterr()
    assert "pip install triton" in errors
    assert not output


def test_doctor_finds_all_three_working(capsys):
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count(" works: ") == 3


@pytest.mark.filterwarnings("ignore:jagfuse")
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_doctor_says_how_to_mend_the_compiler(compiler, capsys, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "loop lifting  works" in output
    assert "C++           does not work" in output
    assert "install g++" in output
