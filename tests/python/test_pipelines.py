"""Whole diffusers pipelines and single files, against diffusers' own loaders."""

import copy
import json
import shutil

import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers

import headrace
from headrace.streaming.handle import Handle
from support.models import assert_agrees
from support.pipelines import image_of, save_as_one_file, stable_diffusion

BUDGET = 600_000
MODELS = ("text_encoder", "unet", "vae")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("pipeline")
    stable_diffusion().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def one_file(tmp_path_factory):
    return save_as_one_file(stable_diffusion(), tmp_path_factory.mktemp("file") / "model.safetensors")


@pytest.fixture(scope="module")
def expected():
    return image_of(stable_diffusion())


def assert_streamed(pipeline, budget=BUDGET):
    assert all(isinstance(each, Handle) for name in MODELS for each in getattr(pipeline, name).parameters())
    stats = headrace.stats(pipeline)
    assert stats.peak_bytes <= stats.budget_bytes == budget


def test_a_folder_gives_the_real_pipeline_on_one_budget(folder, expected):
    own = vars(diffusers.ModelMixin)["from_pretrained"], vars(transformers.PreTrainedModel)["from_pretrained"]
    pipeline = headrace.load(folder, budget=BUDGET)
    assert type(pipeline) is diffusers.StableDiffusionPipeline
    assert pipeline.name_or_path == str(folder)
    assert_agrees(image_of(pipeline), expected)
    assert_streamed(pipeline)
    assert headrace.stats(pipeline).bytes_written == 0
    assert own == (vars(diffusers.ModelMixin)["from_pretrained"], vars(transformers.PreTrainedModel)["from_pretrained"])


