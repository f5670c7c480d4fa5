"""Chooses what runs on a device."""

import importlib.util
from typing import Literal

import torch

from jagfuse.ir.diagnostics import warn_once
from jagfuse.ir.options import Target
from jagfuse.kernels import cpp, triton_loader


def resolve(target: Target, device: torch.device) -> Literal["cpp", "triton", "aten"]:
    if target == "triton":
        if importlib.util.find_spec("triton") is None:
            raise ValueError('target="triton" needs Triton: pip install triton')
        if device.type != "cuda" and not triton_loader.interpreting():
            raise ValueError(f'target="triton" needs CUDA tensors or TRITON_INTERPRET=1, but found a {device} tensor')
        return "triton"
    if target == "cpp" and device.type != "cpu":
        raise ValueError(f'target="cpp" needs CPU tensors, but found a {device} tensor')
    if target != "aten" and device.type == "cpu":
        return "cpp" if cpp.available() else "aten"
    if target != "aten" and device.type == "cuda":
        if importlib.util.find_spec("triton") is not None:
            return "triton"
        warn_once("Triton is not installed, so plain PyTorch ops stand in for fused kernels")
    return "aten"
