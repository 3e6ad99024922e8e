"""A quantized model is saved as its checkpoint was, or once it is edited, in the dtype that it had before."""

import copy
import gc
import json
import pickle

import peft
import pytest
import torch
import transformers as tf
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import headrace
from headrace.compat.accelerate import load_checkpoint_and_dispatch
from support.models import run_program
from support.quantized_checkpoints import tiny_model, write_model, write_module
from support.quantized_models import assert_same_logits, checkpoint, load


def contents(folder):
    tensors = {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}
    return {name: (x.dtype, x.shape, x.flatten().view(torch.uint8).numpy().tobytes()) for name, x in tensors.items()}


def dtypes(folder):
    return {dtype for dtype, *_ in contents(folder).values()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit(*models):
    with torch.no_grad():
        for model in models:
            model.model.layers[0].self_attn.q_proj.weight.mul_(2)


def assert_ordinary(folder, plain, dtype=torch.bfloat16):
    assert "quantization_config" not in config_of(folder)
    saved = tf.AutoModelForCausalLM.from_pretrained(folder)
    assert saved.dtype == dtype
    for name, expected in plain.named_parameters():
        # Decoding may differ from the reference in a last bit, which can move a value to its neighbour in `dtype`.
        torch.testing.assert_close(saved.get_parameter(name).float(), expected, rtol=2**-7, atol=1e-7)


@pytest.mark.parametrize(
    "name",
    ["llama bnb-nf4-double", "llama comfy-header", "mixtral gptq-act-order", "deepseek_v3 fp8-block", "gpt_oss mxfp4"],
)
def test_an_unedited_model_keeps_its_bytes_and_an_edited_one_its_dtype(name, tmp_path):
    source, same, edited = (tmp_path / part for part in ("source", "same", "edited"))
    plain, model = checkpoint(name, source), load(source)
    model.config.pad_token_id = 7
    model.save_pretrained(same, max_shard_size="200KB")
    assert contents(same) == contents(source)
    config = config_of(same)
    assert config.get("quantization_config") == config_of(source).get("quantization_config")
    assert (config["dtype"], config["pad_token_id"]) == ("bfloat16", 7)
    with safe_open(source / "model.safetensors", "pt") as old, safe_open(next(same.glob("*.safetensors")), "pt") as new:
        assert old.metadata().items() <= new.metadata().items()
    assert_same_logits(load(same), plain)

    with torch.no_grad():
        for each in (model, plain):
            each.model.layers[0].self_attn.o_proj.weight[3] *= 2
    model.save_pretrained(edited)
    assert_ordinary(edited, plain)
    wide = [name for name, (dtype, *_) in contents(edited).items() if dtype != torch.bfloat16]
    assert all("e_score_correction_bias" in name for name in wide)  # A buffer, which the model keeps in float32.


def test_saving_into_the_folder_that_it_streams_from(tmp_path):
    plain, before = checkpoint("llama gptq", tmp_path), contents(tmp_path)
    config = config_of(tmp_path)
    (tmp_path / "quantize_config.json").write_text(declaration := json.dumps(config.pop("quantization_config")))
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(tmp_path)
    for folder in (tmp_path, tmp_path, tmp_path / "other"):
        headrace.save(model, folder)
        assert contents(folder) == before
        assert (folder / "quantize_config.json").read_text() == declaration
    edit(model, plain)
    with pytest.raises(headrace.CheckpointError, match=r"quantize_config\.json would not describe the new variant"):
        headrace.save(model, tmp_path, variant="edited")
    headrace.save(model, tmp_path)
    assert not (tmp_path / "quantize_config.json").exists()
    assert_ordinary(tmp_path, plain)
    assert_same_logits(model, plain)


@pytest.mark.parametrize("layout", ["gptq-v2", "bnb-nf4", None])
def test_a_variant_that_is_quantized_otherwise_is_refused_beside_a_checkpoint(layout, tmp_path):
    used, other = tmp_path / "used", tmp_path / "other"
    plain = checkpoint("llama gptq", used)
    checkpoint(f"llama {layout}", other) if layout else plain.save_pretrained(other)
    with pytest.raises(headrace.CheckpointError, match="not quantized alike"):
        headrace.save(load(other), used, variant="new")
    assert "not quantized alike" in run_program("convert", other, used, "--variant", "new").stderr
    assert_same_logits(load(used), plain)
    headrace.save(load(used), used, variant="same")
    assert_same_logits(load(used, variant="same"), plain)


def test_converting_takes_stale_declarations_away(tmp_path):
    plain = checkpoint("llama gptq", tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps(config_of(tmp_path)["quantization_config"]))
    assert run_program("convert", tmp_path, tmp_path / "same").returncode == 0
    assert (tmp_path / "same" / "quantize_config.json").exists()
    assert run_program("convert", tmp_path, tmp_path / "same", "--storage-dtype", "bf16").returncode == 0
    assert not (tmp_path / "same" / "quantize_config.json").exists()
    assert_ordinary(tmp_path / "same", plain)


@pytest.mark.parametrize("device_map", [None, {"": "disk"}])
def test_save_pretrained_after_the_accelerate_stand_in(device_map, tmp_path):
    source, saved = tmp_path / "source", tmp_path / "saved"
    plain = checkpoint("llama bnb-nf4", source)
    with headrace.init_empty_weights():
        model = tf.LlamaForCausalLM(tf.AutoConfig.from_pretrained(source))
    load_checkpoint_and_dispatch(model, source, device_map).save_pretrained(saved)
    assert contents(saved) == contents(source)
    assert config_of(saved)["quantization_config"] == config_of(source)["quantization_config"]
    assert_same_logits(load(saved), plain)


def test_a_part_or_a_wrapper_is_not_widened_and_what_was_added_is_not_narrowed(tmp_path):
    checkpoint("llama gptq", tmp_path)
    model = load(tmp_path)
    headrace.save(model.model, tmp_path / "part")
    assert dtypes(tmp_path / "part") == {torch.bfloat16}
    headrace.save(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), tmp_path / "wrapper")
    saved = {("lora" in name, dtype) for name, (dtype, *_) in contents(tmp_path / "wrapper").items()}
    assert saved == {(False, torch.bfloat16), (True, torch.float32)}


