"""The Python half of `headrace doctor`."""

import contextlib
import importlib.metadata
import json
import platform
import signal
import sys
import warnings
from typing import Any

import torch

import headrace
from headrace._device_checks import CHECKS, streaming_rate
from headrace._native import engine
from headrace._terminal import shown
from headrace.errors import describe
from headrace.streaming.devices import default_device_bytes, has_host_memory


def _versions() -> dict[str, str]:
    versions = {"headrace": headrace.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("transformers", "diffusers", "peft"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _examine(device: torch.device) -> dict[str, Any]:
    """Each check's entry is None if it passed, and otherwise says what went wrong."""
    report: dict[str, Any] = {"device": str(device), "name": None, "faults": {}, "streamed_bytes_per_second": None}
    with contextlib.suppress(AttributeError):  # Not every back end says.
        report["name"] = torch.get_device_module(device.type).get_device_name(device)
    report |= {"has_host_memory": has_host_memory(device), "default_budget_bytes": default_device_bytes(device)}
    with warnings.catch_warnings(record=True) as caught:
        for name, check in CHECKS.items():
            torch.manual_seed(0)
            try:
                check(device)
                report["faults"][name] = None
            except Exception as error:
                report["faults"][name] = str(error) if isinstance(error, headrace.HeadraceError) else describe(error)
        if not any(report["faults"].values()):
            with contextlib.suppress(headrace.BudgetError):  # Other programs have filled the device.
                report["streamed_bytes_per_second"] = streaming_rate(device)
    return report | {"warnings": list(dict.fromkeys(str(each.message) for each in caught))}


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [", ".join(f"{name} {version}" for name, version in report["versions"].items()), report["system"]]
    for each in report["accelerators"]:
        lines += ["", f"{each['device']}: {each['name'] or 'no name'}"]
        sharing = ", of memory that it shares with the host" if each["has_host_memory"] else ""
        rows = {"default budget": engine.format_size(each["default_budget_bytes"]) + sharing}
        if rate := each["streamed_bytes_per_second"]:
            rows["weights arrive at"] = f"{rate / 1e9:.1f} GB/s"
        rows |= {name: "ok" if fault is None else f"FAILED: {fault}" for name, fault in each["faults"].items()}
        lines += [f"  {name:<20}{text}" for name, text in rows.items()]
        lines += [f"  warning: {text}" for text in each["warnings"]]
    return lines if report["accelerators"] else [*lines, "", "PyTorch finds no accelerator, so models run on the CPU."]


def main(words: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    kind = torch.accelerator.current_accelerator(check_available=True)
    devices = [] if kind is None else [torch.device(kind.type, n) for n in range(torch.accelerator.device_count())]
    accelerators = [_examine(device) for device in devices]
    report = {"versions": _versions(), "system": platform.platform(), "accelerators": accelerators}
    print(json.dumps(report) if "json" in words else shown("\n".join(_lines(report))))
    return 1 if any(fault is not None for each in accelerators for fault in each["faults"].values()) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
