"""The stand-in accelerator takes over its process, so the cases are in on_stand_in.py and on_device_hazards.py."""

import os

from support.models import run_tests


def test_the_stand_in_notices_faults():
    assert " passed" in run_tests("on_stand_in.py")


def test_what_goes_wrong_only_on_a_gpu():
    assert "skipped" not in run_tests("on_device_hazards.py", env=os.environ | {"HEADRACE_TEST_DEVICE": "toy"})
