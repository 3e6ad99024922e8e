"""`load` on transformers' and diffusers' own models."""

import json
import re
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import headrace
from support.models import assert_agrees, tokens, transformers_model

KINDS = ["gpt2", "llama", "mixtral", "bert", "t5", "vit", "resnet", "whisper"]


def saved(kind, folder, **options):
    plain, inputs = transformers_model(kind)
    plain.save_pretrained(folder, **options)
    return plain, inputs


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "new", {"format": "pt"})
    (folder / "new").rename(folder / "model.safetensors")


@pytest.mark.parametrize("budget", ["100KB", "50%", None])
@pytest.mark.parametrize("kind", KINDS)
def test_models_match_pytorch_at_every_budget(kind, budget, tmp_path):
    plain, inputs = saved(kind, tmp_path, max_shard_size="100KB")
    model = headrace.load(tmp_path, budget="70KB" if (kind, budget) == ("resnet", "50%") else budget)
    assert type(model) is type(plain)
    assert not model.training
    assert list(model.state_dict()) == list(plain.state_dict())
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_agrees(model(**inputs).logits, plain(**inputs).logits)
    stats = headrace.stats(model)
    assert max(1, stats.held_bytes) <= stats.peak_bytes
    assert stats.bytes_written == 0


@pytest.mark.parametrize("io", ["auto", "direct", "cached"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral", "t5"])
def test_greedy_tokens_are_the_same_from_bf16_files(kind, io, tmp_path):
    transformers_model(kind)[0].bfloat16().save_pretrained(tmp_path)
    plain = getattr(transformers, json.loads((tmp_path / "config.json").read_text())["architectures"][0])
    expected = plain.from_pretrained(tmp_path, dtype=torch.float32).generate(tokens(), max_new_tokens=8)
    # Smaller than the output layer in fp32, so that it can only pass through fused.
    model = headrace.load(str(tmp_path), budget="70KB", io=io)
    assert model.dtype == torch.float32
    assert torch.equal(model.generate(tokens(), max_new_tokens=8), expected)


@pytest.mark.parametrize("dtype", ["bf16", torch.float16])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_narrow_compute_has_the_dtypes_that_transformers_chooses(kind, dtype, tmp_path):
    plain, inputs = saved(kind, tmp_path)
    model = headrace.load(tmp_path, budget="100KB", dtype=dtype)
    theirs = type(plain).from_pretrained(tmp_path, dtype=model.dtype)
    for listing in ("named_parameters", "named_buffers"):
        ours, expected = ({name: t.dtype for name, t in getattr(each, listing)()} for each in (model, theirs))
        assert ours == expected
    assert_agrees(model(**inputs).logits.float(), plain(**inputs).logits, 0.05)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
def test_gradients_match(kind, tmp_path):
    plain, inputs = saved(kind, tmp_path)
    model = headrace.load(tmp_path, budget="70KB")
    for each in (model, plain):
        each(**inputs, labels=inputs["input_ids"]).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_agrees(ours.grad, theirs.grad)


def test_tied_weights_are_one_and_count_once(tmp_path):
    plain, _ = saved("gpt2", tmp_path)
    model = headrace.load(tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert headrace.stats(model).bytes_read == sum(p.nbytes for p in plain.parameters())


@pytest.mark.parametrize("difference", [0, 1])
def test_a_tie_that_is_stored_twice_holds_only_if_the_copies_are_equal(difference, tmp_path):
    plain, inputs = saved("gpt2", tmp_path)
    rewrite(tmp_path, lambda stored: stored | {"lm_head.weight": stored["transformer.wte.weight"] + difference})
    model = headrace.load(tmp_path)
    assert (model.lm_head.weight is model.transformer.wte.weight) == (difference == 0)
    assert_agrees(model(**inputs).logits, type(plain).from_pretrained(tmp_path)(**inputs).logits)


def test_prefixes_and_legacy_names_resolve(tmp_path):
    plain, inputs = saved("bert", tmp_path)

    def old_name(name):
        return name.removeprefix("bert.").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    rewrite(tmp_path, lambda stored: {old_name(name): tensor for name, tensor in stored.items()})
    assert_agrees(headrace.load(tmp_path)(**inputs).logits, plain(**inputs).logits)


def test_model_class_takes_a_part_and_names_the_rest(tmp_path):
    plain, inputs = saved("llama", tmp_path)
    with pytest.warns(UserWarning, match=r"does not use .*'lm_head\.weight'"):
        base = headrace.load(tmp_path, model_class=transformers.AutoModel)
    assert_agrees(base(**inputs).last_hidden_state, plain.model(**inputs).last_hidden_state)


def test_only_looked_up_rows_are_read(tmp_path):
    plain, _ = saved("mixtral", tmp_path)
    model = headrace.load(tmp_path, budget="70KB")
    before = headrace.stats(model).bytes_read
    assert_agrees(model.model.embed_tokens(tokens(1, 1)), plain.model.embed_tokens(tokens(1, 1)))
    assert headrace.stats(model).bytes_read - before == 64 * 4


def test_a_new_head_is_refused_unless_it_may_be_initialised(tmp_path):
    plain, inputs = saved("bert", tmp_path)
    head = transformers.AutoModelForSequenceClassification
    with pytest.raises(headrace.CheckpointError, match=r"'classifier.weight'.*allow_missing"):
        headrace.load(tmp_path, model_class=head)
    with pytest.warns(UserWarning) as warned:  # noqa: PT030
        model = headrace.load(tmp_path, model_class=head, budget="100KB", allow_missing=True)
    assert "'classifier.weight', 'classifier.bias', which have initial values" in str(warned[0].message)
    assert_agrees(model.bert(**inputs)[0], plain.bert(**inputs)[0])
    assert model.classifier.weight.std().item() == pytest.approx(plain.config.initializer_range, rel=0.3)
    assert not model.classifier.bias.any()


def test_buffers_are_right_when_everything_was_built_on_the_meta_device(tmp_path):
    plain, inputs = saved("llama", tmp_path)
    with torch.device("meta"):
        empty = type(plain)(plain.config)
    model = headrace.stream(empty, tmp_path, budget="50%")
    assert torch.equal(model.model.rotary_emb.inv_freq, plain.model.rotary_emb.inv_freq)
    assert_agrees(model(**inputs).logits, plain(**inputs).logits)


def test_variants_subfolders_and_the_generation_config(tmp_path):
    plain, inputs = transformers_model("llama")
    plain.generation_config.max_new_tokens = 3
    plain.save_pretrained(tmp_path / "inner", variant="fp16")
    model = headrace.load(tmp_path, subfolder="inner", variant="fp16")
    assert model.generate(**inputs).shape == (2, 10)
    with pytest.raises(headrace.CheckpointError, match=r"no default weights.*'fp16'"):
        headrace.load(tmp_path / "inner")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_as_editors_save_them(encoding, tmp_path):
    plain, inputs = saved("llama", tmp_path, max_shard_size="100KB")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_agrees(headrace.load(tmp_path)(**inputs).logits, plain(**inputs).logits)


def test_two_loads_at_once(tmp_path):
    expected = {kind: saved(kind, tmp_path / kind) for kind in ("gpt2", "llama")}
    loaded = {}
    threads = [threading.Thread(target=lambda k=k: loaded.update({k: headrace.load(tmp_path / k)})) for k in expected]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for kind, (plain, inputs) in expected.items():
        assert_agrees(loaded[kind](**inputs).logits, plain(**inputs).logits)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


FAULTS = {
    "missing key": (
        lambda folder: rewrite(folder, lambda stored: {k: v for k, v in stored.items() if k != "model.norm.weight"}),
        r"lacks 1 of .*'model\.norm\.weight'",
    ),
    "wrong shape": (lambda folder: edit_config(folder, intermediate_size=96), r"gate_proj.*\[128, 64\].*\[96, 64\]"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
    "broken config": (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
    "config is a list": (lambda folder: (folder / "config.json").write_text("[]"), "not hold a JSON object"),
    "unknown type": (lambda folder: edit_config(folder, model_type="nothing"), "config.json.*nothing"),
    "absurd value": (lambda folder: edit_config(folder, hidden_size="wide"), "config.json.*hidden_size"),
    "quantized": (lambda folder: edit_config(folder, quantization_config={"bits": 4}), "quantized"),
    "no weights": (lambda folder: (folder / "model.safetensors").unlink(), "holds no checkpoint"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_folder_is_refused_with_its_cause(fault, tmp_path):
    saved("llama", tmp_path)
    damage, message = FAULTS[fault]
    damage(tmp_path)
    with pytest.raises(headrace.CheckpointError, match=message):
        headrace.load(tmp_path)


def test_a_missing_expert_is_refused(tmp_path):
    saved("mixtral", tmp_path)
    rewrite(tmp_path, lambda stored: {k: v for k, v in stored.items() if "0.block_sparse_moe.experts.3.w1" not in k})
    with pytest.raises(headrace.CheckpointError, match="gate_up_proj"):
        headrace.load(tmp_path)


def test_a_missing_model_is_refused(tmp_path):
    with pytest.raises(headrace.CheckpointError, match="does not exist"):
        headrace.load(tmp_path / "nothing")
    with pytest.raises(headrace.CheckpointError, match="not in the cache"):
        headrace.load("nobody/nothing", local_files_only=True, cache_dir=tmp_path)


@pytest.mark.parametrize(
    "wrong", [{"budget": "lots"}, {"budget": -1}, {"dtype": "int8"}, {"io": "fast"}, {"storage_dtype": torch.int16}]
)
def test_arguments_are_checked_before_anything_is_opened(wrong):
    with pytest.raises(ValueError, match=str(*wrong.values()).removeprefix("torch.")) as caught:
        headrace.load("/nowhere", **wrong)
    assert isinstance(caught.value, headrace.HeadraceError)


def test_too_small_a_budget_names_one_that_works(tmp_path):
    plain, inputs = saved("vit", tmp_path)
    with pytest.raises(headrace.BudgetError, match=r"10\.0 KB is too small\. The smallest") as caught:
        headrace.load(tmp_path, budget="10KB")
    model = headrace.load(tmp_path, budget=re.search(r"would do is (\S+ \w+)", str(caught.value))[1])
    assert_agrees(model(**inputs).logits, plain(**inputs).logits)


@pytest.mark.hub
def test_real_gpt2_in_a_few_megabytes():
    name, prompt = "openai-community/gpt2", torch.tensor([[7454, 2402, 257, 640]])
    plain, model = transformers.AutoModelForCausalLM.from_pretrained(name), headrace.load(name, budget="4MB")
    with torch.no_grad():
        assert_agrees(model(prompt).logits, plain(prompt).logits)
    assert torch.equal(*(each.generate(prompt, max_new_tokens=4, do_sample=False) for each in (model, plain)))
    assert headrace.stats(model).budget_bytes == 4_000_000
    assert type(headrace.load(name, local_files_only=True, budget="4MB")) is type(plain)
