"""What test suites for diffusers models import."""

import io
import logging
import unittest
from typing import Any, Self

import torch

_accelerator = torch.accelerator.current_accelerator(check_available=True)
torch_device = "cpu" if _accelerator is None else _accelerator.type


def require_accelerator(test: Any) -> Any:
    return unittest.skipIf(_accelerator is None, "needs an accelerator")(test)


def require_torch_multi_accelerator(test: Any) -> Any:
    return unittest.skipIf(_accelerator is None or torch.accelerator.device_count() < 2, "needs two accelerators")(test)


class CaptureLogger:
    """After the block, `out` is what the logger was given."""

    def __init__(self, logger: logging.Logger) -> None:
        self.out = ""
        self._logger, self._handler = logger, logging.StreamHandler(io.StringIO())

    def __enter__(self) -> Self:
        self._logger.addHandler(self._handler)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self._handler)
        self.out = self._handler.stream.getvalue()
