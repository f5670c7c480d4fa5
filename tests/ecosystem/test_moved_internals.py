import pytest
from inspection.programs import finish, start_python

pytestmark = pytest.mark.slow

SCRIPT = """
import warnings
import torch
from torch._dynamo import eval_frame, symbolic_convert

# Only jagfuse may miss the name: this torch's own code still needs it.
owner, name = {owner}, {name!r}
kept = vars(owner)[name]
delattr(owner, name)
import jagfuse
jagfuse.backend
setattr(owner, name, kept)
from inspection.programs import batch, pool

def double(rows):
    return torch.stack([row * 2 for row in rows])

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for function, arguments in [(double, (torch.randn(4, 3),)), (pool, batch())]:
        compiled = torch.compile(function, backend="jagfuse")
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
    print("passes:", *(each.pass_name for each in jagfuse.explain(double, torch.randn(4, 3)).rewrites))
print(*(each.message for each in caught if "jagfuse" in str(each.message)), sep="\\n")
"""


@pytest.mark.parametrize(
    ("owner", "name"), [("symbolic_convert.InstructionTranslatorBase", "step"), ("eval_frame", "skip_code")]
)
def test_with_a_private_name_missing_it_warns_once_and_rerolls(owner, name, tmp_path):
    output, _ = finish(start_python("-c", SCRIPT.format(owner=owner, name=name), cwd=tmp_path))
    assert output.count("loops cannot be lifted") == 1
    assert name in output
    assert "passes: reroll" in output


UNTOUCHED = """
import torch
from torch._dynamo import convert_frame

stock = convert_frame._compile
import jagfuse, jagfuse.distributed, jagfuse.inference, jagfuse.training

jagfuse.ops.segment_sum(torch.ones(3), torch.tensor([1, 2]))
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(3))
assert convert_frame._compile is stock
torch.compile(lambda x: x + 1, backend="jagfuse")
assert convert_frame._compile.__wrapped__ is stock
print("wrapped once")
"""


def test_dynamo_is_untouched_until_the_backend_is_asked_for(tmp_path):
    assert "wrapped once" in finish(start_python("-c", UNTOUCHED, cwd=tmp_path))[0]
