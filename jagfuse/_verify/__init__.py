"""The option `verify`: on a graph's first calls, the original code runs beside the compiled code, both on copies.

Every rewritten graph is compared with its captured form, whose loops run row by row. If they differ, the graph
after each pass is run in turn, to find the pass. Where a frame has no graph break and changes no Python object,
so that it is safe to run twice, the user's own code is compared as well, which also covers capture.
"""

from jagfuse._verify.verifier import Verifier

__all__ = ["Verifier"]
