"""Where DeepSpeed defines the names of `deepspeed.zero`."""

from headrace.compat.deepspeed.runtime.zero import partition_parameters
from headrace.compat.deepspeed.zero import GatheredParameters, Init, ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "partition_parameters"]
