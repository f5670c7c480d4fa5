"""Serves the ranker that `train.py` packaged. It needs torch alone: no jagfuse, and no compiler.

python examples/serving/serve.py FOLDER
"""

import sys
from pathlib import Path

import torch
import torch._inductor


def main(folder: Path) -> None:
    model = torch._inductor.aoti_load_package(str(folder / "ranker.pt2"))
    for request, expected, clicked in torch.load(folder / "requests.pt"):
        torch.testing.assert_close(scores := model(*request), expected, rtol=1e-4, atol=1e-4)
        accuracy = ((scores > 0) == clicked).float().mean()
        print(f"a batch of {len(scores)}: the scores are those of eager, and {accuracy:.0%} are right")
    assert accuracy > 0.9

    clicks, *others = request
    try:
        model(clicks + 10**6, *others)
    except RuntimeError as error:
        print("a request with unknown items is refused:", error)
    else:
        raise AssertionError("a request with unknown items was served")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
