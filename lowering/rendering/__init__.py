"""Prints a loop nest. A renderer makes no choices."""

from jagfuse.lowering.loops import Nest
from jagfuse.lowering.rendering.cpp import CppRenderer
from jagfuse.lowering.rendering.text import Renderer
from jagfuse.lowering.rendering.triton import TritonRenderer

_RENDERERS = {"text": Renderer, "cpp": CppRenderer, "triton": TritonRenderer}


def render(nest: Nest, language: str = "text") -> str:
    return _RENDERERS[language](nest).render()
