"""What the accelerator's suites share: their models, and timing that waits for the device."""

import os
import statistics
import sys
import time

from benchmarks.harness import DATA, ROOT

# With HEADRACE_TEST_DEVICE=toy the suites run on the tests' stand-in with tiny models, to show only that they work.
IS_REHEARSAL = os.environ.get("HEADRACE_TEST_DEVICE") == "toy"


def accelerator():
    """None, after saying so, if there is none."""
    import torch

    if IS_REHEARSAL:
        sys.path.append(str(ROOT / "tests"))
        import support.devices  # noqa: F401

        print("REHEARSAL on a stand-in device: these figures mean nothing.")
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        print("SKIPPED: this machine has no accelerator.")
    return device


def saved(name, build, device):
    """The folder of a model with random bf16 weights. They are drawn on the device, which takes a moment."""
    import torch

    folder = DATA / "accelerator" / (f"tiny-{name}" if IS_REHEARSAL else name)
    if not folder.exists():
        torch.manual_seed(0)
        with torch.device("cpu" if IS_REHEARSAL else device):
            build().to(torch.bfloat16).save_pretrained(folder.with_name("partial"))
        folder.with_name("partial").rename(folder)
    return folder


def in_turns(actions, rounds, repeats):
    """Each action's median seconds. They take turns, so that a busy host slows all alike, after four untimed calls."""
    import torch

    seconds = {name: [] for name in actions}
    for turn in range(2 if IS_REHEARSAL else 1 + rounds):
        for name, action in actions.items():
            for _ in range(1 if IS_REHEARSAL else repeats if turn else 4):
                torch.accelerator.current_stream().synchronize()
                start = time.perf_counter()
                action()
                # Only the stream that computes: a program that reads its result does not wait for the copies ahead.
                torch.accelerator.current_stream().synchronize()
                seconds[name] += [time.perf_counter() - start] if turn else []
    return {name: statistics.median(each) for name, each in seconds.items()}


def bus_bandwidth(device):
    """Bytes a second of one large copy from pinned memory."""
    import torch

    host = torch.ones(1 << (20 if IS_REHEARSAL else 30), dtype=torch.uint8).pin_memory()
    there = torch.empty_like(host, device=device)
    return host.nbytes / in_turns({"copy": lambda: there.copy_(host, non_blocking=True)}, 1, 5)["copy"]


def check_agreement(what, values, reference, tolerance):
    error = float((values.float() - reference.float()).norm() / reference.float().norm())
    if not error < tolerance:
        raise RuntimeError(f"The timed results of {what} are off by {error:.2g}.")
