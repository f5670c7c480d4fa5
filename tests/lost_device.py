"""A pytest plugin for workers on a GPU. After a device assert, every later CUDA call of the process fails.

So the worker ends, which fails the test that was running, and pytest-xdist starts another for the rest.
"""

import os
import sys

import pytest
import torch


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        with item.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print(f"\nERROR {item.nodeid} lost the device: {error}", file=sys.stderr, flush=True)
            os._exit(1)
