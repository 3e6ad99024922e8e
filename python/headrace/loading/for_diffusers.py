"""Building diffusers' models, and any others with the same `from_config`."""

from typing import Any

import torch

from headrace._native import engine
from headrace.errors import CheckpointError
from headrace.streaming.empty import init_empty_weights


def build(config: dict[str, Any], model_class: Any, name: str) -> torch.nn.Module:
    if model_class is None:
        class_name = engine.printable(str(config["_class_name"]))
        try:
            import diffusers
        except ImportError:
            raise CheckpointError(
                f"{class_name} is a diffusers model. Run 'pip install diffusers', or pass its class as model_class."
            ) from None
        model_class = getattr(diffusers, class_name, None)
        if not (isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)):
            raise CheckpointError(
                f"diffusers {diffusers.__version__} has no model called '{class_name}'. Upgrade it, or pass the class "
                "as model_class."
            )
    with init_empty_weights():
        model = model_class.from_config(config)
    model.register_to_config(_name_or_path=name)
    return model  # type: ignore[no-any-return]
