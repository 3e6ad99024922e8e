from headrace.compat.diffusers.utils import constants, logging
from headrace.compat.diffusers.utils.constants import (
    CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFETENSORS_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)
from headrace.compat.diffusers.utils.outputs import BaseOutput

__all__ = [
    "CONFIG_NAME",
    "SAFETENSORS_WEIGHTS_NAME",
    "SAFE_WEIGHTS_INDEX_NAME",
    "WEIGHTS_INDEX_NAME",
    "WEIGHTS_NAME",
    "BaseOutput",
    "_add_variant",
    "constants",
    "logging",
]


def _add_variant(weights_name: str, variant: str | None = None) -> str:
    stem, _, extension = weights_name.rpartition(".")
    return weights_name if variant is None else ".".join(filter(None, (stem, variant, extension)))
