"""diffusers' model base classes, on headrace's checkpoint layer."""

from headrace.compat.diffusers.configuration_utils import ConfigMixin, register_to_config
from headrace.compat.diffusers.models.modeling_utils import ModelMixin
from headrace.compat.diffusers.utils import BaseOutput, logging

__all__ = ["BaseOutput", "ConfigMixin", "ModelMixin", "logging", "register_to_config"]
