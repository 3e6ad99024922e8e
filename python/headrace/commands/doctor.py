"""`headrace doctor`."""

import contextlib
import importlib.metadata
import json
import platform
import sys
import warnings
from pathlib import Path
from typing import Any, TextIO

import torch

import headrace
from headrace._native import engine, path_argument
from headrace.commands.device_checks import CHECKS, streaming_rate
from headrace.commands.entry import Arguments, main
from headrace.commands.terminal import shown
from headrace.errors import ArgumentError, describe
from headrace.streaming.devices import default_device_bytes, has_host_memory


def _versions() -> dict[str, str]:
    versions = {"headrace": headrace.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("transformers", "diffusers", "peft"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _speeds(folder: Path) -> dict[str, Any]:
    """As `plan` measures them. A kernel's is of a large resident matrix, for one token."""
    machine, use = engine.MeasuredMachine(folder), engine.WeightUse.product
    formats = {"bfloat16": engine.StorageFormat(engine.DType.bfloat16), "Q4_K": engine.StorageFormat.named("Q4_K")}
    layouts = {
        name: engine.WeightLayout(name, (4096, 4096), x, use, engine.DType.float32) for name, x in formats.items()
    }
    speeds: dict[str, Any] = {"disk_bytes_per_second": None, "disk_problem": None}
    try:
        speeds["disk_bytes_per_second"] = machine.disk_bytes_per_second()
    except headrace.CheckpointError as error:
        speeds["disk_problem"] = str(error)
    return speeds | {
        "memory_bytes_per_second": machine.memory_bytes_per_second(),
        "kernel_bytes_per_second": {name: machine.product_bytes_per_second(x, 1) for name, x in layouts.items()},
        "seconds_per_weight": machine.seconds_per_weight(),
    }


def _examine_host(given: str | None) -> dict[str, Any]:
    folder = engine.download_folder() if given is None else path_argument(given).resolve()
    if not folder.is_dir():
        raise ArgumentError(f"'{folder}' is not a folder. Give the one that holds your models.")
    findings = {x.name: {"value": x.value, "remedy": x.remedy or None} for x in engine.examine_machine(folder)}
    return {"folder": str(folder), "findings": findings} | _speeds(folder)


def _host_lines(report: dict[str, Any]) -> list[str]:
    def rate(per_second: float) -> str:
        return f"{engine.format_size(int(per_second))}/s"

    rows = {name.replace("_", " ").replace(" io", " I/O"): each["value"] for name, each in report["findings"].items()}
    rows["disk"] = (
        f"not measured: {report['disk_problem']}" if report["disk_problem"] else rate(report["disk_bytes_per_second"])
    )
    rows["memory bandwidth"] = rate(report["memory_bytes_per_second"])
    rows |= {f"{name} products": f"{rate(x)} of weights" for name, x in report["kernel_bytes_per_second"].items()}
    rows["overhead"] = f"about {1e6 * report['seconds_per_weight']:.0f} microseconds for each weight"
    slow = [
        (name, each["remedy"]) for name, each in zip(rows, report["findings"].values(), strict=False) if each["remedy"]
    ]
    lines = [
        "",
        f"This machine, with models in {report['folder']}",
        *(f"  {name:<20}{x}" for name, x in rows.items()),
        "",
    ]
    return [
        *lines,
        "What slows a run:" if slow else "Nothing was found that slows a run.",
        *(f"  {name}: {x}" for name, x in slow),
    ]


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
    lines += _host_lines(report["host"])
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


def doctor(arguments: Arguments, output: TextIO) -> int:
    host = _examine_host(arguments.get("FOLDER"))
    kind = torch.accelerator.current_accelerator(check_available=True)
    devices = [] if kind is None else [torch.device(kind.type, n) for n in range(torch.accelerator.device_count())]
    accelerators = [_examine(device) for device in devices]
    report = {"versions": _versions(), "system": platform.platform(), "host": host, "accelerators": accelerators}
    print(json.dumps(report) if "json" in arguments else shown("\n".join(_lines(report))), file=output, flush=True)
    return 1 if any(fault is not None for each in accelerators for fault in each["faults"].values()) else 0


if __name__ == "__main__":
    sys.exit(main(doctor))