def test_a_layout_that_a_storage_dtype_leaves_alone_keeps_its_bytes(tmp_path):
    checkpoint("llama gptq", tmp_path)
    load(tmp_path, storage_dtype="int4").save_pretrained(tmp_path / "saved")
    assert contents(tmp_path / "saved") == contents(tmp_path)


def test_a_plain_module_takes_its_declaration_along_and_away(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(128, 64), nn.BatchNorm1d(64))

    write_module(build(), "awq", tmp_path / "source", torch.float16)
    model, saved = headrace.stream(build(), tmp_path / "source"), tmp_path / "saved"
    headrace.save(model, saved)
    assert (contents(saved), config_of(saved)) == (contents(tmp_path / "source"), config_of(tmp_path / "source"))
    model(torch.randn(4, 128))  # It changes the buffers alone.
    headrace.save(model, saved)
    assert (contents(saved)["0.weight"][0], config_of(saved)) == (torch.float16, {})
    assert torch.equal(load_file(saved / "model.safetensors")["1.running_mean"], model[1].running_mean)


CHANGES = {
    "a norm": lambda model: model.model.norm.weight.data.add_(1),
    "new data": lambda model: setattr(model.lm_head.weight, "data", torch.ones(300, 128)),
    "a new parameter": lambda model: setattr(model.lm_head, "weight", nn.Parameter(torch.ones(300, 128))),
    "another weight": lambda model: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
    "a transposed view": lambda model: setattr(
        (layer := model.model.layers[0].self_attn.q_proj).weight, "data", layer.weight.data.T
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_counts(change, tmp_path):
    plain, model = checkpoint("llama awq", tmp_path), load(tmp_path)
    for each in (plain, model):
        CHANGES[change](each)
    model.save_pretrained(tmp_path / "saved")
    assert dtypes(tmp_path / "saved") == {torch.bfloat16}
    assert_ordinary(tmp_path / "saved", plain)


def test_copies_and_casts_remember_the_checkpoint(tmp_path):
    plain, model = checkpoint("llama gptq", tmp_path), load(tmp_path)
    twin, unpickled = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    edit(model)
    twin.to("cpu", torch.bfloat16).save_pretrained(tmp_path / "twin")
    assert contents(tmp_path / "twin") == contents(tmp_path)
    headrace.save(unpickled, tmp_path / "unpickled")
    assert_ordinary(tmp_path / "unpickled", plain)


def test_what_is_remembered_holds_no_weights(tmp_path):
    checkpoint("llama gptq", tmp_path)
    budget = headrace.Budget("8MB")
    model = load(tmp_path, budget=budget)
    assert headrace.stats(budget).held_bytes > 200_000
    for module in model.modules():
        module._parameters.clear()
    gc.collect()
    assert headrace.stats(budget).held_bytes == 0


def test_a_model_that_is_prepared_for_qlora_in_bfloat16_stays_packed(tmp_path):
    plain = checkpoint("llama bnb-nf4-double", tmp_path)
    model = peft.prepare_model_for_kbit_training(load(tmp_path, dtype=torch.bfloat16))
    assert headrace.stats(model).bytes_written == 0
    assert_same_logits(model, plain)
    model.save_pretrained(tmp_path / "saved")
    assert contents(tmp_path / "saved") == contents(tmp_path)


def test_an_edit_in_another_dtype_of_the_same_width_goes_back_too(tmp_path):
    write_model(tiny_model(), "gptq", tmp_path, torch.float16)
    edit(model := load(tmp_path, dtype=torch.bfloat16))
    model.save_pretrained(tmp_path / "saved")
    assert dtypes(tmp_path / "saved") == {torch.float16}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_original_dtype_is_the_configurations(dtype, tmp_path):
    plain = write_model(tiny_model(), "gptq", tmp_path, dtype)
    model = load(tmp_path)
    edit(model, plain)
    model.save_pretrained(tmp_path / "saved")
    assert dtypes(tmp_path / "saved") == {dtype}
    assert_ordinary(tmp_path / "saved", plain, dtype)


def test_a_storage_dtype_takes_the_place_of_the_layout(tmp_path):
    plain = checkpoint("llama awq", tmp_path)
    headrace.save(load(tmp_path), tmp_path / "saved", storage_dtype="float32")
    assert_ordinary(tmp_path / "saved", plain, torch.float32)
    load(tmp_path, storage_dtype="bf16").save_pretrained(tmp_path / "narrowed")
    assert_ordinary(tmp_path / "narrowed", plain)
    headrace.save(load(tmp_path), tmp_path / "own", storage_dtype="int8")
    assert "quantization_config" not in config_of(tmp_path / "own")
    assert_same_logits(load(tmp_path / "own"), plain, 0.05)


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_weights_in_our_own_blocks_go_back_to_their_dtype_too(storage, tmp_path):
    tiny_model(width=256).bfloat16().save_pretrained(tmp_path / "wide")
    quantized = load(tmp_path / "wide", storage_dtype=storage, budget="600KB")
    quantized.save_pretrained(tmp_path / "narrow")
    assert config_of(tmp_path / "narrow")["dtype"] == "bfloat16"
    sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in ("narrow", "wide")]
    assert sizes[0] < 0.7 * sizes[1]
    for model in (quantized, load(tmp_path / "narrow", budget="600KB")):
        edit(model)
        model.save_pretrained(tmp_path / "saved")
        assert dtypes(tmp_path / "saved") == {torch.bfloat16}
        assert_same_logits(load(tmp_path / "saved"), model, 0.02)
