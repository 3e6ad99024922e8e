"""`headrace.compat.diffusers`, with diffusers itself as the reference."""

import copy
import json
import os
import pickle

import diffusers
import pytest
import torch
from torch.utils import _pytree

import headrace
from headrace.compat.diffusers.utils import SAFE_WEIGHTS_INDEX_NAME, _add_variant, constants, logging
from headrace.compat.diffusers.utils.testing_utils import CaptureLogger
from support.denoiser import Denoiser, Output, denoiser_class
from support.models import assert_agrees

Theirs = denoiser_class(diffusers)
X = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("size", ["10GB", "10KB"])
def test_each_library_opens_what_the_other_saves(size, variant, tmp_path):
    ours, theirs = Denoiser(32, depth=3), Theirs(32, depth=3)
    for name, model, opener in (("ours", ours, Theirs), ("theirs", theirs, Denoiser)):
        model.save_pretrained(tmp_path / name, max_shard_size=size, variant=variant)
        opened = opener.from_pretrained(tmp_path / name, variant=variant)
        assert not opened.training
        assert torch.equal(opened(X).sample, model(X).sample)
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "theirs"))
    assert (tmp_path / "ours" / _add_variant(SAFE_WEIGHTS_INDEX_NAME, variant)).exists() == (size == "10KB")
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "theirs")]
    assert configs[0] | {"_diffusers_version": 0} == configs[1] | {"_diffusers_version": 0}


def test_load_and_save_take_these_models_too(tmp_path):
    model = Denoiser(32)
    headrace.save(model, tmp_path)
    assert_agrees(headrace.load(tmp_path, model_class=Denoiser, budget="70KB")(X).sample, model(X).sample)


def test_missing_default_weights_list_the_variants(tmp_path):
    Denoiser().save_pretrained(tmp_path, variant="fp16")
    with pytest.raises(OSError, match=r"Error no file named diffusion_pytorch_model\.bin found in directory.*'fp16'"):
        Denoiser.from_pretrained(tmp_path)


@pytest.mark.parametrize("way", ["single", "sharded", "sequential", "streamed", "cast"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_modules_kept_in_fp32_are_exact_on_every_path(dtype, way, tmp_path, monkeypatch):
    model = Denoiser(32)
    model.gain.weight.data[0, :2] = torch.tensor([1e-12, 1.0000001])
    model.save_pretrained(tmp_path, max_shard_size="10GB" if way == "single" else "5KB")
    monkeypatch.setattr(constants, "HF_ENABLE_PARALLEL_LOADING", way != "sequential")
    if way == "streamed":
        narrow = headrace.load(tmp_path, model_class=Denoiser, dtype=dtype, storage_dtype=dtype, budget="70KB")
    else:
        narrow = (
            copy.deepcopy(model).to(dtype) if way == "cast" else Denoiser.from_pretrained(tmp_path, torch_dtype=dtype)
        )
    assert narrow.dtype == narrow.table.dtype == dtype
    for name, tensor in model.state_dict().items():
        expected = tensor if name.startswith("gain.") else tensor.to(dtype)
        torch.testing.assert_close(narrow.state_dict()[name].clone(), expected, rtol=0, atol=0)
    assert_agrees(narrow(X.to(dtype)).sample.float(), model(X).sample, 0.05)


def test_the_default_dtype_is_the_constructors(tmp_path, monkeypatch):
    Denoiser().half().save_pretrained(tmp_path)
    assert Denoiser.from_pretrained(tmp_path).dtype == torch.float32
    with pytest.raises(ValueError, match="low_cpu_mem_usage"):
        Denoiser.from_pretrained(tmp_path, low_cpu_mem_usage=False)
    monkeypatch.setattr(Denoiser, "_keep_in_fp32_modules", None)
    assert Denoiser.from_pretrained(tmp_path, low_cpu_mem_usage=False, dtype=torch.half).gain.weight.dtype == torch.half


def test_pickles_are_written_on_request_and_never_hidden(tmp_path):
    model = Denoiser(32)
    model.save_pretrained(tmp_path, safe_serialization=False)
    for opener in (Denoiser, Theirs):
        assert torch.equal(opener.from_pretrained(tmp_path)(X).sample, model(X).sample)
    with pytest.raises(OSError, match=r"no file named diffusion_pytorch_model\.safetensors"):
        Denoiser.from_pretrained(tmp_path, use_safetensors=True)
    model.save_pretrained(tmp_path)
    with pytest.raises(OSError, match="would be loaded in place of"):
        model.save_pretrained(tmp_path, safe_serialization=False)


def test_the_old_index_name_loads_with_a_warning_and_goes_on_saving(tmp_path):
    model = Denoiser(32)
    model.save_pretrained(tmp_path, variant="v", max_shard_size="10KB")
    (tmp_path / _add_variant(SAFE_WEIGHTS_INDEX_NAME, "v")).rename(
        tmp_path / "diffusion_pytorch_model.safetensors.v.index.json"
    )
    with pytest.warns(FutureWarning):
        assert torch.equal(Denoiser.from_pretrained(tmp_path, variant="v")(X).sample, model(X).sample)
    model.save_pretrained(tmp_path, variant="v")
    assert sorted(os.listdir(tmp_path)) == ["config.json", "diffusion_pytorch_model.v.safetensors"]


def test_configuration_attributes(recwarn):
    model = Denoiser(32)
    model.own = 5
    model.register_to_config(extra=6)
    assert dict(copy.deepcopy(model).config) == {"width": 32, "depth": 4, "names": ("a", "b"), "extra": 6}
    assert (model.own, model.config.extra, model.config["width"], len(model.blocks)) == (5, 6, 32, 4)
    assert not recwarn
    with pytest.warns(FutureWarning):
        assert model.extra == 6
    with pytest.raises(AttributeError, match=r"^'Denoiser' object has no attribute 'absent'$"):
        model.absent()
    with pytest.raises(TypeError, match="read-only"):
        model.config.width = 1


def test_a_hand_edited_configuration(tmp_path):
    Denoiser(32).save_pretrained(tmp_path)
    text = (tmp_path / "config.json").read_text().replace("{", '{"colour": "red",', 1)
    (tmp_path / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    with CaptureLogger(logging.get_logger("diffusers.configuration_utils")) as captured:
        model = Denoiser.from_pretrained(tmp_path, names=["c"])
    assert "colour" in captured.out
    assert (model.config.names, model.config._name_or_path) == (["c"], str(tmp_path))


def test_outputs_are_dataclass_dictionary_tuple_and_tree():
    model = Denoiser(32)
    output = model(X)
    assert list(output) == ["sample", "features"]
    assert output.sample is output["sample"] is output[0]
    assert output.nothing is None
    torch.testing.assert_close(output.to_tuple(), model(X, return_dict=False), rtol=0, atol=0)
    for twin in (Output(dict(output)), pickle.loads(pickle.dumps(output)), _pytree.tree_map(torch.clone, output)):
        assert type(twin) is Output
        torch.testing.assert_close(twin[:], output[:], rtol=0, atol=0)
    output.sample = 3
    assert output["sample"] == 3
