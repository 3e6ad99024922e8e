"""diffusers' models from GGUF files, against plain ones that hold the same values."""

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers

import headrace
from support import gguf_files
from support.models import assert_agrees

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


def flux_files(folder, config, prefix=""):
    with headrace.init_empty_weights():
        reference = diffusers.FluxTransformer2DModel(**config).eval()
    tensors = original_flux(reference.inner_dim, config["num_single_layers"])
    values = {name: torch.from_numpy(each.values()) for name, each in tensors.items()}
    reference.load_state_dict(convert_flux_transformer_checkpoint_to_diffusers(values), assign=True)
    return gguf_files.write(
        folder / "flux.gguf", "flux", tensors={prefix + k: v for k, v in tensors.items()}
    ), reference


@torch.no_grad()
def flux_step(model):
    torch.manual_seed(0)
    image, text, pooled = torch.randn(1, 8, 64), torch.randn(1, 5, 64), torch.randn(1, 32)
    return model(image, text, pooled, torch.tensor([0.3]), torch.rand(8, 3), torch.rand(5, 3)).sample


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_flux_under_its_original_names_stays_in_its_file(prefix, tmp_path):
    path, reference = flux_files(tmp_path, SMALL, prefix)
    reference.save_config(tmp_path)
    with headrace.init_empty_weights():
        empty = diffusers.FluxTransformer2DModel(**SMALL)
    loaded = headrace.load(path, budget="4MB", exact=True)
    for model in (loaded, headrace.stream(empty, path, budget="4MB", exact=True)):
        assert type(model) is diffusers.FluxTransformer2DModel
        assert_agrees(flux_step(model), flux_step(reference))
        assert headrace.stats(model).bytes_written == 0
    assert 1e-4 < (flux_step(headrace.load(path)) - flux_step(reference)).abs().max() < 0.2


@pytest.mark.exhaustive
def test_flux_at_its_full_width(tmp_path):
    path, reference = flux_files(tmp_path, FLUX | {"num_single_layers": 1})
    reference.save_config(tmp_path)
    model = headrace.load(path, budget="32MB", exact=True)
    assert_agrees(flux_step(model), flux_step(reference))
    assert headrace.stats(model).bytes_written == 0


def test_without_a_configuration_that_of_the_published_model_is_fetched(tmp_path, monkeypatch):
    path, reference = flux_files(tmp_path, SMALL)
    asked = []

    def load_config(repository, subfolder, **options):
        asked.append((repository, subfolder))
        if len(asked) == 1:
            raise OSError("it is gated")
        return dict(reference.config) | {"_class_name": "FluxTransformer2DModel"}

    monkeypatch.setattr(diffusers.UNet2DModel, "load_config", load_config)
    with pytest.raises(headrace.CheckpointError, match=r"it is gated.*put the config\.json beside the file"):
        headrace.load(path)
    assert_agrees(flux_step(headrace.load(path, exact=True)), flux_step(reference))
    assert asked == [("black-forest-labs/FLUX.1-schnell", "transformer")] * 2


def test_tensors_that_comfyui_reshaped(tmp_path):
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (32,)}
    reference = diffusers.UNet2DModel(layers_per_block=1, norm_num_groups=8, **blocks).eval()
    tensors, shapes = {}, {}
    for name, values in reference.state_dict().items():
        if values.dim() > 1 and values.numel() % 256 == 0:
            shapes[f"comfy.gguf.orig_shape.{name}"] = list(values.shape)
            tensors[name] = gguf_files.encode(values.view(-1, 256).numpy(), "Q4_K" if len(shapes) % 3 else "Q8_0")
            values.copy_(torch.from_numpy(tensors[name].values()).view(values.shape))
        else:
            tensors[name] = values.numpy()
    path = gguf_files.write(tmp_path / "unet.gguf", "sd1", shapes, tensors)
    reference.save_config(tmp_path)
    x = torch.randn(1, 3, 8, 8)
    with torch.no_grad():
        assert_agrees(headrace.load(path, budget="400KB", exact=True)(x, 3).sample, reference(x, 3).sample)
    loaded = headrace.load_state_dict(path)
    assert all(torch.equal(loaded[name], values) for name, values in reference.state_dict().items())
