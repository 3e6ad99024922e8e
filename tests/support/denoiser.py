"""One model, written against either library's base classes."""

import dataclasses

import torch
from torch import nn

from headrace.compat import diffusers as ours


@dataclasses.dataclass
class Output(ours.BaseOutput):
    sample: torch.Tensor
    nothing: torch.Tensor | None = None
    features: list | None = None


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


def denoiser_class(library):
    class Denoiser(library.ModelMixin, library.ConfigMixin):
        _keep_in_fp32_modules = ["gain"]
        _no_split_modules = _repeated_blocks = ["Block"]

        @library.configuration_utils.register_to_config
        def __init__(self, width=64, depth=4, names=("a", "b")):
            super().__init__()
            self.gain, self.gains = nn.Linear(width, width), nn.Linear(self.config.width, width)
            self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
            self.register_buffer("shift", torch.randn(width))
            self.register_buffer("table", torch.arange(width) / width, persistent=False)

        def forward(self, x, return_dict=True):
            features = [self.gains(self.gain(x.float()).to(x.dtype)) + self.shift + self.table]
            for block in self.blocks:
                features.append(block(features[-1]))
            return Output(features[-1], features=features) if return_dict else (features[-1], features)

    return Denoiser


Denoiser = denoiser_class(ours)
