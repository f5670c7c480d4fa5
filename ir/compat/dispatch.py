"""Fake tensors, dispatch modes, and switches for the layers that a call passes through."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    is_fake,
)
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._python_dispatch import _disable_current_modes as without_modes

below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_autocast = torch._C._DisableAutocast
without_python_dispatch = torch._C._DisableTorchDispatch
without_torch_function = torch._C.DisableTorchFunction
without_subclass_torch_function = torch._C.DisableTorchFunctionSubclass


def without_view_tracking() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView))


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Lets the body of an operator use autograd, which the dispatcher has turned off on its way there."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        yield


def current_fake_mode() -> Any:
    """The one that is on, or else that of the trace which is under way."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or detect_fake_mode()
