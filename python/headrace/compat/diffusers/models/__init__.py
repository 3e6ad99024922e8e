from headrace.compat.diffusers.models.modeling_utils import ModelMixin

__all__ = ["ModelMixin"]
