"""Adapters of the real peft over quantized checkpoints, against the same over the dequantized models."""

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import headrace
from support.models import assert_agrees
from support.quantized_models import IDS, assert_same_logits, checkpoint, load

DENSE = [f"llama {layout}" for layout in ("fp8-block", "comfy-header", "ct-int4-asymmetric", "ct-nvfp4", "ct-mxfp4")]
DENSE += [f"llama {layout}" for layout in ("bnb-nf4-double", "bnb-int8", "gptq-act-order", "awq")]
MIXTURES = ["mixtral gptq", "qwen3_moe ct-nvfp4", "deepseek_v3 fp8-block", "gpt_oss mxfp4"]


def with_lora(model, **options):
    torch.manual_seed(0)
    options = {"target_modules": "all-linear"} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False, **options))


def step(model):
    """Takes one, and returns its gradients."""
    model.train()(IDS, labels=IDS, use_cache=False).loss.backward()
    trained = {name: x for name, x in model.eval().named_parameters() if x.requires_grad}
    gradients = {name: x.grad for name, x in trained.items() if x.grad is not None}
    torch.optim.SGD(trained.values(), 0.05).step()
    model.zero_grad()
    return gradients


def assert_trains_alike(model, plain):
    for _ in range(2):
        actual, expected = step(model), step(plain)
        assert actual.keys() == expected.keys() != set()
        for name, gradient in expected.items():
            assert_agrees(actual[name], gradient, 1e-3)


@pytest.mark.parametrize("name", DENSE + MIXTURES)
def test_attach_train_save_and_merge(name, tmp_path):
    base = tmp_path / "base"
    options = {"target_modules": ["q_proj", "o_proj"]} if name in MIXTURES else {}
    plain = with_lora(checkpoint(name, base), **options)
    # Without `exact`, since a step must not round its activations in any case.
    model = with_lora(load(base, exact=False), **options)
    if (DENSE + MIXTURES).index(name) % 2:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_alike(model, plain)
    assert headrace.stats(model).bytes_written == 0

    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(
        peft.PeftModel.from_pretrained(checkpoint(name, tmp_path / "again"), tmp_path / "adapter"), plain
    )
    assert_same_logits(load(base, adapter=tmp_path / "adapter"), plain)

    merged = model.merge_and_unload()
    assert all(type(parameter) is not torch.nn.Parameter for parameter in merged.parameters())
    merged.save_pretrained(tmp_path / "merged")
    saved = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert saved.dtype == torch.bfloat16
    for key, expected in plain.merge_and_unload().named_parameters():
        assert_agrees(merged.get_parameter(key), expected, 1e-4)
        assert_agrees(saved.get_parameter(key).float(), expected, 2**-8)


@pytest.mark.parametrize("name", ["mixtral awq", "qwen3_moe fp8-block", "gpt_oss mxfp4"])
def test_adapters_on_the_experts(name, tmp_path):
    options = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
    plain = with_lora(checkpoint(name, tmp_path), **options)
    model = with_lora(load(tmp_path, budget="3MB"), **options)
    assert_trains_alike(model, plain)
    assert_same_logits(model.merge_and_unload(), plain)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["down_proj"]}])
def test_variants_that_read_a_transposed_weight(options, tmp_path):
    options |= {"target_modules": ["q_proj", "up_proj"]}
    plain, model = with_lora(checkpoint("llama gptq", tmp_path), **options), with_lora(load(tmp_path), **options)
    assert_trains_alike(model, plain)
    assert_same_logits(model.merge_and_unload(safe_merge=True), plain)


def test_an_adapter_that_is_not_merged_leaves_the_checkpoint_as_it_was(tmp_path):
    plain, model = with_lora(checkpoint("llama awq", tmp_path)), with_lora(load(tmp_path))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_trains_alike(model, plain)
    model.save_pretrained(tmp_path / "adapter")
    headrace.save(model.unload(), tmp_path / "unloaded")
    headrace.save(load(tmp_path, adapter=tmp_path / "adapter"), tmp_path / "both")
    for folder in ("unloaded", "both"):
        saved, source = (load_file(each / "model.safetensors") for each in (tmp_path / folder, tmp_path))
        torch.testing.assert_close(saved, source, rtol=0, atol=0)
    assert_same_logits(load(tmp_path / "both"), plain)


def test_transformers_trainer_takes_it_for_a_plain_model(tmp_path):
    plain, model = with_lora(checkpoint("llama bnb-nf4-double", tmp_path)), with_lora(load(tmp_path))
    for each in (plain, model):
        arguments = tf.TrainingArguments(
            tmp_path / "run", max_steps=2, learning_rate=0.01, adam_epsilon=1e-4, use_cpu=True, disable_tqdm=True
        )
        tf.Trainer(each, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
    assert_same_logits(model.eval(), plain.eval())
