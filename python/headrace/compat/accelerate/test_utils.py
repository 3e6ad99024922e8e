"""What test suites for accelerate's big-model features import."""

import importlib.util
import os
import unittest

import torch

from headrace.compat.accelerate.utils.operations import accelerator_module

_accelerator = torch.accelerator.current_accelerator(check_available=True)
torch_device = "cpu" if _accelerator is None else _accelerator.type

require_non_cpu = unittest.skipIf(_accelerator is None, "needs an accelerator")
require_multi_device = unittest.skipIf(_accelerator is None or accelerator_module().device_count() < 2, "needs two")
require_non_hpu = unittest.skipIf(torch_device == "hpu", "does not run on an HPU")
require_huggingface_suite = unittest.skipUnless(importlib.util.find_spec("transformers"), "needs transformers")
slow = unittest.skipUnless(os.environ.get("RUN_SLOW", "").lower() in ("1", "yes", "true"), "slow: set RUN_SLOW=1")
