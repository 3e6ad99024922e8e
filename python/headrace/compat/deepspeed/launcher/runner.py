"""What the `deepspeed` command of an installed DeepSpeed runs under `headrace exec`, and accelerate's imports."""

import sys
from typing import NoReturn

from headrace.compat._launcher import become_launcher

__all__ = ["DEEPSPEED_ENVIRONMENT_NAME", "main"]

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"


def main(args: list[str] | None = None) -> NoReturn:
    """Replaces this process with the native launcher."""
    words = sys.argv[1:] if args is None else args
    become_launcher(words if "--no_local_rank" in words else ["--pass-local-rank", *words])
