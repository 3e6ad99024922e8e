"""A small FLUX under the names of its original code."""

import torch

from support import gguf_files

FLUX = {"in_channels": 64, "joint_attention_dim": 64, "pooled_projection_dim": 32, "num_layers": 1}
# diffusers' converter cuts single blocks at the full model's width, so the small model has none.
SMALL = FLUX | {"num_single_layers": 0, "num_attention_heads": 2}


def original_flux(width, single_blocks):
    """The layers of Black Forest Labs' code, as [outputs, inputs], and its norms' sizes."""
    layers = {"img_in": (width, 64), "txt_in": (width, 64), "final_layer.linear": (64, width)}
    layers["final_layer.adaLN_modulation.1"] = (2 * width, width)
    for name, inputs in (("time_in", 256), ("vector_in", 32)):
        layers |= {f"{name}.in_layer": (width, inputs), f"{name}.out_layer": (width, width)}
    norms = ["single_blocks.0.norm"] if single_blocks else []
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        layers |= {f"{stream}_mod.lin": (6 * width, width), f"{stream}_attn.qkv": (3 * width, width)}
        layers |= {f"{stream}_attn.proj": (width, width), f"{stream}_mlp.0": (4 * width, width)}
        layers[f"{stream}_mlp.2"] = (width, 4 * width)
        norms.append(f"{stream}_attn.norm")
    if single_blocks:
        layers |= {"single_blocks.0.linear1": (7 * width, width), "single_blocks.0.linear2": (width, 5 * width)}
        layers["single_blocks.0.modulation.lin"] = (3 * width, width)
    # The converter takes the highest number that it finds for the last single block's, and needs one.
    tensors = {} if single_blocks else {"single_blocks.-1.unused": gguf_files.encode(torch.zeros(1).numpy(), "F32")}
    for seed, (name, shape) in enumerate(layers.items()):
        type = "IQ4_NL" if shape[1] % 256 else "Q4_K"
        tensors[f"{name}.weight"] = gguf_files.random_blocks(shape, type, shape[1] ** -0.5, seed)
        tensors[f"{name}.bias"] = gguf_files.encode(torch.randn(shape[0]).numpy() / 5, "BF16" if seed % 2 else "F32")
    scales = [f"{norm}.{kind}_norm.scale" for norm in norms for kind in ("query", "key")]
    return tensors | {name: gguf_files.encode(torch.rand(128).numpy() + 0.5, "F16") for name in scales}


@torch.no_grad()
def flux_step(model):
    torch.manual_seed(0)
    image, text, pooled = torch.randn(1, 8, 64), torch.randn(1, 5, 64), torch.randn(1, 32)
    return model(image, text, pooled, torch.tensor([0.3]), torch.rand(8, 3), torch.rand(5, 3)).sample
