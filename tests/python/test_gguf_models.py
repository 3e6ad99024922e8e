"""A model from a GGUF file does whatever a streamed model does."""

import copy
import subprocess
import sys

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers

import headrace
from support import gguf_files, gguf_layouts
from support.gguf_families import inputs, make
from support.models import assert_agrees, run_program

# Each has weights of a special kind: paired rows, transposed ones, alternating ones, and parts of several types.
SPECIAL = ["llama-biases", "gpt2", "gpt-oss", "qwen3moe"]


def load(path, **options):
    return headrace.load(path, **{"budget": "600KB", "exact": True} | options)


@torch.no_grad()
def logits(model, length=9):
    return model(**inputs(model, length)).logits


def rewritten(path, change):
    """The same file, after `change` has had its tensors."""
    reader, metadata = gguf.GGUFReader(path), gguf_files.read_metadata(path)
    tensors = {x.name: gguf_files.Encoded(x.tensor_type.name, np.array(x.data).view(np.uint8)) for x in reader.tensors}
    change(tensors)
    return gguf_files.write(path.with_name("changed.gguf"), metadata.pop("general.architecture"), metadata, tensors)


def join(tensors, names, joined, axis=0):
    parts = [tensors.pop(name) for name in names]
    tensors[joined] = gguf_files.Encoded(parts[0].type, np.concatenate([part.data for part in parts], axis))


@pytest.mark.parametrize("family", SPECIAL)
def test_nothing_is_copied_at_load_and_a_save_has_the_values(family, tmp_path):
    path, reference = make(family, tmp_path)
    model = load(path, budget="300KB", io="direct")
    assert headrace.stats(model).bytes_read < 300_000
    assert_agrees(logits(model), logits(reference))
    assert (headrace.stats(model).bytes_written, headrace.stats(model).peak_bytes <= 300_000) == (0, True)
    for name, expected in reference.state_dict().items():
        assert torch.equal(model.state_dict()[name], expected), name
    model.save_pretrained(tmp_path / "saved")
    assert_agrees(logits(type(reference).from_pretrained(tmp_path / "saved")), logits(reference))


@pytest.mark.parametrize("family", SPECIAL)
def test_edits_change_only_the_edited_copy(family, tmp_path):
    path, reference = make(family, tmp_path)
    model = load(path)
    twin, before = copy.deepcopy(model), logits(reference)
    with torch.no_grad():
        for parameter in (*model.parameters(), *reference.parameters()):
            parameter[..., 1:4].mul_(3) if parameter.dim() == 3 else parameter[1:4].mul_(3)
    assert_agrees(logits(model), logits(reference))
    assert_agrees(logits(twin), before)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("family", "target"), [("llama", "q_proj"), ("gpt2", "c_attn")])
def test_an_adapter_applies_and_merges(family, target, tmp_path):
    path, reference = make(family, tmp_path)
    adapted = peft.get_peft_model(reference, peft.LoraConfig(target_modules=[target], init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    expected = logits(adapted)
    assert_agrees(logits(load(path, adapter=tmp_path / "adapter")), expected)
    assert_agrees(logits(peft.PeftModel.from_pretrained(load(path), tmp_path / "adapter").merge_and_unload()), expected)


@pytest.mark.parametrize("is_named_apart", [False, True])
def test_an_adapter_finds_the_file_that_it_was_trained_on(is_named_apart, tmp_path):
    path, _ = make("llama", tmp_path)
    source, options = (tmp_path, {"gguf_file": path.name}) if is_named_apart else (path, {})
    adapted = peft.get_peft_model(load(source, **options), peft.LoraConfig(init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert_agrees(logits(load(tmp_path / "adapter", **options)), logits(adapted))
    with pytest.raises(headrace.CheckpointError, match="only as peft saves them"):
        load(path, adapter=path)


@torch.no_grad()
def test_torch_funcs_gradients_are_exact_and_no_rows_need_no_weight(tmp_path):
    path, reference = make("llama", tmp_path)
    layers, x = [each.model.layers[0].mlp for each in (load(path, exact=False), reference)], torch.randn(3, 256)
    assert_agrees(*(torch.func.grad(lambda x, layer=layer: layer(x).sum())(x) for layer in layers), 1e-5)
    assert load(path, budget="100KB").model.layers[0].mlp(x[:0]).shape == (0, 256)


@pytest.mark.parametrize("way", ["reentrant", "not reentrant", pytest.param("compiled", marks=pytest.mark.exhaustive)])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_a_forward_pass_that_is_recorded_later_is_exact_too(way, tmp_path):
    path, reference = make("llama", tmp_path)
    model, gradients = load(path, exact=False, compile=way == "compiled").train(), []
    if way != "compiled":
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    for each in (model, reference):
        x = torch.randn(1, 6, 256, generator=torch.Generator().manual_seed(0), requires_grad=True)
        each.requires_grad_(False)(inputs_embeds=x, use_cache=False).logits.square().mean().backward()
        gradients.append(x.grad)
    assert_agrees(*gradients)


@pytest.mark.parametrize("family", ["llama", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in SPECIAL[1:])])
def test_compiled_blocks_round_unless_asked_not_to(family, tmp_path):
    path, reference = make(family, tmp_path)
    expected = logits(reference)
    assert_agrees(logits(load(path, compile=True)), expected)
    error = (logits(load(path, compile=True, exact=False)) - expected).abs().median()
    assert 1e-4 < error < 0.03


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"storage_dtype": "float16"}, {"dtype": "float64"}])
def test_other_dtypes(options, tmp_path):
    path, reference = make("gpt2", tmp_path)
    assert_agrees(logits(load(path, **options)).float(), logits(reference), 0.05)


