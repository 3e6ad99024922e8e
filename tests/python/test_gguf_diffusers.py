"""diffusers' models from GGUF files, against plain ones that hold the same values."""

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers

import headrace
from support import gguf_files
from support.flux import FLUX, SMALL, flux_step, original_flux
from support.models import assert_agrees


def flux_files(folder, config, prefix=""):
    with headrace.init_empty_weights():
        reference = diffusers.FluxTransformer2DModel(**config).eval()
    torch.manual_seed(0)
    tensors = original_flux(reference.inner_dim, config["num_single_layers"])
    values = {name: torch.from_numpy(each.values()) for name, each in tensors.items()}
    reference.load_state_dict(convert_flux_transformer_checkpoint_to_diffusers(values), assign=True)
    return gguf_files.write(
        folder / "flux.gguf", "flux", tensors={prefix + k: v for k, v in tensors.items()}
    ), reference


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_flux_under_its_original_names_stays_in_its_file(prefix, tmp_path):
    path, reference = flux_files(tmp_path, SMALL, prefix)
    reference.save_config(tmp_path)
    with headrace.init_empty_weights():
        empty = type("Subclass", (diffusers.FluxTransformer2DModel,), {})(**SMALL)
    loaded = headrace.load(path, budget="4MB", exact=True)
    assert type(loaded) is diffusers.FluxTransformer2DModel
    for model in (loaded, headrace.stream(empty, path, budget="4MB", exact=True)):
        assert_agrees(flux_step(model), flux_step(reference))
        assert headrace.stats(model).bytes_written == 0
    expected = flux_step(reference)
    assert 1e-5 < (flux_step(headrace.load(path)) - expected).norm() / expected.norm() < 0.02


@pytest.mark.exhaustive
def test_flux_at_its_full_width(tmp_path):
    path, reference = flux_files(tmp_path, FLUX | {"num_single_layers": 1})
    reference.save_config(tmp_path)
    model = headrace.load(path, budget="32MB", exact=True)
    assert_agrees(flux_step(model), flux_step(reference))
    assert headrace.stats(model).bytes_written < 20_000  # One bias, whose halves change places.


def test_diffusers_own_names_behind_comfyuis_prefix(tmp_path):
    _, reference = flux_files(tmp_path, SMALL)
    reference.save_config(tmp_path)
    tensors = {f"model.diffusion_model.{name}": x.numpy() for name, x in reference.state_dict().items()}
    model = headrace.load(gguf_files.write(tmp_path / "own.gguf", "flux", tensors=tensors))
    assert_agrees(flux_step(model), flux_step(reference))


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
