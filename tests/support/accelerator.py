"""The accelerator of the tests that need one: the stand-in with HEADRACE_TEST_DEVICE=toy, and otherwise a real one."""

import os

import pytest
import torch

if os.environ.get("HEADRACE_TEST_DEVICE") == "toy":
    from support import devices as stand_in
else:
    stand_in = None

_KIND = torch.accelerator.current_accelerator(check_available=True)
DEVICE = torch.device(_KIND.type, 0) if _KIND else None
needs_accelerator = pytest.mark.skipif(DEVICE is None, reason="this machine has no accelerator")