def test_tensors_that_the_converter_may_join(tmp_path):
    def join_inputs(tensors):
        for block in ("blk.0.", "blk.1."):
            join(tensors, [f"{block}attn_{input}.weight" for input in "qkv"], f"{block}attn_qkv.weight")
            names = [f"{block}ffn_{kind}_exps.weight" for kind in ("gate", "up")]
            join(tensors, names, f"{block}ffn_gate_up_exps.weight", axis=1)

    path, reference = make("mixtral", tmp_path, "Q5_0")
    assert_agrees(logits(load(rewritten(path, join_inputs))), logits(reference))


def test_experts_of_a_plain_type_beside_quantized_ones(tmp_path):
    path, reference = make("qwen3moe", tmp_path, lambda name: "F16" if "gate_exps" in name else "Q4_K")
    model = load(path)
    assert_agrees(logits(model), logits(reference))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert torch.equal(torch.from_numpy(model.get_parameter(name).numpy(force=True)), reference.get_parameter(name))


@pytest.mark.parametrize("type", ["F32", "Q8_0"])
def test_a_toy_mixture_with_short_rows(type, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=320, num_hidden_layers=1, initializer_range=0.2, **sizes)
    reference, tensors = transformers.MixtralForCausalLM(config).eval(), {}
    for name, values in reference.state_dict().items():
        if values.dim() > 1:
            values.copy_(torch.from_numpy(gguf_files.encode(values.numpy(), type).values()))
        for stored, part in gguf_layouts.arrange("llama", config, name, values).items():
            tensors[stored] = gguf_files.encode(part.numpy(), type if part.dim() > 1 else "F32")
    path = gguf_files.write(tmp_path / "toy.gguf", "llama", gguf_layouts.hyperparameters("llama", config), tensors)
    assert_agrees(logits(load(path)), logits(reference))
    name = "model.layers.0.mlp.experts.down_proj"
    assert_agrees(load(path, storage_dtype="fp8").get_parameter(name), reference.get_parameter(name), 0.07)


def test_generation_stops_at_the_end_of_a_turn(tmp_path):
    path, _ = make("phi3", tmp_path, "F16")
    tokens = gguf_files.read_metadata(path)["tokenizer.ggml.tokens"]
    tokens[300] = "<end_of_turn>"
    ids = {"eos_token_id": 2, "eot_token_id": 7, "padding_token_id": 0xFFFFFFFF, "tokens": tokens}
    model = load(make("phi3", tmp_path, "F16", metadata={f"tokenizer.ggml.{key}": x for key, x in ids.items()})[0])
    assert {2, 7, 300} <= set(model.generation_config.eos_token_id)
    assert model.config.pad_token_id is None


def test_a_module_with_the_files_own_names_gets_its_rows_as_they_lie(tmp_path):
    tensors = {
        "output.weight": gguf_files.random_blocks((8, 256), "Q6_K"),
        "table": gguf_files.random_blocks((256,), "Q4_K"),
    }
    model = torch.nn.ModuleDict({"output": torch.nn.Linear(256, 8, bias=False)})
    model.table = torch.nn.Parameter(torch.empty(256))
    headrace.stream(model, gguf_files.write(tmp_path / "a.gguf", "llama", tensors=tensors))
    x, values = torch.randn(3, 256), {name: torch.from_numpy(each.values()) for name, each in tensors.items()}
    assert_agrees(model["output"](x), x @ values["output.weight"].T)
    assert torch.equal(model.table[torch.tensor([200, 3])], values["table"][[200, 3]])


def test_convert_narrows_and_says_what_it_leaves_out(tmp_path):
    path, reference = make("gpt2", tmp_path)
    done = run_program("convert", path, tmp_path / "out", "--storage-dtype", "bf16", "--max-shard-size", "1MB")
    assert (done.returncode, "headrace.load_tokenizer" in done.stderr) == (0, True)
    name = "transformer.h.1.mlp.c_fc.weight"
    converted = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(converted.get_parameter(name), reference.get_parameter(name).bfloat16())


CHILD = """
import sys, torch, headrace

def answer(models, ids):
    with torch.no_grad():
        torch.save([(model(ids).logits, headrace.stats(model).bytes_written) for model in models], "answer.pt")

if __name__ == "__main__":
    models = [headrace.load(path, budget="600KB", exact=True) for path in sys.argv[1:]]
    child = torch.multiprocessing.get_context("spawn").Process(target=answer, args=(models, torch.load("ids.pt")))
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


def test_a_spawned_process_streams_from_the_same_file(tmp_path):
    paths, references = zip(*(make(family, tmp_path) for family in SPECIAL), strict=True)
    torch.save(inputs(references[0], 9)["input_ids"], tmp_path / "ids.pt")
    (tmp_path / "main.py").write_text(CHILD)
    done = subprocess.run([sys.executable, "main.py", *paths], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for (actual, written), reference in zip(torch.load(tmp_path / "answer.pt"), references, strict=True):
        assert_agrees(actual, logits(reference))
        assert written < 100_000  # Only vectors that are computed from the file's travel as values.
