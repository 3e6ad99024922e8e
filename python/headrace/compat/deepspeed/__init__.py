"""DeepSpeed's ZeRO training, on headrace's engine."""

import argparse

from headrace.compat.deepspeed import accelerator, comm, zero
from headrace.compat.deepspeed.accelerator import get_accelerator
from headrace.compat.deepspeed.comm import init_distributed
from headrace.training.entry import initialize
from headrace.training.trainer import Engine as DeepSpeedEngine

__all__ = [
    "DeepSpeedEngine",
    "accelerator",
    "add_config_arguments",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "zero",
]


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true", help="Accepted, and has no effect")
    parser.add_argument("--deepspeed_config", help="The training configuration, as a JSON file")
    return parser
