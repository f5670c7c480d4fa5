"""What a module holds, for code that replaces one."""

from typing import Any

from torch import Tensor, nn

from jagfuse.ir.compat.autograd import accumulation_hooks, gradient_hooks


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has a hook of any sort: forward, backward or state dict."""
    return any(value for name, value in vars(module).items() if name.startswith("_") and name.endswith("_hooks"))


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(gradient_hooks(tensor) or accumulation_hooks(tensor))


def copy_gradient_hooks(source: Tensor, heir: Tensor) -> None:
    if not heir.requires_grad:
        return
    for hook in gradient_hooks(source):
        heir.register_hook(hook)
    for hook in accumulation_hooks(source):
        heir.register_post_accumulate_grad_hook(hook)


def registries(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts of its plain attributes, parameters, buffers and submodules."""
    return [vars(module), module._parameters, module._buffers, module._modules]


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of the buffers that its state dict leaves out. This is the module's own set."""
    return module._non_persistent_buffers_set


def uncompiled(module: Any) -> Any:
    """What `torch.compile` wrapped to make `module`, if it did."""
    return getattr(module, "_orig_mod", module)


def is_compiled(function: Any) -> bool:
    marks = ("_torchdynamo_orig_callable", "_orig_mod", "_compiled_call_impl")
    return any(getattr(function, mark, None) is not None for mark in marks)


def sharing_state(module: nn.Module) -> nn.Module:
    """A bare module. To give it another parameter, buffer or submodule is to give that to `module`."""
    twin, names = nn.Module(), ("training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
    vars(twin).update({name: vars(module)[name] for name in names})
    return twin
