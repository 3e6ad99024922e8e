"""The stand-in accelerator takes over its process, so its own cases are in on_stand_in.py."""

from support.models import run_tests


def test_the_stand_in_notices_faults():
    assert " passed" in run_tests("on_stand_in.py")
