"""The hooks on a module or a parameter, for code that replaces one. torch has no public way to list them."""

from torch import Tensor, nn


def has_hooks(module: nn.Module) -> bool:
    """Of any sort: forward, backward or state dict."""
    return any(value for name, value in vars(module).items() if name.startswith("_") and name.endswith("_hooks"))


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def copy_gradient_hooks(source: Tensor, heir: Tensor) -> None:
    if not heir.requires_grad:
        return
    for hook in (source._backward_hooks or {}).values():
        heir.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        heir.register_post_accumulate_grad_hook(hook)