def test_a_share_is_of_all_the_components(folder):
    plain = stable_diffusion()
    total = sum(each.nbytes for name in MODELS for each in getattr(plain, name).state_dict().values())
    assert_streamed(headrace.load(folder, budget="25%"), total // 4)
    with headrace.enable("25%"):
        assert_streamed(diffusers.DiffusionPipeline.from_pretrained(folder), total // 4)


def test_the_loaders_arguments_keep_their_meanings(folder):
    scheduler, vae = diffusers.EulerDiscreteScheduler(steps_offset=1), stable_diffusion().vae
    dtypes = {"text_encoder": torch.bfloat16, "default": torch.float32}
    options = {"scheduler": scheduler, "vae": vae, "torch_dtype": dtypes, "safety_checker": None}
    pipeline = headrace.load(folder, model_class=diffusers.AutoPipelineForImage2Image, device_map="cpu", **options)
    assert type(pipeline) is diffusers.StableDiffusionImg2ImgPipeline
    assert (pipeline.scheduler, pipeline.vae) == (scheduler, vae)
    assert (pipeline.text_encoder.dtype, pipeline.unet.dtype) == (torch.bfloat16, torch.float32)
    with pytest.raises(headrace.HeadraceError, match="'shceduler'"):
        headrace.load(folder, shceduler=scheduler)
    with pytest.raises(headrace.CheckpointError, match="is a diffusers pipeline, not one model"):
        headrace.load(folder, model_class=diffusers.UNet2DConditionModel)


def test_variants_and_edited_files(folder, tmp_path, expected):
    stable_diffusion().to(torch.bfloat16).save_pretrained(tmp_path, variant="bf16")
    index = tmp_path / "model_index.json"
    index.write_text(index.read_text(), encoding="utf-8-sig")
    assert_agrees(image_of(headrace.load(tmp_path, variant="bf16", budget="25%")), expected, 0.05)


def test_a_broken_pipeline_is_explained(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "unet/diffusion_pytorch_model.safetensors"
    safetensors.torch.save_file(dict(list(safetensors.torch.load_file(weights).items())[1:]), tmp_path / "less")
    (tmp_path / "less").replace(weights)
    with pytest.raises(headrace.CheckpointError, match=r"unet lacks 1 of .*'conv_in\.bias'"):
        headrace.load(tmp_path)
    shutil.rmtree(tmp_path / "unet")
    with pytest.raises(headrace.CheckpointError, match="lacks the folder of a model"):
        headrace.load(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(json.dumps(index | {"_class_name": "NoSuchPipeline"}))
    with pytest.raises(headrace.CheckpointError, match="NoSuchPipeline"):
        headrace.load(tmp_path)


def test_saving_gives_a_pipeline_that_diffusers_loads(folder, tmp_path, expected):
    headrace.load(folder, budget=BUDGET).save_pretrained(tmp_path)
    assert_agrees(image_of(diffusers.DiffusionPipeline.from_pretrained(tmp_path)), expected)


def test_a_whole_pipeline_in_one_file_stays_there(folder, one_file, expected):
    with headrace.enable(BUDGET):
        unedited = diffusers.StableDiffusionPipeline.from_single_file(str(one_file), config=str(folder))
    for pipeline in (unedited, headrace.load(one_file, config=folder, budget=BUDGET)):
        assert type(pipeline) is diffusers.StableDiffusionPipeline
        assert_agrees(image_of(pipeline), expected)
        assert_streamed(pipeline)
        assert headrace.stats(pipeline).bytes_written == 0
        assert all(each._cell.record for name in MODELS for each in getattr(pipeline, name).parameters())


@pytest.mark.parametrize("name", ["unet", "vae"])
def test_one_model_under_its_original_names(name, folder, one_file):
    plain = getattr(stable_diffusion(), name)
    with headrace.init_empty_weights():
        empty = type(plain).from_config(plain.config)
    with headrace.enable(BUDGET):
        unedited = type(plain).from_single_file(str(one_file), config=str(folder), subfolder=name, dtype=torch.bfloat16)
    assert unedited.dtype == torch.bfloat16
    loaded = headrace.load(one_file, model_class=type(plain), config=folder / name, budget=BUDGET)
    for model in (unedited, loaded, headrace.stream(empty, one_file, budget=BUDGET)):
        for key, values in plain.state_dict().items():
            assert torch.equal(model.state_dict()[key].clone(), values.to(model.dtype)), key
        assert headrace.stats(model).bytes_written == 0


def test_lora_is_loaded_fused_and_taken_off(folder, tmp_path, expected):
    donor, layers = stable_diffusion(), {}
    for name, targets in (("unet", ["to_q", "to_v", "conv1"]), ("text_encoder", ["q_proj"])):
        getattr(donor, name).add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        layers[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(donor, name))
    type(donor).save_lora_weights(tmp_path, **layers)
    plain, ours = stable_diffusion(), headrace.load(folder, budget=BUDGET)
    for pipeline in (plain, ours):
        pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    adapted = image_of(plain)
    assert (adapted - expected).abs().max() > 0.01
    assert_agrees(image_of(ours), adapted)
    ours.fuse_lora()
    ours.unload_lora_weights()
    assert_agrees(image_of(ours), adapted)
    assert_streamed(ours)


def test_fused_projections_join_the_budget(folder, expected):
    pipeline = headrace.load(folder, budget=BUDGET)
    pipeline.fuse_qkv_projections()
    assert any("to_qkv" in name for name, _ in pipeline.unet.named_parameters())
    assert_agrees(image_of(pipeline), expected)
    assert_streamed(pipeline)


OFFLOADS = {
    "to": lambda pipeline, _: pipeline.to("cpu").to(torch.float64).to(torch.float32),
    "model": lambda pipeline, _: pipeline.enable_model_cpu_offload(device="cpu"),
    "sequential": lambda pipeline, _: pipeline.enable_sequential_cpu_offload(device="cpu"),
    "leaves": lambda pipeline, _: pipeline.enable_group_offload(torch.device("cpu"), offload_type="leaf_level"),
    "blocks on a disk": lambda pipeline, path: pipeline.unet.enable_group_offload(
        torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(path)
    ),
    "channels last": lambda pipeline, _: pipeline.unet.to(memory_format=torch.channels_last),
    "slicing": lambda pipeline, _: (pipeline.enable_attention_slicing(), pipeline.vae.enable_tiling()),
}


@pytest.mark.parametrize("way", OFFLOADS)
def test_diffusers_own_ways_to_save_memory_keep_working(way, folder, tmp_path, expected):
    pipeline = headrace.load(folder, budget=BUDGET)
    OFFLOADS[way](pipeline, tmp_path)
    for _ in range(2):
        assert_agrees(image_of(pipeline), expected)
    assert_streamed(pipeline)


def test_a_pipeline_made_from_another_shares_its_models(folder, expected):
    pipeline = headrace.load(folder, budget=BUDGET)
    for other in (type(pipeline).from_pipe(pipeline), copy.deepcopy(pipeline)):
        assert_agrees(image_of(other), expected)
        assert_streamed(other)
