"""DeepSpeed's ZeRO training, on headrace's engine."""

import argparse

from headrace._version import DEEPSPEED_VERSION
from headrace.compat.deepspeed import accelerator, checkpoint, comm, ops, runtime, utils, zero
from headrace.compat.deepspeed.accelerator import get_accelerator
from headrace.compat.deepspeed.comm import init_distributed
from headrace.compat.deepspeed.utils import OnDevice, log_dist, logger
from headrace.training.entry import initialize
from headrace.training.trainer import Engine as DeepSpeedEngine

__all__ = [
    "DeepSpeedEngine",
    "OnDevice",
    "accelerator",
    "add_config_arguments",
    "checkpoint",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "log_dist",
    "logger",
    "ops",
    "runtime",
    "utils",
    "zero",
]

__version__ = DEEPSPEED_VERSION


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true", help="Accepted, and has no effect")
    parser.add_argument("--deepspeed_config", help="The training configuration, as a JSON file")
    parser.add_argument("--deepscale", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--deepscale_config", help=argparse.SUPPRESS)
    return parser
