"""`accelerate launch` for programs that build its arguments themselves. The native launcher does the work."""

import argparse
from typing import Any, NoReturn

from headrace.compat._launcher import become_launcher

_NUMBERS = ("num_processes", "num_machines", "machine_rank", "main_process_port", "zero_stage")
_TEXTS = ("main_process_ip", "gpu_ids", "mixed_precision", "config_file", "dynamo_backend", "deepspeed_config_file")
_FLAGS = ("cpu", "multi_gpu", "use_deepspeed", "no_python", "module")


def launch_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    options: dict[str, Any] = {"description": "Run a training script once for each rank.", "allow_abbrev": False}
    parser: argparse.ArgumentParser = (
        subparsers.add_parser("launch", **options) if subparsers else argparse.ArgumentParser(**options)
    )
    for name in (*_NUMBERS, *_TEXTS, *_FLAGS):
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *(["-m"] if name == "module" else [])])
        kind: dict[str, Any] = (
            {"action": "store_true"} if name in _FLAGS else {"type": int if name in _NUMBERS else str}
        )
        parser.add_argument(*spellings, **kind)
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    parser.set_defaults(func=launch_command)
    return parser


def launch_command(args: argparse.Namespace) -> NoReturn:
    """Replaces this process with the launcher."""
    words = [f"--{name}" for name in _FLAGS if getattr(args, name)]
    words += [f"--{name}={getattr(args, name)}" for name in (*_NUMBERS, *_TEXTS) if getattr(args, name) is not None]
    become_launcher([*words, args.training_script, *args.training_script_args])


if __name__ == "__main__":
    launch_command(launch_command_parser().parse_args())
